"""What the test tasks share: a mock model that runs its question as a command, and answers with the output."""

from inspect_ai import Task
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import match
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def answer(messages, *_):
    last = messages[-1]
    if last.role == "tool":
        output = ModelOutput.from_content("mockllm", last.error.message if last.error else last.text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": last.text})
    # Inspect would otherwise download a tokenizer.
    output.usage = ModelUsage()
    return output


def scripted_task(samples, sandbox="sandkit", setup=None):
    return Task(
        dataset=samples,
        setup=setup,
        solver=[use_tools(bash(timeout=120)), generate()],
        scorer=match("exact"),
        sandbox=sandbox,
        model=get_model("mockllm/model", custom_outputs=answer),
    )
