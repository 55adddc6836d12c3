"""Sandboxes, keys, limits and restarts."""

import json
import pathlib
import shutil
import signal
import time

import pytest
from e2b import AuthenticationException, NotFoundException, RateLimitException, Sandbox, SandboxException, SandboxQuery, SandboxState


def until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")


def test_listing_timeouts_and_metrics(gateway):
    first, second, other = (Sandbox.create(metadata={"a b": value}) for value in ["c&d", "c&d", "other"])
    pages = Sandbox.list(query=SandboxQuery(metadata={"a b": "c&d"}), limit=1)
    assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [second.sandbox_id, first.sandbox_id]
    assert not pages.has_next
    (metric,) = first.get_metrics()
    assert 0 < metric.mem_used < metric.mem_total
    other.set_timeout(1)
    until(lambda: not other.is_running())
    assert (first.kill(), first.kill(), other.kill(), second.is_running()) == (True, False, False, True)


def test_pausing(sandbox):
    sandbox.files.write("file", "kept")
    sleeper = sandbox.commands.run("sleep 600", background=True, timeout=0)
    for keep_memory, pids in [(True, [sleeper.pid]), (False, [])]:
        sandbox.pause(keep_memory=keep_memory)
        assert (sandbox.is_running(), sandbox.get_info().state) == (False, SandboxState.PAUSED)
        again = Sandbox.connect(sandbox.sandbox_id)
        assert (again.files.read("file"), [listed.pid for listed in again.commands.list()]) == ("kept", pids)
    assert sandbox.commands.run("echo $FROM").stdout == "sandbox\n"


def test_traffic_wakes_what_paused_itself(gateway):
    sandbox = Sandbox.create(timeout=3, lifecycle={"on_timeout": "pause", "auto_resume": True})
    until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.files.exists("/etc/passwd")


def test_snapshots_and_forks(sandbox, capabilities):
    if "memory_snapshot" not in capabilities:
        for attempt in (sandbox.create_snapshot, sandbox.fork):
            with pytest.raises(SandboxException, match="memory_snapshot"):
                attempt()
        return
    adder = sandbox.commands.run("read a; read b; echo $((a + b))", background=True, stdin=True, timeout=0)
    adder.send_stdin("40\n")
    snapshot = sandbox.create_snapshot(name="prepared")
    assert [listed.snapshot_id for listed in Sandbox.list_snapshots().next_items()] == [snapshot.snapshot_id]
    for index, copy in enumerate([Sandbox.create("prepared"), *sandbox.fork(count=2, timeout=300)]):
        command = copy.commands.connect(adder.pid)
        copy.commands.send_stdin(adder.pid, f"{index}\n")
        assert command.wait().stdout == f"{40 + index}\n"
    assert (Sandbox.delete_snapshot(snapshot.snapshot_id), Sandbox.delete_snapshot(snapshot.snapshot_id)) == (True, False)


def test_keys_are_kept_apart(gateway, sandbox, keys):
    path = "/sandboxes/" + sandbox.sandbox_id
    assert gateway.ask(path + "/snapshots", {"name": "mine", "memory": False})[0] == 201
    assert Sandbox.list(api_key=keys[1]).next_items() == Sandbox.list_snapshots(api_key=keys[1]).next_items() == []
    assert not Sandbox.kill(sandbox.sandbox_id, api_key=keys[1]) and not Sandbox.delete_snapshot("mine", api_key=keys[1])
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=keys[1])
    assert gateway.ask("/v2/sandboxes", {"templateID": "mine"}, X_API_Key=keys[1])[0] == 404
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "2" * 40)
    assert gateway.ask(path, X_API_Key="")[0] == 401
    for route, body in [("/process.Process/List", {}), ("/files?path=/etc/passwd", None)]:
        assert gateway.ask(route, body, E2b_Sandbox_Id=sandbox.sandbox_id, X_Access_Token="wrong")[0] == 401
    assert sandbox.is_running() and Sandbox.delete_snapshot("mine")


def test_the_internet_never_includes_the_host(serve):
    gateway = serve("--internet")
    for rule in ["127.0.0.1", "host.sandkit.internal", "10.0.0.0/8"]:
        network = {"allowOut": [rule], "denyOut": ["0.0.0.0/0"]}
        got, said = gateway.ask("/v2/sandboxes", {"templateID": "base", "network": network})
        assert got == 400 and b"private address" in said
    fetch = "curl -s http://host.sandkit.internal:1/"
    assert "not public" in Sandbox.create().commands.run(fetch).stdout
    listed = Sandbox.create(network={"allow_out": ["*.a.invalid"], "deny_out": ["0.0.0.0/0"]})
    assert "allow-list" in listed.commands.run(fetch).stdout
    assert Sandbox.create(allow_internet_access=False).commands.run("echo $http_proxy").stdout == "\n"
    gateway.words.remove("--internet")
    gateway.restart(signal.SIGTERM)
    assert "network is off" in listed.commands.run(fetch).stdout


def test_limits_and_refusals(serve):
    gateway = serve("--max-sandboxes", "1", "--max-upload", "1KiB")
    for body, status, named in [
        ({"templateID": "other"}, 404, "base"),
        ({"templateID": "base", "volumeMounts": [{"name": "v"}]}, 501, "volumeMounts"),
        ({"templateID": "base", "allow_internet_access": True}, 501, "--internet"),
        ({"templateID": "base", "network": {"allowOut": ["a.invalid"], "denyOut": ["0.0.0.0/0"]}}, 501, "--internet"),
        ({"templateID": "base", "timeout": -1}, 400, "malformed"),
        (b" " * (1 << 20) + b"{}", 413, "1MiB"),
    ]:
        got, said = gateway.ask("/v2/sandboxes", body)
        assert (got, json.loads(said)["code"]) == (status, status) and named in json.loads(said)["message"]
    assert json.loads(gateway.ask("/volumes")[1])["code"] == 501
    made = [gateway.ask("/v2/sandboxes", {"templateID": "base"}, Idempotency_Key="once") for _ in range(2)]
    assert made[0] == made[1] and made[0][0] == 201
    with pytest.raises(RateLimitException):
        Sandbox.create()
    sandbox = Sandbox.connect(json.loads(made[0][1])["sandboxID"])
    sandbox.files.write("file", "old")
    with pytest.raises(SandboxException, match="1KiB"):
        sandbox.files.write("file", "x" * 2000)
    assert sandbox.files.read("file") == "old"
    sandbox.kill()
    assert Sandbox.create().is_running()


def test_a_restart_finds_everything_again(serve):
    gateway = serve()
    key, sandbox, paused = gateway.variables["E2B_API_KEY"], Sandbox.create(metadata={"a": "b"}), Sandbox.create()
    paused.files.write("file", "kept")
    paused.pause(keep_memory=False)
    echo = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    for how, code in [(signal.SIGTERM, 0), (signal.SIGKILL, -9)]:
        assert (gateway.restart(how), gateway.variables["E2B_API_KEY"]) == (code, key)
        assert (sandbox.get_info().metadata, [listed.pid for listed in sandbox.commands.list()]) == ({"a": "b"}, [echo.pid])
    again = sandbox.commands.connect(echo.pid)
    again.send_stdin("still here")
    again.close_stdin()
    assert (again.wait().stdout, paused.connect().files.read("file")) == ("still here", "kept")


def test_a_state_folder_of_version_1_opens(serve, keys, tmp_path):
    shutil.copytree(pathlib.Path(__file__).parent.parent / "fixtures/gateway-v1", tmp_path / "state")
    serve("--api-key", keys[0])
    (found,) = Sandbox.list().next_items()
    assert (found.metadata, found.state, found.cpu_count) == ({"job": "42"}, SandboxState.PAUSED, 2)
    assert [saved.snapshot_id for saved in Sandbox.list_snapshots(sandbox_id=found.sandbox_id).next_items()] == ["prepared:default"]
