"""Runs each Python example of the manual, in a folder that has the files which the examples name."""

import os
import re
import sys

import pytest
from inspect_ai.log import read_eval_log
from support import IMAGE, REPOSITORY, run


def blocks(page, language):
    text = (REPOSITORY / "docs/guide" / page).read_text()
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert found
    return found


@pytest.fixture(autouse=True)
def project(backend, base_image, tmp_path, monkeypatch):
    backend.tag_image(IMAGE, "python:3.12")
    (tmp_path / "my-project").mkdir()
    (tmp_path / "my-project/Dockerfile").write_text("FROM python:3.12\nRUN echo built >/note\n")
    (tmp_path / "my-project/compose.yaml").write_text("services: {web: {build: ., command: sleep infinity}}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKEN", "the-value")


@pytest.mark.parametrize("example", blocks("python.md", "python"), ids=lambda example: example.split("\n")[0])
def test_an_example_of_the_package(example):
    # The later examples go on from the first.
    head = "import sandkit; backend = sandkit.open('bubblewrap'); sandbox = backend.spawn(image='python:3.12')\n"
    run(sys.executable, "-c", example if example.startswith("import") else head + example)


def test_the_example_of_the_interpreter():
    [example] = blocks("interpreter.md", "python")
    run(sys.executable, "-c", example.replace("data-analysis", os.environ["SANDKIT_TEST_DATA_IMAGE"]))


def test_the_example_of_an_inspect_task(tmp_path):
    [task] = blocks("evals.md", "python")
    (tmp_path / "my-project/task.py").write_text(task)
    (tmp_path / "my-project/compose.yaml").unlink()
    [command] = [block for block in blocks("evals.md", "sh") if "inspect eval" in block]
    run("sh", "-ec", command)
    [log] = map(read_eval_log, tmp_path.glob("logs/*"))
    assert [sample.scores["includes"].value for sample in log.samples] == ["C"]
