"""Daytona's own client, on each route that sandkit uses."""

import base64
import os

from daytona import Daytona

assert os.environ["DAYTONA_V2_API_URL"].startswith("http://127.0.0.1:")
os.environ["DAYTONA_V0_API_URL"] = os.environ["DAYTONA_V2_API_URL"]


def finish(process):
    events = list(process.stream_logs(encoding="base64"))
    printed = b"".join(base64.b64decode(event.frame.data) for event in events if event.type == "log")
    return printed, [event.result for event in events if event.type == "state"][-1]


daytona = Daytona().v2
lifecycle = {"timeout_seconds": 300, "on_timeout": "delete", "idle_expiry_seconds": -1}
sandbox = daytona.create(
    "debian", labels={"a": "1"}, lifecycle_policy=lifecycle, network_policy={"block_all": True}, wait_seconds=60
)
assert sandbox.create_access_token(operations=["toolbox"], ports=[])

line = 'cat | tee /kept; printf "\\377$A"; exit 3'
process = sandbox.process.start(argv=["sh", "-c", line], cwd="/", env={"A": "b"}, user="root", tag="t", stdin="open")
assert [found.id for found in sandbox.process.list(tag="t", state="running").items] == [process.id]
process.write_stdin(b"\0\xfe")
process.close_stdin()
printed, result = finish(process)
assert (printed, result.exit_code) == (b"\0\xfe\xffb", 3)

sleeper = sandbox.process.start(argv=["sleep", "600"])
sleeper.kill(signal="KILL")
assert finish(sleeper)[1].reason == "signaled"

assert sandbox.set_labels({"a": "2"}) == {"a": "2"}
assert sandbox.update_lifecycle_policy(timeout_seconds=600, on_timeout="delete").timeout_at
before = sandbox.get_network_policy()
assert before.applied.block_all
wanted = {"block_all": True, "allow_domains": ["a.invalid"], "allow_cidrs": ["192.0.2.0/24"]}
assert list(sandbox.update_network_policy(network_policy=wanted, if_match=before.etag).desired.allow_domains) == ["a.invalid"]

snapshot = sandbox.create_snapshot("saved")
assert [found.id for found in daytona.snapshots.list(name="saved").items] == [snapshot.id]
copy = daytona.create_from_snapshot(snapshot.id, labels={"a": "3"}, lifecycle_policy=lifecycle)
assert finish(copy.process.start(argv=["cat", "/kept"]))[0] == b"\0\xfe"
assert {found.id for found in daytona.list().items} == {sandbox.id, copy.id}
assert daytona.get(copy.id).labels == {"a": "3"}
copy.delete()
sandbox.delete()
daytona.snapshots.delete(snapshot.id)
assert not daytona.list().items
