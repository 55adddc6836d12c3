"""The client's side of ZeroMQ's wire protocol, ZMTP 3.0, with no security mechanism.

The server speaks the protocol itself because the image's `python3` need not have pyzmq: the kernel may be R's, or live
in a virtual environment.
"""

from __future__ import annotations

import socket
import struct

from sandkit_kernel import receive_some

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
MORE_FLAG = 1
LONG_FLAG = 2
COMMAND_FLAG = 4
SUBSCRIBE_TO_ALL = b"\x01"


def encode_frame(body: bytes, flags: int) -> bytes:
    if len(body) < 256:
        return struct.pack("!BB", flags, len(body)) + body
    return struct.pack("!BQ", flags | LONG_FLAG, len(body)) + body


class Socket:
    """A ZeroMQ socket of the type DEALER or SUB, connected to one port of the loopback address."""

    def __init__(self, port: int, socket_type: bytes) -> None:
        self.connection = socket.create_connection(("127.0.0.1", port))
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.is_open = True
        self.unparsed = bytearray()
        self.frames: list[bytes] = []
        self.connection.sendall(GREETING)
        self.read_exactly(len(GREETING))
        ready = b"\x05READY\x0bSocket-Type" + struct.pack("!I", len(socket_type)) + socket_type
        self.connection.sendall(encode_frame(ready, COMMAND_FLAG))
        # libzmq drops a peer whose first message arrives before libzmq has sent its own READY.
        _flags, length = self.read_exactly(2)
        self.read_exactly(length)
        if socket_type == b"SUB":
            self.send([SUBSCRIBE_TO_ALL])

    def read_exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            chunk = self.connection.recv(count - len(data))
            if not chunk:
                raise ConnectionResetError
            data += chunk
        return data

    def send(self, frames: list[bytes]) -> None:
        encoded = [encode_frame(frame, MORE_FLAG) for frame in frames[:-1]] + [encode_frame(frames[-1], 0)]
        try:
            self.connection.sendall(b"".join(encoded))
        except OSError:
            self.is_open = False

    def receive(self) -> list[list[bytes]]:
        """The frames of each message that has arrived whole. Never blocks."""
        data = receive_some(self.connection)
        if data is None:
            return []
        self.is_open = bool(data)
        self.unparsed += data
        messages = []
        while frame := self.take_frame():
            flags, body = frame
            if flags & COMMAND_FLAG:
                continue
            self.frames.append(body)
            if not flags & MORE_FLAG:
                messages.append(self.frames)
                self.frames = []
        return messages

    def take_frame(self) -> tuple[int, bytes] | None:
        if not self.unparsed:
            return None
        flags = self.unparsed[0]
        start = 9 if flags & LONG_FLAG else 2
        end = start + int.from_bytes(self.unparsed[1:start], "big")
        if len(self.unparsed) < end:
            return None
        body = bytes(self.unparsed[start:end])
        del self.unparsed[:end]
        return flags, body
