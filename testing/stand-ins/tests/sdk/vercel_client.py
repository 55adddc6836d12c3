"""Vercel's own client, on each route that sandkit uses. It also sees the stand-in's weaknesses."""

import os
import subprocess

from vercel.api import session
from vercel.sandbox import sync as vercel

url = os.environ["SANDKIT_VERCEL_URL"]
assert url.startswith("http://127.0.0.1:")

with session(service_options=[vercel.SandboxServiceOptions(base_url=url)]):
    shut = vercel.NetworkPolicy.deny_all()
    sandbox = vercel.create_sandbox(
        name="first1", image="debian", execution_time_limit=300, persistent=False, network_policy=shut, tags={"a": "1"}
    )
    line = 'cat | tee /kept; printf "\\377$A"; exit 3'
    result = sandbox.run_process("sh", ["-c", line], cwd="/", env={"A": "b"}, sudo=True, input=b"in", capture_output=True)
    assert (result.stdout, result.returncode) == ("in\ufffdb", 3)

    sleeper = sandbox.create_process("sleep", ["600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    assert sleeper.id in [found.id for found in sandbox.query_processes()]
    sleeper.kill()
    assert sleeper.wait() == 137

    assert sandbox.extend_execution_time_limit(60).execution_time_limit.total_seconds() == 360
    wanted = vercel.NetworkPolicy.custom({"a.invalid": []}, vercel.NetworkPolicySubnets(allow=["192.0.2.0/24"]))
    assert sandbox.update_network_policy(wanted).network_policy.allowed_domains == ("a.invalid",)
    sandbox.update(tags={"a": "2"})
    assert vercel.get_sandbox(name="first1").tags == {"a": "2"}

    snapshot = sandbox.snapshot(expiration=0)
    copy = vercel.create_sandbox(name="second2", execution_time_limit=300, source=vercel.SnapshotSource(snapshot_id=snapshot.id))
    assert copy.run_process("cat", ["/kept"], capture_output=True).stdout == "in"
    listed = vercel.query_sandboxes(query=vercel.SandboxQueryByName(name_prefix="fir"))
    assert [(found.name, found.status) for found in listed] == [("first1", "stopped")]
    snapshot.delete()
    copy.destroy()
    sandbox.destroy()
