"""Agents for Harbor whose sandbox is torn down behind their back."""

import os

import sandkit
from harbor.agents.nop import NopAgent


class LosesItsSandboxAtTheEnd(NopAgent):
    async def run(self, instruction, environment, context):
        backend = sandkit.open(os.environ["SANDKIT_BACKEND"])
        [info] = backend.list(labels={"harbor.session": environment.session_id})
        backend.connect(info.id).teardown()


class LosesItsSandboxMidway(LosesItsSandboxAtTheEnd):
    async def run(self, instruction, environment, context):
        await super().run(instruction, environment, context)
        await environment.exec("true")
