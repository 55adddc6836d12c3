"""What the server needs of a kernel, whichever kind it is."""

from __future__ import annotations

import abc
import json
import os
import signal
import subprocess
from typing import Any, NamedTuple

READ_BYTES = 1 << 20


class Message(NamedTuple):
    """A message of Jupyter's IOPub channel, such as `stream` or `status`."""

    kind: str
    content: dict[str, Any]


class LaunchError(Exception):
    """The context cannot start. `kind` names one of sandkit's error kinds."""

    def __init__(self, kind: str, message: str, fix: str) -> None:
        super().__init__(message)
        self.reply = {"type": "refused", "kind": kind, "message": message, "fix": fix}


class Kernel(abc.ABC):
    """A process that runs one piece of code at a time, and leads a process group of its own."""

    process: subprocess.Popen[bytes]
    language: str

    @abc.abstractmethod
    def descriptors(self) -> list[int]:
        """The file descriptors that become readable when `receive` has work."""

    @abc.abstractmethod
    def execute(self, code: str, *, is_silent: bool) -> None:
        """Starts `code`. Silent code has no result and does not count as a cell."""

    @abc.abstractmethod
    def receive(self) -> list[Message]:
        """The messages that have arrived about the latest code. The status `idle` is the last. Never blocks."""

    def interrupt(self) -> None:
        self.signal(signal.SIGINT)

    def signal(self, number: int) -> None:
        try:
            os.killpg(self.process.pid, number)
        except ProcessLookupError:
            pass


def to_line(value: object) -> bytes:
    """A line of JSON. A lone surrogate, which UTF-8 cannot hold, becomes a question mark."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace") + b"\n"
