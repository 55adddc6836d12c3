"""A command ends with its caller's interest, and a sandbox with its owner."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import uuid

import pytest
import sandkit
from support import IMAGE, is_sleeping, raises, wait_until


@pytest.fixture
def labels():
    return {"test": uuid.uuid4().hex}


@pytest.fixture
def start_script(labels):
    """Starts a Python program that has `backend`, and `spawn()` for a sandbox with the test's labels."""
    scripts = []

    def start(body):
        head = f"""
            import os, signal, sys, threading, time, sandkit
            signal.signal(signal.SIGINT, signal.default_int_handler)
            backend = sandkit.open(os.environ["SANDKIT_BACKEND"])
            def spawn(**options): return backend.spawn(image={IMAGE!r}, labels={labels!r}, **options)
        """
        source = textwrap.dedent(head) + textwrap.dedent(body)
        argv = [sys.executable, "-uW", "ignore::DeprecationWarning", "-c", source]
        scripts.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return scripts[-1]

    yield start
    for script in scripts:
        script.kill()
        script.communicate()


@pytest.mark.parametrize(
    "call",
    ["sandbox.exec('sleep 600')", "sandbox.session().exec('sleep 600')", "list(kept := sandbox.stream('sleep 600'))"],
)
def test_ctrl_c_kills_the_command_and_spares_the_sandbox(backend, start_script, call):
    script = start_script(f"""
        sandbox = spawn()
        print(sandbox.id)
        try:
            {call}
        except KeyboardInterrupt:
            print(sandbox.exec("echo interrupted").stdout_text, end="")
        sys.stdin.read()
    """)
    sandbox = backend.connect(script.stdout.readline().strip())
    wait_until(lambda: is_sleeping(sandbox))
    script.send_signal(signal.SIGINT)
    assert script.stdout.readline() == "interrupted\n"
    wait_until(lambda: not is_sleeping(sandbox))


@pytest.mark.anyio
async def test_a_cancelled_task_kills_its_command(sandbox):
    awaited = await (await sandkit.aio.open(os.environ["SANDKIT_BACKEND"])).connect(sandbox.id)
    task = asyncio.create_task(awaited.exec("setsid sleep 600 & sleep 600"))
    await asyncio.to_thread(wait_until, lambda: is_sleeping(sandbox))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    wait_until(lambda: not is_sleeping(sandbox))


@pytest.mark.anyio
@pytest.mark.parametrize("detached", [False, True])
async def test_a_cancelled_spawn_leaks_nothing(backend, labels, detached):
    awaited = await sandkit.aio.open(os.environ["SANDKIT_BACKEND"])
    for step in range(20):
        task = asyncio.create_task(awaited.spawn(image=IMAGE, labels=labels, detached=detached))
        await asyncio.sleep(step * 0.003)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await (await task).teardown()
    # This spawn starts after the cancelled ones, so any of them that went on would be listed by its end.
    await (await awaited.spawn(image=IMAGE)).teardown()
    wait_until(lambda: backend.list(labels=labels) == [])


def test_a_sandbox_ends_when_its_last_handle_is_collected(backend, labels):
    files = backend.spawn(image=IMAGE, labels=labels).files
    with backend.connect(backend.list(labels=labels)[0].id):
        pass
    assert files.exists("/etc")
    del files
    wait_until(lambda: backend.list(labels=labels) == [])


def test_a_call_after_the_block_says_why_the_sandbox_is_gone(backend):
    with backend.spawn(image=IMAGE) as sandbox:
        pass
    with raises("gone") as raised:
        sandbox.exec("true")
    assert raised.value.end_cause == "torn_down"


def test_the_interpreters_exit_ends_its_sandboxes_but_not_a_detached_one(backend, start_script, labels):
    script = start_script("""
        import atexit
        sandbox = spawn()
        atexit.register(lambda: print(sandbox.exec("echo still there").stdout_text, end=""))
        threading.Thread(target=spawn().exec, args=["sleep 600"], daemon=True).start()
        with spawn(detached=True, lifetime=600) as detached:
            print(detached.id)
    """)
    detached, last_words = script.communicate(timeout=60)[0].splitlines()
    assert (script.returncode, last_words) == (0, "still there")
    assert [info.id for info in backend.list(labels=labels)] == [detached]
    backend.connect(detached).teardown()


def test_a_forked_child_has_its_own_sandboxes_and_leaves_its_parents_alone(backend, start_script, labels):
    script = start_script("""
        with spawn() as sandbox:
            if os.fork() == 0:
                try:
                    sandbox.exec("true")
                except sandkit.Error as error:
                    print(error.fix)
                print(backend.connect(sandbox.id).exec("echo connected").stdout_text, end="")
                own = spawn()
                sys.exit(own.exec("exit 5").code)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            print(len(backend.list(labels=sandbox.info().labels)), sandbox.exec("true").code)
    """)
    fix, *rest = script.communicate(timeout=60)[0].splitlines()
    assert "backend.connect(id)" in fix
    assert rest == ["connected", "5", "1 0"]
    assert backend.list(labels=labels) == []


def test_a_killed_owners_sandbox_ends_although_its_forked_child_lives(backend, start_script, labels):
    script = start_script("""
        sandbox = spawn()
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
    """)
    assert script.stdout.readline() == "forked\n"
    assert len(backend.list(labels=labels)) == 1
    script.kill()
    wait_until(lambda: backend.list(labels=labels) == [])
