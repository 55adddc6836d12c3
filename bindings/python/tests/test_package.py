"""The package as a whole: its two styles, its docstrings, its types and its program."""

import inspect
import signal
import subprocess
import sys

import pytest
import sandkit
from support import IMAGE, run, wait_until

HANDLES = [name for name in sandkit.aio.__all__ if name not in ("Error", "Secret", "open")]


def public_members(handle):
    return {name: member for name, member in inspect.getmembers(handle) if not name.startswith("_")}


@pytest.mark.parametrize("name", HANDLES)
def test_both_styles_have_the_same_documented_members(name):
    blocking, awaited = public_members(getattr(sandkit, name)), public_members(getattr(sandkit.aio, name))
    assert blocking.keys() == awaited.keys()
    assert [name for name, member in [*blocking.items(), *awaited.items()] if not member.__doc__] == []


def test_a_type_checker_sees_a_users_mistakes(tmp_path):
    (tmp_path / "user.py").write_text("""import sandkit
with sandkit.open("docker").spawn(memory="1GiB") as sandbox:
    text: str = sandbox.fork(2)[0].exec("ls", timeout=1).stdout_text + sandbox.id
    sandbox.exec("ls", timout=1)
    text = sandbox.files.read("a")
async def main() -> int | None:
    async with (await sandkit.aio.open("docker")).spawn() as sandbox:
        return (await sandbox.exec(["ls"])).code
""")
    done = subprocess.run(["mypy", "--strict", "user.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert [line.split(":")[1] for line in done.stdout.splitlines() if ": error" in line] == ["4", "5"], done.stdout


def test_the_program_passes_on_its_commands_output_and_code():
    program = [sys.executable, "-m", "sandkit"]
    done = subprocess.run(
        [*program, "run", "-i", "--image", IMAGE, "--", "sh", "-c", "cat; exit 7"],
        input=b"\xff",
        capture_output=True,
        check=False,
    )
    assert (done.returncode, done.stdout) == (7, b"\xff")
    assert run(*program, "--version") == f"sandkit {sandkit.__version__}\n"


def test_ctrl_c_ends_the_program_and_its_sandbox(backend):
    line = "echo ready; sleep 600"
    argv = [sys.executable, "-m", "sandkit", "run", "--image", IMAGE, "--label", "by=program", "--", "sh", "-c", line]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as program:
        assert program.stdout.readline() == b"ready\n"
        program.send_signal(signal.SIGINT)
        assert program.wait(60) == 128 + signal.SIGINT
    wait_until(lambda: backend.list(labels={"by": "program"}) == [])


def test_the_program_starts_itself_to_serve_a_groups_ports(backend, base_image, tmp_path):
    (tmp_path / "compose.yaml").write_text(
        f"services: {{web: {{image: '{base_image}', command: sleep infinity, ports: ['80']}}}}"
    )
    run(sys.executable, "-m", "sandkit", "up", "--group", "held", cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert len(backend.list(group="held")) == 1
    run(sys.executable, "-m", "sandkit", "down", "held")
