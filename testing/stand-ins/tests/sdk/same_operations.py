"""With the official SDK, what `requests_have_the_sdks_form` does with sandkit."""

import io

from e2b import Sandbox, SandboxQuery

sandbox = Sandbox.create(
    timeout=60,
    metadata={"a b": "c&d"},
    allow_internet_access=False,
    network={"allow_public_traffic": False},
    lifecycle={"on_timeout": "kill", "paused_retention": 3600},
)
sandbox.get_info()
Sandbox.list(query=SandboxQuery(metadata={"a b": "c&d"})).next_items()
command = sandbox.commands.run("cat", background=True, stdin=True, user="root", cwd="/", envs={"A": "1"}, timeout=0)
command.send_stdin("input")
command.close_stdin()
command.wait()
sandbox.files.write("/large", io.BytesIO(bytes(1 << 20)), user="root")
sandbox.files.read("/large", user="root")
sandbox.set_timeout(4000)
snapshot = sandbox.create_snapshot(name="a-name-that-is-as-long-as-an-id", mode="filesystem")
Sandbox.list_snapshots(name="a-name-that-is-as-long-as-an-id").next_items()
Sandbox.delete_snapshot(snapshot.snapshot_id)
sandbox.set_paused_retention(3600)
sandbox.pause(keep_memory=True)
sandbox.connect(timeout=60)
sandbox.kill()
