"""Times an Inspect eval of short samples on bubblewrap and with Inspect's own Docker provider: `eval.py IMAGE`.

IMAGE is a tar of a root file system. Both providers get the same compose file, and their own default concurrency.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sandkit
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

SAMPLES = 50
TURNS = 3
IMAGE_NAME = "sandkit-bench-eval:latest"
# What Inspect itself generates for a task with no compose file.
SERVICE = {
    "image": IMAGE_NAME,
    "command": "tail -f /dev/null",
    "init": True,
    "network_mode": "none",
    "stop_grace_period": "1s",
}


def scripted_model(messages: list[ChatMessage], *_: object) -> ModelOutput:
    """Runs the question as a command, and then answers with its output."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": messages[-1].text})
    # Inspect would otherwise download a tokenizer.
    output.usage = ModelUsage()
    return output


@task
def sums(provider: str, compose_file: str) -> Task:
    samples = [
        Sample(input="echo $(($(cat number) + 1000))", target=str(number + 1000), files={"number": f"{number}\n"})
        for number in range(SAMPLES)
    ]
    return Task(
        dataset=samples,
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=includes(),
        sandbox=(provider, compose_file),
        model=get_model("mockllm/model", custom_outputs=scripted_model),
    )


def time_eval(provider: str, compose_file: Path) -> float:
    """The seconds that the whole of `inspect eval` takes. Every sample must be right."""
    with tempfile.TemporaryDirectory() as logs:
        command = ["inspect", "eval", os.path.relpath(__file__), "--display", "none", "--log-dir", logs]
        command += ["-T", f"provider={provider}", "-T", f"compose_file={compose_file}"]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        log = read_eval_log(next(Path(logs).iterdir()), header_only=True)
    assert log.results is not None, log.error and log.error.traceback
    assert (log.results.completed_samples, log.results.scores[0].metrics["accuracy"].value) == (SAMPLES, 1)
    return seconds


def main(image: str) -> None:
    os.environ["SANDKIT_BACKEND"] = "bubblewrap"
    sandkit.open("bubblewrap").tag_image(image, IMAGE_NAME)
    subprocess.run(["docker", "import", image, IMAGE_NAME], check=True, stdout=subprocess.DEVNULL)
    times: dict[str, list[float]] = {"sandkit": [], "docker": []}
    try:
        with tempfile.TemporaryDirectory() as folder:
            compose_file = Path(folder, "compose.yaml")
            compose_file.write_text(json.dumps({"services": {"default": SERVICE}}))
            for _ in range(TURNS):
                for provider, seconds in times.items():
                    seconds.append(time_eval(provider, compose_file))
    finally:
        subprocess.run(["docker", "rmi", IMAGE_NAME], check=True, stdout=subprocess.DEVNULL)
    for provider, seconds in times.items():
        print(f"eval of {SAMPLES} samples, {provider}: {', '.join(f'{turn:.1f}' for turn in seconds)} s")
    print(f"sandkit is {statistics.median(times['docker']) / statistics.median(times['sandkit']):.1f} times as fast")


if __name__ == "__main__":
    main(sys.argv[1])
