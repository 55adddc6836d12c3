"""Shows envd's four weaknesses, through the official SDK."""

import time

from e2b import CommandExitException, Sandbox


def wait_for(path):
    sandbox.commands.run(f"until [ -s {path} ]; do sleep 0.05; done")


with Sandbox.create() as sandbox:
    parent = sandbox.commands.run("sleep 600 & echo $! >child; wait", background=True)
    wait_for("child")
    parent.kill()
    time.sleep(0.5)
    sandbox.commands.run("kill -0 $(cat child)")

    assert sandbox.commands.run("(sleep 1; echo late) & echo early").stdout == "early\nlate\n"

    def death(signal):
        try:
            sandbox.commands.run(f"kill -{signal} $$")
        except CommandExitException as failure:
            return failure.exit_code, failure.error

    assert death("USR1") == death("TERM") and death("TERM")[0] == -1

    talker = sandbox.commands.run("read; echo lost; sleep 0.5; echo >said; read; echo heard", background=True, stdin=True)
    talker.disconnect()
    time.sleep(0.5)
    sandbox.commands.send_stdin(talker.pid, "\n")
    wait_for("said")
    again = sandbox.commands.connect(talker.pid)
    sandbox.commands.send_stdin(talker.pid, "\n")
    assert again.wait().stdout == "heard\n"
