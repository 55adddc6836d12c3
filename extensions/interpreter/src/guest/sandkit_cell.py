"""One cell, from its arrival to its end: its turn on the kernel, its timeout and its interrupts."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

from sandkit_client import Client
from sandkit_kernel import Kernel, Message
from sandkit_output import CellOutput

# A kernel ignores an interrupt that comes just before the code starts, so interrupts are repeated.
INTERRUPT_INTERVAL_SECONDS = 1.5
# How long an interrupted cell may take to stop before its client is told that it still runs.
GRACE_SECONDS = 5.0


class Cell:
    def __init__(self, client: Client, request: dict[str, Any]) -> None:
        self.client = client
        self.output = CellOutput(client, request["output_cap"])
        self.deadline = math.inf if request["timeout"] is None else time.monotonic() + request["timeout"]
        # The silent steps around the code set the cell's variables and put the old values back.
        self.steps = [(step, request[step]) for step in ("before", "code", "after") if request[step] is not None]
        self.step = "waiting"
        self.is_kernel_busy = False
        self.is_answered = False
        self.next_interrupt_at = 0.0
        self.was_interrupted = False

    def is_unwanted(self) -> bool:
        return not self.client.is_open or time.monotonic() >= self.deadline

    def start_next_step(self, kernel: Kernel) -> bool:
        """Returns whether there was one."""
        if self.steps and self.steps[0][0] == "code" and (self.output.error or self.is_unwanted()):
            del self.steps[0]
            self.answer("raised" if self.output.error else "busy")
        if not self.steps:
            return False
        self.step, code = self.steps.pop(0)
        self.is_kernel_busy = False
        kernel.execute(code, is_silent=self.step != "code")
        return True

    def on_message(self, message: Message) -> bool:
        """Returns whether the step has ended."""
        if message.kind != "status":
            if not self.is_answered and (self.step == "code" or message.kind == "error"):
                # A cell can publish any content, and that must not end the server with the kernel's state.
                with contextlib.suppress(AttributeError, TypeError, ValueError):
                    self.output.add(message)
            return False
        self.is_kernel_busy = message.content.get("execution_state") != "idle"
        if self.step == "code" and not self.is_kernel_busy:
            self.answer("timed_out" if self.was_interrupted else "raised" if self.output.error else "finished")
        return not self.is_kernel_busy

    def enforce_deadline(self, kernel: Kernel) -> None:
        if not self.is_unwanted():
            return
        now = time.monotonic()
        if self.step == "waiting":
            self.answer("busy")
            return
        if self.step == "code" and self.is_kernel_busy and now >= self.next_interrupt_at:
            kernel.interrupt(is_repeat=self.was_interrupted)
            self.was_interrupted = True
            self.next_interrupt_at = now + INTERRUPT_INTERVAL_SECONDS
        if now >= self.deadline + GRACE_SECONDS:
            self.answer("still_running" if self.step == "code" else "busy")

    def answer(self, outcome: str | None) -> None:
        """Ends the client's call. With no outcome, the end of the connection tells it that the kernel has died."""
        if self.is_answered:
            return
        self.is_answered = True
        self.output.finish()
        if outcome:
            self.client.send({"type": "ended", "outcome": outcome})
