"""Dockerfiles and compose files."""

from urllib.request import urlopen

from support import raises


def test_a_build_gives_an_image_and_its_log(backend, base_image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {base_image}\nARG WHO\nRUN echo built for $WHO | tee /note\n")
    log = []
    report = backend.build(tmp_path, "noted", args={"WHO": "tests"}, on_log=log.append)
    assert "built for tests\n" in "".join(log)
    assert backend.spawn(image=report.name).files.read("/note") == b"built for tests\n"
    assert backend.build(tmp_path, args={"WHO": "tests"}).cached_steps == report.steps == 1


def test_a_failed_build_has_its_line_and_output(backend, base_image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {base_image}\nRUN echo no $((1 + 1)); false\n")
    with raises("build_failed", "(?s)2.*no 2"):
        backend.build(tmp_path)


def test_a_compose_file_comes_up_and_goes_down(backend, base_image, tmp_path):
    (tmp_path / "compose.yaml").write_text(f"""
services:
  web:
    image: {base_image}
    command: sh -c 'echo ${{WORD}} >/tmp/page; exec python3 -m http.server -d /tmp 8000'
    ports: ["8000"]
    healthcheck: {{test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/8000"]}}
  client:
    image: {base_image}
    command: sleep infinity
""")
    with backend.up(tmp_path, group="demo", variables={"WORD": "hello"}) as project:
        assert project.services["client"].exec(["bash", "-c", "exec 3<>/dev/tcp/web/8000"]).success
        assert urlopen("http://{}:{}/page".format(*project.ports["web", 8000])).read() == b"hello\n"
    assert backend.list(group="demo") == []
