"""The server's side of the plain Python kernel, which stands in where the image has no ipykernel."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import socket
import subprocess
import sys
from typing import IO, Any

from sandkit_kernel import READ_BYTES, Kernel, Message, to_line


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


class PlainKernel(Kernel):
    language = "python"

    def __init__(self, request: dict[str, Any], cwd: str, env: dict[str, str]) -> None:
        self.channel, kernel_end = socket.socketpair()
        self.is_open = True
        self.unparsed = bytearray()
        with kernel_end:
            # The kernel enters `cwd` only after its imports, which a `json.py` there would break.
            self.process = subprocess.Popen(
                [sys.executable, "-c", request["loader"]],
                env=env,
                stdin=kernel_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self.pipes = [OutputPipe("stdout", self.process.stdout), OutputPipe("stderr", self.process.stderr)]
        self.channel.sendall(
            to_line({"bootstrap": request["bootstrap"], "modules": request["plain_modules"], "cwd": cwd})
        )
        # The kernel says when it has left stdin, whose buffer would swallow a request.
        self.channel.recv(1)

    def descriptors(self) -> list[int]:
        pipes = [pipe.descriptor for pipe in self.pipes if pipe.is_open]
        return [*pipes, self.channel.fileno()] if self.is_open else pipes

    def execute(self, code: str, *, is_silent: bool) -> None:
        # The server notices by itself that a kernel has died.
        with contextlib.suppress(OSError):
            self.channel.sendall(to_line({"code": code, "is_silent": is_silent}))

    def receive(self) -> list[Message]:
        # The channel is read first, so the pipes already hold all that was printed before its messages.
        messages = self.read_channel()
        return [output for pipe in self.pipes for output in pipe.receive()] + messages

    def read_channel(self) -> list[Message]:
        try:
            data = self.channel.recv(READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self.is_open = bool(data)
        self.unparsed += data
        if b"\n" not in data:
            return []
        *lines, self.unparsed = self.unparsed.split(b"\n")
        return [Message(*json.loads(line)) for line in lines]
