"""Template builds through the official SDK."""

import io
import json
import os
import shutil
import signal
import subprocess
import tarfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file, wait_for_url

DOCKERFILE = """FROM localhost:1/python:test
ENV GREETING="hello there"
WORKDIR /srv/app
COPY site/ ./
RUN echo "$GREETING" >index.html
"""


def sandkit(*words):
    return subprocess.run([os.environ["SANDKIT"], *words], capture_output=True, text=True, check=True).stdout


def output(sandbox, line):
    return sandbox.commands.run(line).stdout


def test_a_dockerfile_is_built_and_started_and_outlives_the_gateway(gateway, tmp_path):
    sandkit("images", "tag", os.environ["SANDKIT_TEST_IMAGE"], "localhost:1/python:test")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/data.txt").write_text("copied")
    template = Template(file_context_path=tmp_path).from_dockerfile(DOCKERFILE)
    template = template.set_start_cmd("sleep 1; python3 -m http.server 8000", wait_for_url("http://localhost:8000"))
    built = Template.build(template, "Web", memory_mb=256)
    gateway.restart(signal.SIGKILL)

    sandbox = Sandbox.create("web")
    pages = output(sandbox, "curl -s localhost:8000 localhost:8000/data.txt; echo; whoami; pwd")
    assert pages == "hello there\ncopied\nuser\n/srv/app\n"
    assert sandbox.get_info().memory_mb == 256
    sandbox.pause(keep_memory=False)
    assert output(Sandbox.connect(sandbox.sandbox_id), "curl -s localhost:8000") == "hello there\n"
    sandbox.kill()
    assert built.build_id in sandkit("images")
    assert gateway.ask("/templates/web", method="DELETE")[0] == 204
    assert built.build_id not in sandkit("images")


def test_steps_mean_what_they_mean_on_e2b(gateway, tmp_path):
    odd = "a $b 'c\" d.txt"
    for name in ["one.py", "two.py", "skip.md", odd]:
        (tmp_path / name).write_text(name)
    (tmp_path / "link").symlink_to("one.py")
    value = 'first "line" \\ `id` $(id)\nRUN false'
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .run_cmd("whoami >first; pwd >>first")
        .copy("*.py", "code/", mode=0o750)
        .copy(odd, "/opt/odd", user="root")
        .copy("link", "/opt/links/")
        .set_envs({"TEXT": value, "MORE": "$PATH"})
        .run_cmd("whoami >/opt/second", user="root")
        .set_user("alice")
        .set_workdir("/opt/new folder")
        .run_cmd("touch third")
    )
    Template.build(template, "steps")
    sandbox = Sandbox.create("steps")
    assert output(sandbox, "whoami; pwd; ls") == "alice\n/opt/new folder\nthird\n"
    assert output(sandbox, 'printf %s "$TEXT"') == value and "/usr/bin" in output(sandbox, "echo $MORE")
    assert output(sandbox, "readlink /opt/links/link") == "one.py\n"
    seen = sandbox.commands.run("cd /home/user; cat first /opt/second; stat -c '%n %U %a' code/* /opt/odd", user="root")
    assert seen.stdout == "user\n/home/user\nroot\ncode/one.py user 750\ncode/two.py user 750\n/opt/odd root 644\n"


def test_links_and_read_only_folders_are_copied_as_on_e2b(gateway, tmp_path):
    (tmp_path / "link").symlink_to("pointee")
    (tmp_path / "tree/sealed").mkdir(parents=True)
    (tmp_path / "tree/sealed/file").write_text("inside")
    (tmp_path / "tree/sealed").chmod(0o555)
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("link", ".")
        .copy("link", "/opt", mode=0o600)
        .set_envs({"PLACE": "/srv"})
        .copy("link", "$PLACE/new `name`")
        .copy("tree", "/srv/tree", force_upload=True)
    )
    logged = []
    Template.build(template, "links", on_build_logs=lambda entry: logged.append(entry.message))
    look = "stat -c '%n %U:%G %F' ~/link /opt/link /srv/new*; stat -c %a /srv/tree/sealed; cat /srv/tree/sealed/file"
    links = [f"{path} user:user symbolic link" for path in ["/home/user/link", "/opt/link", "/srv/new `name`"]]
    assert output(Sandbox.create("links"), look).splitlines() == [*links, "555", "inside"]
    assert len([line for line in logged if "a symbolic link has no mode" in line]) == 1


def test_a_steps_unknown_field_is_refused(gateway):
    def build(**fields):
        ids = json.loads(gateway.ask("/v3/templates", {"name": "app"})[1])
        path = f"/templates/{ids['templateID']}/builds/{ids['buildID']}"
        step = {"type": "ENV", "args": ["A", "1"], **fields}
        assert gateway.ask("/v2" + path, {"fromTemplate": "base", "steps": [step]})[0] == 202
        while (info := json.loads(gateway.ask(path + "/status")[1]))["status"] in ("waiting", "building"):
            time.sleep(0.05)
        return info

    assert build(forceUpload=True, resolveSymlinks=False, gzip=True)["status"] == "ready"
    reason = build(secrets=["token"])["reason"]
    assert reason["step"] == "1" and "`secrets`" in reason["message"]


def test_a_slow_start_keeps_its_sandbox_alive_and_no_longer_than_needed(gateway):
    start = '[ -n "$HOLD" ] || touch /tmp/ready'
    Template.build(Template().from_base_image().set_start_cmd(start, wait_for_file("/tmp/ready")), "app")

    def listed():
        return json.loads(sandkit("ls", "--json"))

    with ThreadPoolExecutor() as threads:
        creation = threads.submit(Sandbox.create, "app", timeout=2, envs={"HOLD": "1"})
        deadlines = set()
        give_up_at = time.monotonic() + 30
        while len(deadlines) < 2 and time.monotonic() < give_up_at:
            deadlines.update(one["expires_at"] for one in listed())
            time.sleep(0.2)
        sandkit("exec", listed()[0]["id"], "--", "touch", "/tmp/ready")
        creation.result()
    assert len(deadlines) == 2
    assert datetime.fromisoformat(max(deadlines)).timestamp() < time.time() + 65


def test_a_failure_names_its_step_and_keeps_the_earlier_build(gateway):
    Template.build(Template().from_base_image().run_cmd("echo good >state"), "app")
    images = sandkit("images")
    template = Template().from_base_image()
    template = template.run_cmd("seq 250")
    template = template.run_cmd("echo the reason; exit 3")
    logged = []
    with pytest.raises(BuildException, match="(?s)exited with code 3.*the reason") as raised:
        Template.build(template, "app", on_build_logs=lambda entry: logged.append(entry.message))
    assert "exit 3" in traceback.extract_tb(raised.value.__traceback__)[-1].line
    assert [line for line in logged if line.isdigit()] == [str(number) for number in range(1, 251)]
    dying = Template().from_base_image().set_start_cmd("echo no port >&2; exit 1", wait_for_file("/never"))
    with pytest.raises(BuildException, match="(?s)start command exited with code 1.*no port"):
        Template.build(dying, "app")
    with pytest.raises(BuildException, match="fromImageRegistry"):
        Template.build(Template().from_image("localhost:1/private", username="a", password="b"), "app")
    with pytest.raises(BuildException):
        Template.build(dying, "never-built")
    assert Sandbox.create().create_snapshot(name="never-built", mode="filesystem")
    assert output(Sandbox.create("app"), "cat state") == "good\n"
    assert sandkit("images") == images


def test_tags_hold_builds(gateway):
    first = Template.build(Template().from_base_image().run_cmd("echo 1 >version"), "app:v1")
    assert Template.exists("app") and not Template.exists("other")
    assert Template.assign_tags("app:v1", ["stable", "default"]).build_id == first.build_id
    Template.build(Template().from_template("app").run_cmd("echo 2 >>version"), "app")
    assert [output(Sandbox.create(name), "cat version") for name in ["app:stable", "app"]] == ["1\n", "1\n2\n"]
    Template.remove_tags("app", ["v1", "stable"])
    assert [tag.tag for tag in Template.get_tags("app")] == ["default"]
    with pytest.raises(SandboxException, match="app:default"):
        Sandbox.create("app:v1")
    with pytest.raises(BuildException, match="one of this server's templates"):
        Template.build(Template().from_base_image(), "base")


def test_a_key_sees_nothing_of_anothers_templates_or_cache(gateway, keys, tmp_path):
    (tmp_path / "file").write_text("private")
    template = Template(file_context_path=tmp_path).from_base_image().copy("file", "file")
    template = template.run_cmd("cat /proc/sys/kernel/random/uuid >random")

    def build(key, name):
        logged = []
        built = Template.build(template, name, api_key=key, on_build_logs=lambda entry: logged.append(entry.message))
        return built, "cached" in " ".join(logged), output(Sandbox.create(name, api_key=key), "cat random")

    own, _, own_random = build(keys[0], "mine")
    assert build(keys[0], "again")[1:] == (True, own_random)

    assert not Template.exists("mine", api_key=keys[1])
    for method, path, body in [
        ("POST", "/v2/sandboxes", {"templateID": "mine"}),
        ("POST", "/v2/sandboxes", {"templateID": own.template_id}),
        ("GET", f"/templates/{own.template_id}/builds/{own.build_id}/status", None),
        ("GET", f"/templates/{own.template_id}/files/{'0' * 64}", None),
        ("GET", f"/templates/{own.template_id}/tags", None),
        ("POST", "/templates/tags", {"target": "mine", "tags": ["taken"]}),
        ("DELETE", f"/templates/{own.template_id}", None),
    ]:
        status, said = gateway.ask(path, body, method, X_API_Key=keys[1])
        assert status == 404 and b"again" not in said
    for base, words in [
        (Template().from_template("mine"), "not found"),
        (Template().from_image(f"localhost/sandkit-template:{own.build_id}"), "cannot start from"),
        (Template().from_image("127.0.0.1:1/internal"), "private address"),
        (Template().from_image(os.environ["SANDKIT_TEST_IMAGE"]), "not the name of an image"),
    ]:
        with pytest.raises(BuildException, match=words):
            Template.build(base, "stolen", api_key=keys[1])
    _, was_cached, other_random = build(keys[1], "mine")
    assert not was_cached and other_random != own_random
    assert output(Sandbox.create("mine", api_key=keys[0]), "cat random") == own_random


def test_an_upload_needs_its_link_and_stays_in_its_folder(serve, tmp_path):
    gateway = serve("--max-upload", "1MiB")
    template_id = json.loads(gateway.ask("/v3/templates", {"name": "app"})[1])["templateID"]

    def link(digit="a"):
        return json.loads(gateway.ask(f"/templates/{template_id}/files/{digit * 64}")[1])

    def archive(*members):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for name, content in members:
                entry = tarfile.TarInfo(name)
                if isinstance(content, bytes):
                    entry.size = len(content)
                    tar.addfile(entry, io.BytesIO(content))
                else:
                    entry.type, entry.linkname = tarfile.SYMTYPE, str(content)
                    tar.addfile(entry)
        return packed.getvalue()

    path = link()["url"].removeprefix(gateway.url)
    good = archive(("file", b"x"))
    for target, body, status in [
        (path.replace("a" * 64, "b" * 64), good, 403),
        (path, archive(("../escaped", b"x")), 400),
        (path, archive(("link", tmp_path), ("link/escaped", b"x")), 400),
        (path, archive(("zeros", bytes(2 << 20))), 413),
        (path, good[:-6], 400),
    ]:
        assert gateway.ask(target, body, "PUT", X_API_Key="")[0] == status
        assert not link()["present"] and not list(tmp_path.rglob("escaped"))
    assert gateway.ask(path, good, "PUT", X_API_Key="")[0] == 200 and link()["present"]
    # Newer uploads of twice the limit push it out.
    for digit in "bcd":
        newer = link(digit)["url"].removeprefix(gateway.url)
        assert gateway.ask(newer, archive(("zeros", bytes(800_000))), "PUT")[0] == 200
    assert [link(digit)["present"] for digit in "abcd"] == [False, False, True, True]


def test_a_template_of_version_1_opens(serve, keys, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/gateway-templates-v1", tmp_path / "state")
    (stored,) = (tmp_path / "state/templates").iterdir()
    sandkit("images", "tag", os.environ["SANDKIT_TEST_IMAGE"], json.loads(stored.read_text())["builds"]["v1"]["image"])
    serve("--api-key", keys[0])
    sandbox = Sandbox.create("stored:v1")
    assert sandbox.files.exists("/tmp/started") and sandbox.get_info().memory_mb == 256
