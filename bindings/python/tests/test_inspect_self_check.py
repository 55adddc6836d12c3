"""Inspect's own checks of a provider, each in a new sample."""

import json

import pytest
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *

pytestmark = pytest.mark.anyio


@pytest.fixture
async def sandbox_env(base_image, tmp_path):
    # Some checks need a user whom permissions stop.
    service = {"image": base_image, "command": "tail -f /dev/null", "user": "user", "working_dir": "/home/user"}
    config = tmp_path / "compose.yaml"
    config.write_text(json.dumps({"services": {"default": service}}))
    provider = registry_find_sandboxenv("sandkit")
    await provider.task_init("self-check", str(config))
    environments = await provider.sample_init("self-check", str(config), {})
    yield environments["default"]
    await provider.sample_cleanup("self-check", str(config), environments, False)
    await provider.task_cleanup("self-check", str(config), True)


def test_every_check_runs():
    assert len(self_check.__all__) == 50
