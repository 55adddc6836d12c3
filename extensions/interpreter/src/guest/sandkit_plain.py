"""The server's side of the plain Python kernel, which stands in where the image has no ipykernel."""

from __future__ import annotations

import contextlib
import json
import socket
import sys
from typing import Any

from sandkit_kernel import Kernel, Message, receive_some, to_line


class PlainKernel(Kernel):
    language = "python"

    def __init__(self, request: dict[str, Any], cwd: str, env: dict[str, str]) -> None:
        self.socket, kernel_end = socket.socketpair()
        self.is_open = True
        self.unparsed = bytearray()
        with kernel_end:
            # The kernel enters `cwd` only after its imports, which a `json.py` there would break.
            super().__init__([sys.executable, "-c", request["loader"]], "/", env, kernel_end.fileno())
        first_line = {"bootstrap": request["bootstrap"], "modules": request["plain_modules"], "cwd": cwd}
        with contextlib.suppress(OSError):
            self.socket.sendall(to_line(first_line))
            # The kernel says when it has left stdin, whose buffer would swallow a request.
            if self.socket.recv(1):
                return
        self.process.wait()
        raise self.early_end_error()

    def channel(self) -> socket.socket | None:
        return self.socket if self.is_open else None

    def execute(self, code: str, *, is_silent: bool) -> None:
        # The server notices by itself that a kernel has died.
        with contextlib.suppress(OSError):
            self.socket.sendall(to_line({"code": code, "is_silent": is_silent}))

    def read_channel(self) -> list[Message]:
        data = receive_some(self.socket)
        if data is None:
            return []
        self.is_open = bool(data)
        self.unparsed += data
        if b"\n" not in data:
            return []
        *lines, self.unparsed = self.unparsed.split(b"\n")
        return [Message(*json.loads(line)) for line in lines]
