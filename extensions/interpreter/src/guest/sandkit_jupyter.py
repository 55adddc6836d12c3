"""Starts a Jupyter kernel, and speaks Jupyter's messaging protocol to it."""

from __future__ import annotations

import contextlib
import datetime
import hmac
import json
import os
import select
import socket
import string
import subprocess
import sys
import time
from typing import Any

from sandkit_kernel import IDLE, Kernel, Message, to_line
from sandkit_zmtp import Socket

DELIMITER = b"<IDS|MSG>"
PORT_NAMES = ["shell_port", "iopub_port", "stdin_port", "control_port", "hb_port"]
POLL_SECONDS = 0.01
PROBE_SECONDS = 0.2


def free_ports() -> dict[str, int]:
    with contextlib.ExitStack() as held:
        ports = {}
        for name in PORT_NAMES:
            listener = held.enter_context(socket.socket())
            listener.bind(("127.0.0.1", 0))
            ports[name] = listener.getsockname()[1]
        return ports


def command_line(spec: dict[str, Any], connection_file: str) -> list[str]:
    argv = [
        word.replace("{connection_file}", connection_file).replace("{resource_dir}", spec["resource_dir"])
        for word in spec["argv"]
    ]
    # Jupyter does the same, since ipykernel's own spec names a `python` that an image may lack.
    return [sys.executable, *argv[1:]] if argv[0] in ("python", "python3") else argv


class JupyterKernel(Kernel):
    def __init__(self, spec: dict[str, Any], connection_file: str, cwd: str, env: dict[str, str]) -> None:
        self.language = spec["language"]
        self.is_interrupted_by_message = spec.get("interrupt_mode") == "message"
        self.key = os.urandom(16).hex()
        self.session = os.urandom(16).hex()
        self.request_id = ""
        ports = free_ports()
        settings = {"transport": "tcp", "ip": "127.0.0.1", "signature_scheme": "hmac-sha256", "key": self.key}
        with open(connection_file, "w") as file:
            json.dump({**settings, **ports}, file)
        own_env = {name: string.Template(value).safe_substitute(env) for name, value in spec.get("env", {}).items()}
        # ipykernel exits when the process of that number has ended.
        env = {**env, **own_env, "JPY_PARENT_PID": str(os.getpid())}
        super().__init__(command_line(spec, connection_file), cwd, env, subprocess.DEVNULL)
        self.shell = self.connect(ports["shell_port"], b"DEALER")
        self.iopub = self.connect(ports["iopub_port"], b"SUB")
        self.control = self.connect(ports["control_port"], b"DEALER")
        self.wait_for_subscription()

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise self.early_end_error()

    def connect(self, port: int, socket_type: bytes) -> Socket:
        while True:
            try:
                return Socket(port, socket_type)
            except ConnectionError:
                self.require_alive()
                time.sleep(POLL_SECONDS)

    def wait_for_subscription(self) -> None:
        """A publisher drops messages until it has seen the subscription, so ask until an answer is published."""
        while True:
            self.require_alive()
            self.request_id = self.send(self.shell, "kernel_info_request", {})
            deadline = time.monotonic() + PROBE_SECONDS
            while (remaining := deadline - time.monotonic()) > 0:
                select.select([self.iopub.connection], [], [], remaining)
                if any(message["parent"] for message in self.read(self.iopub)):
                    return

    def send(self, channel: Socket, kind: str, content: dict[str, Any]) -> str:
        """Returns the request's id."""
        request_id = os.urandom(16).hex()
        header = {
            "msg_id": request_id,
            "msg_type": kind,
            "session": self.session,
            "username": "sandkit",
            "date": datetime.datetime.now(datetime.timezone.utc).isoformat(),
            "version": "5.3",
        }
        parts = [to_line(header), b"{}", b"{}", to_line(content)]
        signature = hmac.digest(self.key.encode(), b"".join(parts), "sha256").hex().encode()
        channel.send([DELIMITER, signature, *parts])
        return request_id

    def read(self, channel: Socket) -> list[dict[str, Any]]:
        messages = []
        for frames in channel.receive():
            _signature, header, parent, _metadata, content = frames[frames.index(DELIMITER) + 1 :][:5]
            messages.append(
                {
                    "kind": json.loads(header)["msg_type"],
                    "parent": (json.loads(parent) or {}).get("msg_id"),
                    "content": json.loads(content.decode(errors="replace"), parse_constant=lambda _name: None),
                }
            )
        return messages

    def channel(self) -> socket.socket | None:
        return self.iopub.connection if self.iopub.is_open else None

    def execute(self, code: str, *, is_silent: bool) -> None:
        # IOPub carries all that a cell yields. The replies are read only so that they do not pile up.
        self.shell.receive()
        self.control.receive()
        content = {
            "code": code,
            "silent": is_silent,
            "store_history": not is_silent,
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        self.request_id = self.send(self.shell, "execute_request", content)

    def read_channel(self) -> list[Message]:
        arrived = self.read(self.iopub)
        return [Message(one["kind"], one["content"]) for one in arrived if one["parent"] == self.request_id]

    def prepare(self, code: str) -> None:
        """Runs silent code, and waits for its end."""
        self.execute(code, is_silent=True)
        while IDLE not in self.read_channel():
            self.require_alive()
            select.select([self.iopub.connection], [], [], PROBE_SECONDS)

    def interrupt(self, *, is_repeat: bool) -> None:
        if self.is_interrupted_by_message:
            self.send(self.control, "interrupt_request", {})
            return
        super().interrupt(is_repeat=is_repeat)
        if self.language == "python":
            # In a cell that awaits, ipykernel acts on the signal only once something wakes its event loop.
            self.send(self.shell, "kernel_info_request", {})
