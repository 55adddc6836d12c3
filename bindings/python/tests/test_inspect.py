"""Evals through the provider, with Inspect's mock model."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import inspect_ai
import pytest
import sandkit
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, ComposeService, SandboxEnvironmentSpec, sandbox
from sandkit.inspect import SandkitSandboxEnvironment
from support import IMAGE, fetch_from_host, run
from tasks.scripted import scripted_task

NOBODY = 65534
TASKS = Path(__file__).parent / "tasks"

# The host's table of subordinate ids is covered, and the Python is mounted where any user can read it.
AS_NOBODY = f"""
    echo {NOBODY}:300000:65536 >ids; mount --bind ids /etc/subuid; mount --bind ids /etc/subgid
    mount --bind {sys.prefix} python; chown {NOBODY}:{NOBODY} .
    exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"
"""


@pytest.fixture
def users_folder():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(TASKS, folder, dirs_exist_ok=True)
        shutil.copytree(Path(sandkit.__file__).parents[1], f"{folder}/site")
        shutil.copy(IMAGE, f"{folder}/image.tar")
        yield Path(folder)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a user subordinate ids")
def test_an_ordinary_user_with_no_docker_runs_a_dockerfile_and_two_services(users_folder):
    (users_folder / "python").mkdir()
    variables = {
        "PATH": "/usr/bin:/bin",
        "HOME": str(users_folder),
        "PYTHONPATH": f"{users_folder}/site:{users_folder}",
        "SANDKIT_BACKEND": "bubblewrap",
        "DOCKER_HOST": f"unix://{users_folder}/no-docker.sock",
    }
    script = """
        python/bin/python -m sandkit images tag ./image.tar python:3.12-slim
        python/bin/python python/bin/inspect eval totals/task.py orders/task.py --display plain
        python/bin/python -m sandkit ls --json >left.json
    """
    run("unshare", "--mount", "sh", "-ec", AS_NOBODY, "sh", "sh", "-ec", script, cwd=users_folder, env=variables)
    files = list((users_folder / "logs").iterdir())
    logs = [read_eval_log(file) for file in files]
    assert {log.eval.task: scores(log) for log in logs} == {"totals": ["C", "C"], "orders": ["C", "C"]}
    assert {file.stat().st_uid for file in files} == {NOBODY}
    assert (users_folder / "left.json").read_text().strip() == "[]"


def scores(log):
    assert log.status == "success", log.error.traceback
    return [sample.scores["match"].value for sample in log.samples]


@pytest.fixture
def evaluate(backend, base_image, tmp_path):
    """Runs one sample. `services` gives each service's keys beyond its image and its idle command."""

    def evaluate(command, target="", services=None, config=None, setup=None, **options):
        idle = {"image": base_image, "command": "tail -f /dev/null"}
        services = {name: ComposeService(**idle | keys) for name, keys in (services or {"default": {}}).items()}
        spec = SandboxEnvironmentSpec("sandkit", config or ComposeConfig(services=services))
        task = scripted_task([Sample(input=command, target=target)], spec, setup)
        [log] = inspect_ai.eval(task, log_dir=str(tmp_path / "logs"), display="none", **options)
        return log

    yield evaluate
    assert backend.list() == []


def before_the_model(action):
    @solver(name="before_the_model")
    def make():
        async def solve(state, generate):
            await action()
            return state

        return solve

    return make()


@pytest.mark.parametrize("lost", ["default", "database"])
def test_a_lost_sandbox_is_an_error_and_no_score(evaluate, lost):
    lose = before_the_model(lambda: sandbox(lost).as_type(SandkitSandboxEnvironment).sandbox.teardown())
    log = evaluate("echo fine", "fine", {"default": {}, "database": {}}, setup=lose, fail_on_error=False)
    [sample] = log.samples
    assert not sample.scores
    assert "torn down" in sample.error.message


def test_the_models_own_mistakes_go_to_the_model(evaluate):
    async def make_mistakes():
        result = await sandbox().exec(["sh", "-c", "kill -KILL $$"])
        assert (result.success, result.returncode) == (False, 137)
        assert (await sandbox().exec(["no-such-program"])).returncode == 127
        assert (await sandbox().exec(["echo", "x" * ((128 << 10) - 1)])).success
        assert "too long" in (await sandbox().exec(["echo", "x" * (128 << 10)])).stderr
        with pytest.raises(FileNotFoundError):
            await sandbox().read_file("/etc/passwd/below")
        with pytest.raises(PermissionError):
            await sandbox().write_file("/sys/new", "")

    assert scores(evaluate("exit 1", "right", setup=before_the_model(make_mistakes))) == ["I"]


def test_a_user_whom_the_image_lacks_is_an_error_and_no_score(evaluate):
    as_stranger = before_the_model(lambda: sandbox().exec(["true"], user="stranger"))
    assert "SandboxUserUnsupportedError" in evaluate("true", setup=as_stranger).error.message


def test_caveats_reach_the_log(evaluate):
    [sample] = read_eval_log(evaluate("true").location, resolve_attachments=True).samples
    notes = [event.data for event in sample.events if event.event == "info" and event.source == "sandkit"]
    assert any("no_privilege_escalation" in note and "sudo" in note for note in notes)


@pytest.mark.parametrize(("keys", "answer"), [({}, "from the host"), ({"network_mode": "none"}, "offline")])
def test_the_operators_network_goes_only_to_a_service_that_has_one(evaluate, host_port, monkeypatch, keys, answer):
    monkeypatch.setenv("SANDKIT_NETWORK", f"a.example, 127.0.0.1:{host_port}")
    command = f"{fetch_from_host(host_port)} 2>/dev/null || echo offline"
    assert scores(evaluate(command, answer, {"default": keys})) == ["C"]


def test_a_writable_host_mount_needs_inspects_own_setting(evaluate, base_image, tmp_path):
    config = tmp_path / "compose.yaml"
    services = f"services: {{default: {{image: '{base_image}', command: sleep infinity, volumes: ['.:/host']}}}}\n"
    config.write_text(services)
    assert "unsafe_allow_writable_host_mounts" in evaluate("true", config=str(config)).error.message
    config.write_text(services + "x-inspect_docker_sandbox: {unsafe_allow_writable_host_mounts: true}")
    evaluate("echo written >/host/note", config=str(config))
    assert (tmp_path / "note").read_text() == "written\n"


def test_no_cleanup_keeps_the_files_until_inspects_cleanup_command(backend, evaluate, base_image, tmp_path, capsys):
    config = tmp_path / "compose.yaml"
    config.write_text(f"""
        services: {{default: {{image: '{base_image}', command: sleep infinity, volumes: ['data:/data', /scratch]}}}}
        volumes: {{data: {{}}}}
    """)
    evaluate("echo evidence | tee /tmp/note /data/note", config=str(config), sandbox_cleanup=False)
    [kept] = backend.list()
    assert kept.id in capsys.readouterr().out
    assert backend.connect(kept.id).exec("cat /tmp/note /data/note").stdout == b"evidence\n" * 2
    run("inspect", "sandbox", "cleanup", "sandkit")
    assert backend.volumes() == []
