"""What an operator sets for all of a gateway's sandboxes."""

import json
import os
import signal
import subprocess
import threading
import time
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from e2b import BuildException, SandboxException, Template, wait_for_file
from e2b_code_interpreter import Sandbox


def sandkit(*words):
    return subprocess.run([os.environ["SANDKIT"], *words], capture_output=True, text=True, check=True).stdout


def output(sandbox, line):
    return sandbox.commands.run(line).stdout


def waiting_in_pools():
    return len(json.loads(sandkit("ls", "--json", "--label", "sandkit-gateway=pool")))


@pytest.fixture
def host(tmp_path):
    """A web server on this machine's loopback, as a sandbox names it."""
    (tmp_path / "index.html").write_text("from the host")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"host.sandkit.internal:{server.server_port}"
        server.shutdown()


def test_mounts_variables_and_the_allow_list_reach_every_sandbox(serve, host, tmp_path):
    (tmp_path / "shared").write_text("mounted")
    gateway = serve("--mount", f"{tmp_path}/shared:/shared", "--env", "A=1", "--env", "B=2", "--allow", host)
    look = f"echo $A $B $(cat /shared) $(curl -sf {host})"
    sandbox = Sandbox.create("base", envs={"B": "own"})
    assert output(sandbox, look) == "1 own mounted from the host\n"
    restored = Sandbox.create(sandbox.create_snapshot(mode="filesystem").snapshot_id)
    restored.pause(keep_memory=False)
    assert output(Sandbox.connect(restored.sandbox_id), look) == "1 own mounted from the host\n"
    assert output(Sandbox.create("base", allow_internet_access=False), look) == "1 2 mounted\n"
    with pytest.raises(SandboxException, match="may contact only"):
        Sandbox.create("base", network={"allow_out": ["host.sandkit.internal:1"], "deny_out": ["0.0.0.0/0"]})
    Template.build(Template().from_base_image().run_cmd(f"curl -sf {host} >fetched"), "app")
    assert output(Sandbox.create("app"), "cat fetched") == "from the host"

    del gateway.words[-2:]
    gateway.restart(signal.SIGTERM)
    assert output(sandbox, look) == "1 own mounted\n"


def test_a_pool_hands_out_started_sandboxes_once_and_leaves_none(serve):
    gateway = serve("--pool", "1", "--interpreter", "base")
    asked_at = time.time()
    first, second = Sandbox.create(), Sandbox.create()
    kernel_start = "import os; os.path.getmtime('/tmp/.sandkit-contexts-root/default-python.json')"
    assert float(first.run_code(f"x = 1; {kernel_start}").text) < asked_at
    assert second.run_code("x").error.name == "NameError"
    assert output(Sandbox.create(envs={"OWN": "value"}), "echo $OWN") == "value\n"

    Template.build(Template().from_base_image().set_start_cmd("echo once >>log", wait_for_file("log")), "app")
    built = Sandbox.create("app")
    assert output(built, "cat log") == "once\n"
    for sandbox in (second, built):
        sandbox.kill()

    gateway.words.remove("--pool")
    gateway.words.remove("1")
    gateway.restart(signal.SIGTERM)
    assert waiting_in_pools() == 1 and first.run_code("x").text == "1"


def test_a_record_is_found_by_the_clients_id(serve):
    serve()
    sandbox = Sandbox.create("base")
    sandbox.commands.run("echo before the pause")
    sandbox.pause(keep_memory=False)
    Sandbox.connect(sandbox.sandbox_id).commands.run("echo after the pause")
    sandbox.kill()
    record = sandkit("log", sandbox.sandbox_id)
    assert record.index("before the pause") < record.index("after the pause")


def test_browsers_are_let_in_only_on_request(serve):
    def allowed_origin(origin, path, method="OPTIONS", **headers):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", **headers}
        try:
            reply = urllib.request.urlopen(urllib.request.Request(gateway.url + path, headers=headers, method=method))
        except urllib.error.HTTPError as refusal:
            reply = refusal
        return reply.headers["Access-Control-Allow-Origin"]

    page = "https://app.example"
    gateway = serve("--cors", page)
    for path in ["/v2/sandboxes", "/process.Process/Start", "/execute", "/health"]:
        assert allowed_origin(page, path) == allowed_origin(page, path, "GET") == page
    assert allowed_origin("https://other.example", "/v2/sandboxes") is None
    assert allowed_origin(page, "/", Host=f"8000-{Sandbox.create('base').sandbox_id}.localhost") is None

    del gateway.words[-2:]
    gateway.restart(signal.SIGTERM)
    assert allowed_origin(page, "/v2/sandboxes") is None


def test_memory_snapshots_as_files_and_no_builds(serve):
    serve("--memory-snapshots-as-files", "--no-builds")
    sandbox = Sandbox.create("base")
    sandbox.files.write("note", "kept")
    for copy in [Sandbox.create(sandbox.create_snapshot().snapshot_id), *sandbox.fork(count=1, timeout=300)]:
        assert copy.files.read("note") == "kept"
    with pytest.raises(BuildException, match="--no-builds"):
        Template.build(Template().from_base_image(), "app")


def test_a_dockerfiles_folder_is_a_template(serve, tmp_path):
    sandkit("images", "tag", os.environ["SANDKIT_TEST_IMAGE"], "localhost:1/python:test")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/Dockerfile").write_text("FROM localhost:1/python:test\nRUN echo built >/note\n")
    serve("--template", f"app={tmp_path}/app")
    assert Sandbox.create("app").files.read("/note") == "built\n"
