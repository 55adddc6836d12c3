"""Trials through the environment, with Harbor's `oracle` agent."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths
from sandkit.harbor import SandkitEnvironment
from support import REPOSITORY, fetch_from_host, raises, run

EXAMPLES = REPOSITORY / "bench/tasks/examples"


def run_trials(tasks, agent, folder):
    """Returns each task's result, and its trial's log."""
    run("harbor", "run", "--path", tasks, "--agent", agent, "--env", "sandkit.harbor:SandkitEnvironment", cwd=folder)
    trials = [
        (json.loads(file.read_text()), file.with_name("trial.log")) for file in folder.glob("jobs/*/*/result.json")
    ]
    return {result["task_name"]: (result, log.read_text()) for result, log in trials}


def test_the_oracle_gets_full_reward_and_a_wrong_solution_none(backend, base_image, tmp_path):
    tasks = shutil.copytree(EXAMPLES, tmp_path / "tasks")
    unsolved = shutil.copytree(EXAMPLES / "fix-totals", tasks / "unsolved")
    (unsolved / "solution/solve.sh").write_text("#!/bin/sh\n")
    (unsolved / "task.toml").write_text('[task]\nname = "sandkit/unsolved"\n')
    trials = run_trials(tasks, "oracle", tmp_path)
    assert [result["exception_info"] for result, _ in trials.values()] == [None] * 4
    assert {name: result["verifier_result"]["rewards"]["reward"] for name, (result, _) in trials.items()} == {
        "sandkit/count-orders": 1,
        "sandkit/fix-totals": 1,
        "sandkit/serve-status": 1,
        "sandkit/unsolved": 0,
    }
    assert "no_privilege_escalation" in trials["sandkit/fix-totals"][1]
    assert backend.list() == []


@pytest.mark.parametrize("agent", ["LosesItsSandboxMidway", "LosesItsSandboxAtTheEnd"])
def test_a_trial_that_loses_its_sandbox_is_not_graded(base_image, tmp_path, monkeypatch, agent):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "tasks"), prepend=os.pathsep)
    task = shutil.copytree(EXAMPLES / "fix-totals", tmp_path / "task")
    (task / "task.toml").write_text('[verifier]\nenvironment_mode = "separate"\n')
    (task / "tests/Dockerfile").write_text(f"FROM {base_image}\nCOPY . /tests\n")
    [(result, _)] = run_trials(task, f"unlucky:{agent}", tmp_path).values()
    assert "sandbox" in result["exception_info"]["exception_message"]
    assert (result["verifier"], result["reward_valid"]) == (None, False)


def test_a_failed_build_names_the_tasks_file_and_the_operators_setting(base_image, tmp_path):
    task = shutil.copytree(EXAMPLES / "fix-totals", tmp_path / "task")
    (task / "environment/Dockerfile").write_text(f"FROM {base_image}\nRUN echo could not resolve host; exit 1\n")
    [(result, log)] = run_trials(task, "oracle", tmp_path).values()
    message = result["exception_info"]["exception_message"]
    assert ("Dockerfile:2" in message, "SANDKIT_NETWORK" in message, "generated" in message) == (True, True, False)
    assert "never started" not in log


@pytest.fixture
async def start(backend, base_image, tmp_path):
    """Starts an environment from the base image, with a compose file if `compose` has one's text."""
    started = []

    async def start(compose=None, config=None, **options):
        folder = tmp_path / "task/environment"
        folder.mkdir(parents=True, exist_ok=True)
        if compose:
            (folder / "docker-compose.yaml").write_text(compose)
        config = EnvironmentConfig(docker_image=base_image, **config or {})
        started.append(SandkitEnvironment(folder, "task", "trial", TrialPaths(tmp_path / "trial"), config, **options))
        await started[-1].start(force_build=False)
        return started[-1]

    yield start
    for environment in started:
        await environment.stop(delete=True)
    assert (backend.list(), backend.volumes()) == ([], [])


@pytest.mark.anyio
async def test_a_command_has_the_tasks_settings(start):
    environment = await start(config={"workdir": "/etc", "env": {"PRICE": "$5 🙂"}})
    lines = []

    async def note(line, stream):
        lines.append((stream, line))

    with environment.scoped_output_callback(note):
        result = await environment.exec("echo $PWD $PRICE; printf one >&2; sleep 0.1; printf ' line' >&2; exit 3")
    assert (result.stdout, result.stderr, result.return_code) == ("/etc $5 🙂\n", "one line", 3)
    assert lines == [("stdout", "/etc $5 🙂\n"), ("stderr", "one line")]
    assert (await environment.exec(f"echo {'x' * 200_000} | wc -c; [[ $BASH ]]")).stdout == "200001\n"


@pytest.mark.anyio
async def test_a_command_runs_on_after_its_time_as_under_docker(start):
    environment = await start()
    line = "until [ -e /tmp/go ]; do sleep 0.05; done; head -c 20000000 /dev/zero; touch /tmp/"
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        await environment.exec(line + "timed-out", timeout_sec=1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(environment.exec(line + "cancelled"), 1)
    both_end = "cd /tmp; touch go; until [ -e timed-out -a -e cancelled ]; do sleep 0.05; done"
    assert (await environment.exec(both_end, timeout_sec=60)).return_code == 0


@pytest.mark.anyio
async def test_the_network_policy_changes_between_phases(start, host_port):
    environment = await start(network="127.0.0.1,2001:db8::1", network_policy=NetworkPolicy(network_mode="no-network"))
    reached = [(await environment.exec(fetch_from_host(host_port))).return_code == 0]
    for policy in (
        NetworkPolicy(network_mode="public"),
        NetworkPolicy(network_mode="allowlist", allowed_hosts=["2001:db8::1"]),
        NetworkPolicy(network_mode="allowlist", allowed_hosts=["127.0.0.1"]),
        NetworkPolicy(network_mode="no-network"),
    ):
        await environment.set_network_policy(policy)
        reached.append((await environment.exec(fetch_from_host(host_port))).return_code == 0)
    assert reached == [False, True, False, True, False]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("granted", "host"),
    [("none", "a.example")]
    + [("public", host) for host in ("127.0.0.1", "10.0.0.0/8", "host.sandkit.internal", "fec0::/10", "8000::/1")],
)
async def test_a_task_cannot_allow_itself_more_than_the_operator_grants(start, granted, host):
    with raises("permission_denied", host):
        await start(network=granted, network_policy=NetworkPolicy(network_mode="allowlist", allowed_hosts=[host]))


@pytest.mark.anyio
@pytest.mark.parametrize(("network", "word"), [("public,10.1.0.0/16", "`public`"), ("off", "`off`")])
async def test_a_kind_of_network_is_not_taken_for_a_host(start, network, word):
    with raises("invalid_input", word):
        await start(network=network)


@pytest.mark.anyio
async def test_a_failed_start_leaves_no_volume(start):
    with raises("not_ready"):
        await start("""
            services:
              main: {volumes: ["data:/data"], healthcheck: {test: "false", interval: 50ms, retries: 1}}
            volumes: {data: {}}
        """)


SIDECAR = """
services:
  sidecar:
    image: ${PREBUILT_IMAGE_NAME}
    command: sleep infinity
    volumes: ["${HOST_AGENT_LOGS_PATH}:${ENV_AGENT_LOGS_PATH}"]
"""


@pytest.mark.anyio
async def test_a_sidecars_evidence_is_collected_after_main_stops(start, tmp_path):
    environment = await start(SIDECAR)
    await environment.exec("echo shared >/logs/agent/note")
    await environment.stop_service("main")
    assert (await environment.service_exec("cat /logs/agent/note", service="sidecar")).stdout == "shared\n"
    await environment.service_download_dir("/logs/agent", tmp_path / "out/agent", service="sidecar")
    await environment.service_download_file("/logs/agent/note", tmp_path / "out/more/note", service="sidecar")
    assert [file.read_text() for file in tmp_path.glob("out/*/note")] == ["shared\n"] * 2
    with pytest.raises(FileNotFoundError):
        await environment.service_download_file("/missing", tmp_path / "missing", service="sidecar")


@pytest.mark.anyio
async def test_a_lost_sidecar_is_an_error_and_no_result(backend, start):
    environment = await start(SIDECAR)
    [sidecar] = [info for info in backend.list() if info.hostname == "sidecar"]
    backend.connect(sidecar.id).teardown()
    with raises("gone", "`sidecar`"):
        await environment.exec("true")
    with raises("gone", "`sidecar`"):
        await environment.stop(delete=True)


@pytest.mark.anyio
async def test_a_task_mounts_nothing_outside_its_folder(start):
    with raises("permission_denied", "/etc"):
        await start("services: {main: {volumes: ['/etc:/host']}}")
