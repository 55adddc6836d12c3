"""Missing output and a cut upload never pass for success."""

import gzip
import signal
import time

import pytest
from e2b import SandboxException


def start_unattended(sandbox, line):
    """Starts a command that waits for the file `go`, and leaves it with no client."""
    command = sandbox.commands.run(f"until [ -e /tmp/go ]; do sleep 0.2; done; {line}", background=True)
    command.disconnect()
    return command.pid


def finish_unattended(sandbox):
    sandbox.files.write("/tmp/go", "")
    while sandbox.commands.list():
        time.sleep(0.1)


def test_output_that_is_no_longer_kept_is_an_error(gateway, sandbox):
    pid = start_unattended(sandbox, "seq 500000")
    # The restart ends the first stream for certain.
    gateway.restart(signal.SIGTERM)
    finish_unattended(sandbox)
    for _ in range(2):
        with pytest.raises(SandboxException, match="exit status 0, but .* no longer kept"):
            sandbox.commands.connect(pid).wait()


def test_output_outlasts_a_crash_of_the_gateway(gateway, sandbox):
    pid = start_unattended(sandbox, "echo result")
    gateway.restart(signal.SIGKILL)
    finish_unattended(sandbox)
    assert sandbox.commands.connect(pid).wait().stdout == "result\n"


def test_a_gzip_upload_is_stored_whole_or_not_at_all(gateway, sandbox):
    path = sandbox.upload_url("packed").removeprefix(gateway.url)
    headers = {"Content_Type": "application/octet-stream", "Content_Encoding": "gzip"}
    members = gzip.compress(b"first\n") + gzip.compress(b"second\n")
    assert gateway.ask(path, members, **headers)[0] == 200
    for damaged in [members[:15], members[:-12], members[:-3], members + b"trailing text"]:
        assert gateway.ask(path, damaged, **headers)[0] >= 400
    assert sandbox.files.read("packed") == "first\nsecond\n"
