"""One connection from the host. The host sends the token on one line, and then at most one cell on another."""

from __future__ import annotations

import hmac
import json
import socket
from typing import Any

from sandkit_kernel import receive_some, to_line

GREETING = b"sandkit interpreter 1\n"


class Client:
    def __init__(self, connection: socket.socket, token: str) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.token_line = f"{token}\n".encode()
        self.is_trusted = False
        self.is_open = True
        self.unparsed = bytearray()
        self.unsent = bytearray()

    def receive(self) -> Any:
        """The cell, once it has arrived whole, and otherwise `None`. Never blocks."""
        data = receive_some(self.connection)
        if data is None:
            return None
        if not data:
            self.close()
            return None
        self.unparsed += data
        if not self.is_trusted:
            self.check_token()
        if not (self.is_trusted and self.unparsed.endswith(b"\n")):
            return None
        line, self.unparsed = self.unparsed, bytearray()
        return json.loads(line)

    def check_token(self) -> None:
        length = len(self.token_line)
        if len(self.unparsed) < length:
            return
        if hmac.compare_digest(self.unparsed[:length], self.token_line):
            self.is_trusted = True
            del self.unparsed[:length]
            self.unsent += GREETING
            # The greeting leaves before the cell starts, which may end this server at once.
            self.flush()
        else:
            self.close()

    def send(self, message: dict[str, Any]) -> None:
        if self.is_open:
            self.unsent += to_line(message)

    def flush(self) -> None:
        """Sends as much as the socket takes."""
        if not (self.is_open and self.unsent):
            return
        try:
            del self.unsent[: self.connection.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()

    def close(self) -> None:
        self.is_open = False
        self.unsent.clear()
        self.connection.close()
