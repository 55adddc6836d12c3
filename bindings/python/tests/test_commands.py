import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import PurePosixPath

import pytest
import sandkit
from support import IMAGE, is_sleeping, raises, wait_until


def test_a_line_goes_to_the_shell_and_a_list_does_not(sandbox):
    result = sandbox.exec("echo $((6 * 7)); printf '\\377' >&2; exit 3")
    assert (result.code, result.stdout, result.stdout_text, result.success) == (3, b"42\n", "42\n", False)
    assert (result.stderr, result.stderr_text) == (b"\xff", "\ufffd")
    assert sandbox.exec(["echo", "$HOME", b"\xff", PurePosixPath("/a")]).stdout == b"$HOME \xff /a\n"


def test_options_reach_the_command(sandbox):
    result = sandbox.exec("pwd; echo $A; id -u; cat", cwd="/tmp", env={"A": "é"}, user=0, stdin="typed")
    assert result.stdout_text == "/tmp\né\n0\ntyped"
    assert sandbox.exec("echo $0", shell=["bash", "-c"]).stdout == b"bash\n"
    assert sandbox.exec("stty size", terminal=(100, 30)).stdout == b"30 100\r\n"
    capped = sandbox.exec("head -c 5000 /dev/zero", output_cap=1000)
    assert (len(capped.stdout), capped.stdout_dropped) == (1000, 4000)


@pytest.mark.parametrize("timeout", [0.2, "200ms", timedelta(milliseconds=200)])
def test_a_timeout_is_a_result(sandbox, timeout):
    result = sandbox.exec("sleep 600", timeout=timeout)
    assert (result.outcome, result.code, result.success) == ("timed_out", None, False)


def test_other_endings_are_results(sandbox):
    assert sandbox.exec("kill -TERM $$").signal == signal.SIGTERM
    assert sandbox.exec(["no-such-program"]).not_started == "no_such_program"


def test_a_wrong_argument_is_named(backend, sandbox):
    with pytest.raises(TypeError, match="`timout`"):
        sandbox.exec("true", timout=1)
    with pytest.raises(TypeError, match="bash"):
        sandbox.exec("true", shell=True)
    with pytest.raises(ValueError, match="timeout=None"):
        sandbox.exec("true", timeout=0)
    with pytest.raises(TypeError, match="`env`"):
        sandbox.exec("true", env={"A": 1})
    with pytest.raises(ValueError, match="no program"):
        sandbox.exec([])
    with raises("invalid_input", "-1"):
        sandbox.exec("true", timeout=-1)
    with raises("invalid_input", "memroy"):
        backend.spawn(memroy="1GiB")
    with raises("invalid_input", "`memory`.*16MiB"):
        backend.spawn(memory=1024)
    with raises("invalid_input", "bubblewrap"):
        sandkit.open("bublewrap")


def test_a_stream_has_the_output_and_then_the_exit(sandbox):
    with sandbox.stream("echo ready; read line; echo $line >&2; exit 2", open_stdin=True) as stream:
        assert next(stream) == sandkit.Stdout(b"ready\n")
        stream.process.write("typed\n")
        *output, exit = stream
    assert (output, exit.code) == ([sandkit.Stderr(b"typed\n")], 2)


def test_leaving_a_stream_kills_its_command(sandbox):
    with sandbox.stream("sleep 600") as stream:
        wait_until(lambda: is_sleeping(sandbox))
    assert stream.process.wait().signal == signal.SIGKILL


def test_a_background_process_is_found_by_its_id(backend, sandbox):
    process = sandbox.start("echo up; exec sleep 600")
    process.wait_ready(output="up")
    other = backend.connect(sandbox.id)
    assert [info.id for info in other.processes() if info.exit is None] == [process.id]
    other.process(process.id).signal(signal.SIGTERM)
    assert process.wait().signal == signal.SIGTERM
    assert next(other.process(process.id).output(1)) == sandkit.Stdout(b"p\n")


def test_a_session_keeps_its_state(sandbox):
    with sandbox.session(shell=["bash", "-c"]) as session:
        session.exec("cd /etc; greet() { echo hello $1; }")
        assert session.exec("greet $PWD").stdout == b"hello /etc\n"


def test_a_blocked_thread_lets_others_run(sandbox):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(sandbox.exec, "touch waiting; until [ -e go ]; do sleep 0.02; done", timeout=60)
        wait_until(lambda: sandbox.files.exists("waiting"))
        sandbox.files.write("go", "")
        assert waiting.result().success


@pytest.mark.anyio
async def test_awaited_commands_overlap():
    backend = await sandkit.aio.open(os.environ["SANDKIT_BACKEND"])
    async with await asyncio.create_task(backend.spawn(image=IMAGE)) as sandbox:
        line = "touch $N; until [ $(ls | wc -l) = 8 ]; do sleep 0.02; done; echo $N"
        results = await asyncio.gather(*(sandbox.exec(line, env={"N": str(n)}, timeout=60) for n in range(8)))
    assert [int(result.stdout) for result in results] == list(range(8))


@pytest.mark.anyio
async def test_a_cancelled_wait_for_a_background_process_loses_nothing():
    backend = await sandkit.aio.open(os.environ["SANDKIT_BACKEND"])
    async with backend.spawn(image=IMAGE) as sandbox:
        process = await sandbox.start("cat", open_stdin=True)
        events = process.output()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.05)
        await process.write("late")
        await process.close_stdin()
        output, exit = [event async for event in events]
    assert (output, exit.code) == (sandkit.Stdout(b"late"), 0)


@pytest.mark.anyio
async def test_a_blocking_call_works_inside_an_event_loop(sandbox):
    assert sandbox.exec("echo as in a notebook").stdout == b"as in a notebook\n"


def test_check_raises_for_a_failed_command(sandbox):
    assert sandbox.exec("echo fine").check().stdout_text == "fine\n"
    failed = sandbox.exec(r"echo out; printf 'one\n\033[2Jtwo\n' >&2; exit 3")
    with pytest.raises(sandkit.Error) as raised:
        failed.check()
    assert str(raised.value) == "the command exited with code 3. Its stderr ends:\n    one\n    \\x1b[2Jtwo"
    assert (raised.value.kind, raised.value.output) == ("command_failed", failed)


def test_a_named_session_is_opened_again_and_streams(backend, sandbox):
    with sandbox.session("build") as session:
        session.exec("cd /tmp; step=1")
    again = backend.connect(sandbox.id).session("build")
    assert (again.name, sandbox.sessions()) == ("build", ["build"])
    with again.stream("echo $step $PWD") as events:
        assert b"".join(event.data for event in events if isinstance(event, sandkit.Stdout)) == b"1 /tmp\n"
    again.close()
    assert sandbox.sessions() == []
