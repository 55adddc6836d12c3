"""What the server needs of a kernel, whichever kind it is."""

from __future__ import annotations

import abc
import codecs
import contextlib
import json
import os
import signal
import socket
import subprocess
from typing import IO, Any, NamedTuple

READ_BYTES = 1 << 20


class Message(NamedTuple):
    """A message of Jupyter's IOPub channel, such as `stream` or `status`."""

    kind: str
    content: dict[str, Any]


IDLE = Message("status", {"execution_state": "idle"})


class LaunchError(Exception):
    """The context cannot start. `kind` names one of sandkit's error kinds, and `output` is what the kernel printed."""

    def __init__(self, kind: str, message: str, fix: str, output: str = "") -> None:
        super().__init__(message)
        self.reply = {"type": "refused", "kind": kind, "message": message, "fix": fix, "output": output}


class OutputPipe:
    """The kernel's stdout or stderr. A pipe also catches what C code and child processes write."""

    def __init__(self, name: str, file: IO[bytes] | None) -> None:
        assert file is not None
        self.name = name
        self.descriptor = file.fileno()
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.is_open = True
        os.set_blocking(self.descriptor, False)

    def receive(self) -> list[Message]:
        try:
            data = os.read(self.descriptor, READ_BYTES)
        except BlockingIOError:
            return []
        self.is_open = bool(data)
        return [Message("stream", {"name": self.name, "text": self.decoder.decode(data)})]


class Kernel(abc.ABC):
    """A process that runs one piece of code at a time, and leads a process group of its own."""

    language: str

    def __init__(self, argv: list[str], cwd: str, env: dict[str, str], stdin: int) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=stdin, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self.pipes = [OutputPipe("stdout", self.process.stdout), OutputPipe("stderr", self.process.stderr)]

    @abc.abstractmethod
    def channel(self) -> socket.socket | None:
        """The socket on which the kernel's messages arrive, until the kernel closes it."""

    @abc.abstractmethod
    def read_channel(self) -> list[Message]:
        """The messages that have arrived about the latest code. The status `idle` is the last. Never blocks."""

    @abc.abstractmethod
    def execute(self, code: str, *, is_silent: bool) -> None:
        """Starts `code`. Silent code has no result and does not count as a cell."""

    def descriptors(self) -> list[int]:
        """The file descriptors that become readable when `receive` has work."""
        channel = self.channel()
        return [pipe.descriptor for pipe in self.pipes if pipe.is_open] + ([channel.fileno()] if channel else [])

    def read_pipes(self) -> list[Message]:
        return [output for pipe in self.pipes for output in pipe.receive()]

    def receive(self) -> list[Message]:
        # The channel is read first, so the pipes already hold all that was printed before its messages.
        messages = self.read_channel()
        return self.read_pipes() + messages

    def early_end_error(self) -> LaunchError:
        message = f"the {self.language} kernel ended as it started, with status {self.process.returncode}"
        output = "".join(printed.content["text"] for printed in self.read_pipes())
        return LaunchError(
            "not_ready", message, "mend the kernel in the image, or give the sandbox more memory", output
        )

    def interrupt(self, *, is_repeat: bool) -> None:
        """The first interrupt spares the kernel's children, such as a server that an earlier cell started."""
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if is_repeat else os.kill)(self.process.pid, signal.SIGINT)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def receive_some(connection: socket.socket) -> bytes | None:
    """`None` if nothing has arrived, and no bytes if the connection has ended. Never blocks."""
    try:
        return connection.recv(READ_BYTES, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def to_line(value: object) -> bytes:
    """A line of JSON. A lone surrogate, which UTF-8 cannot hold, becomes a question mark."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace") + b"\n"
