"""Serves one kernel to the host's connections, one cell at a time, until the kernel ends."""

from __future__ import annotations

import collections
import contextlib
import os
import select
import signal
import socket
import time

from sandkit_cell import Cell
from sandkit_client import Client
from sandkit_kernel import Kernel

TICK_SECONDS = 0.05
MAX_STRANGERS = 64
LAST_WORDS_SECONDS = 10.0


class Server:
    def __init__(self, kernel: Kernel, *, has_lost_state: bool) -> None:
        self.kernel = kernel
        self.has_lost_state = has_lost_state
        self.token = os.urandom(16).hex()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.setblocking(False)
        self.clients: list[Client] = []
        self.waiting: collections.deque[Cell] = collections.deque()
        self.running: Cell | None = None
        # A byte arrives here when the kernel ends, so an idle server needs no timer.
        self.wakeup, signalled = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(signalled)
        signal.signal(signal.SIGCHLD, lambda _number, _frame: None)

    def run(self) -> None:
        while self.kernel.process.poll() is None:
            ready = self.wait()
            # A cell that arrived with the kernel's end belongs to the next kernel.
            if self.wakeup in ready:
                os.read(self.wakeup, 4096)
                continue
            if not ready.isdisjoint(self.kernel.descriptors()):
                self.read_kernel()
            self.read_clients(ready)
            self.schedule()
            for client in self.clients:
                client.flush()
        self.send_last_words()

    def wait(self) -> set[int]:
        poller = select.poll()
        for descriptor in (self.listener.fileno(), self.wakeup, *self.kernel.descriptors()):
            poller.register(descriptor, select.POLLIN)
        self.clients = [client for client in self.clients if client.is_open]
        for client in self.clients:
            poller.register(client.connection, select.POLLIN | (select.POLLOUT if client.unsent else 0))
        return {descriptor for descriptor, _events in poller.poll(TICK_SECONDS * 1000 if self.running else None)}

    def read_kernel(self) -> None:
        for message in self.kernel.receive():
            cell = self.running
            if cell and cell.on_message(message) and not cell.start_next_step(self.kernel):
                self.running = None

    def read_clients(self, ready: set[int]) -> None:
        readable = [client for client in self.clients if client.connection.fileno() in ready]
        if self.listener.fileno() in ready:
            with contextlib.suppress(OSError):
                self.clients.append(Client(self.listener.accept()[0], self.token))
                readable.append(self.clients[-1])
        for client in readable:
            if request := client.receive():
                self.waiting.append(Cell(client, request))
        # Connections that never show the token must not use up the file descriptors.
        for stranger in [client for client in self.clients if not client.is_trusted][:-MAX_STRANGERS]:
            stranger.close()

    def schedule(self) -> None:
        for cell in [self.running, *self.waiting] if self.running else []:
            cell.enforce_deadline(self.kernel)
        self.waiting = collections.deque(cell for cell in self.waiting if not cell.is_answered)
        while self.waiting and not self.running:
            cell = self.waiting.popleft()
            if self.has_lost_state and not cell.is_unwanted():
                self.has_lost_state = False
                cell.client.send({"type": "state_lost"})
            if cell.start_next_step(self.kernel):
                self.running = cell

    def send_last_words(self) -> None:
        """Delivers what the running cell printed before its kernel died."""
        self.listener.close()
        self.kernel.kill()
        self.read_kernel()
        if self.running:
            self.running.answer(None)
        for cell in self.waiting:
            cell.answer("busy")
        deadline = time.monotonic() + LAST_WORDS_SECONDS
        while (unsent := [client for client in self.clients if client.unsent]) and time.monotonic() < deadline:
            for client in unsent:
                client.flush()
            time.sleep(TICK_SECONDS / 10)
