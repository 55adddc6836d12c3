"""Commands that are still running, and shell sessions."""

from __future__ import annotations

from typing import Unpack

from .. import _native, _options
from .._options import Command, CommandOptions, Data, Duration
from .._results import Event, Exit, Output
from .._waiting import finish
from ._handles import Resource, Stream, opening


class Process:
    """A command in a sandbox. It runs on when this handle is dropped, or when a wait for it is cancelled."""

    def __init__(self, native: _native.Process, owner: object) -> None:
        self._native = native
        self._owner = owner

    def __repr__(self) -> str:
        return f"<sandkit process {self.id}>"

    @property
    def id(self) -> str:
        """The id by which `Sandbox.process` finds the command, from any client."""
        return self._native.id

    @property
    def pid(self) -> int | None:
        """The main process's pid inside the sandbox, if this handle has started it."""
        return self._native.pid

    def output(self, offset: int | None = None) -> Stream[Event]:
        """The command's output and then its `Exit`. With `offset`, its log from that byte on."""
        return Stream(self._native.output(offset), self._owner)

    def release_output(self) -> None:
        """Lets the command write while nobody reads, as a server must. Its log keeps the last 512 KiB."""
        self._native.release_output()

    async def wait(self) -> Exit:
        """Waits for the main process to end."""
        return await finish(self._native.wait())

    async def wait_ready(
        self,
        *,
        port: int | None = None,
        path: str | None = None,
        status: int | None = None,
        output: str | None = None,
        timeout: Duration = 60,
    ) -> None:
        """Waits until `port` is open, until `path` on that port gives `status` (200), or until `output` is printed.

        Fails as `not_ready`, with the end of the output, if the command ends or the time runs out first.
        """
        readiness = {"port": port, "path": path, "status": status, "output": output, "timeout": timeout}
        await finish(self._native.wait_ready(_options.to_json(readiness)))

    async def write(self, data: Data) -> None:
        """Writes to the stdin of a command that was started with `open_stdin` or `terminal`."""
        await finish(self._native.write(data))

    async def close_stdin(self) -> None:
        """Ends the command's input."""
        await finish(self._native.close_stdin())

    async def resize(self, columns: int, rows: int) -> None:
        """Changes the size of the command's terminal."""
        await finish(self._native.resize(columns, rows))

    async def signal(self, signal: int | str) -> None:
        """Sends a signal, such as `"TERM"` or `signal.SIGINT`."""
        await finish(self._native.signal(str(signal)))

    async def kill(self) -> None:
        """Kills the command's whole process tree."""
        await finish(self._native.kill())


class CommandStream(Stream[Event]):
    """A command's `Stdout` and `Stderr`, and then its `Exit`.

    The command is killed if the stream is closed or collected before that, or if a wait for an event is cancelled.
    """

    def __init__(self, process: _native.Process, events: _native.Stream[Event], owner: object) -> None:
        super().__init__(events, owner)
        self._process = Process(process, owner)

    @property
    def process(self) -> Process:
        """The command, for its stdin and for signals."""
        return self._process

    async def _next(self) -> Event | None:
        try:
            return await super()._next()
        except BaseException:
            self._native.close()
            raise


class Session(Resource):
    """A shell that keeps its folder, variables and options from one call to the next.

    A `with` block closes a session that has no name. A named session lasts until `close`.
    """

    def __init__(self, native: _native.Session, owner: object, name: str | None = None) -> None:
        self._native = native
        self._owner = owner
        self._name = name

    @property
    def name(self) -> str | None:
        """The name by which `Sandbox.session` opens the session again, if it has one."""
        return self._name

    async def exec(self, command: Command, **options: Unpack[CommandOptions]) -> Output:
        """Runs a command in the session, as `Sandbox.exec` does."""
        return await finish(self._native.exec(_options.command(command, options)))

    @opening
    async def stream(self, command: Command, **options: Unpack[CommandOptions]) -> CommandStream:
        """Runs a command in the session, as `Sandbox.stream` does."""
        process, events = await finish(self._native.stream(_options.command(command, options)))
        return CommandStream(process, events, self._owner)

    async def close(self) -> None:
        """Deletes the session's state."""
        await finish(self._native.close())

    async def _leave(self) -> None:
        if self._name is None and self._native.is_owner():
            await self.close()
