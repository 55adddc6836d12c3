"""A handle on a sandbox."""

from __future__ import annotations

import socket
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Unpack

from .. import _native, _options
from .._options import (
    CellOptions,
    Command,
    CommandOptions,
    Duration,
    GuestPath,
    HostPath,
    Network,
    Secret,
    SpawnOptions,
)
from .._results import (
    ArchiveInfo,
    Caveat,
    Difference,
    Execution,
    ImageInfo,
    Output,
    ProcessInfo,
    SandboxInfo,
    SnapshotInfo,
    Usage,
)
from .._waiting import finish
from ._context import Context
from ._files import Files
from ._handles import Resource, opening
from ._ports import Forward, Preview
from ._process import CommandStream, Process, Session

if TYPE_CHECKING:
    from ._backend import Backend


class LeftOutWarning(UserWarning):
    """A copy of a sandbox lacks some paths: mounts, pipes or sockets."""

    __module__ = "sandkit"


def _warn_of_left_out(paths: list[str]) -> None:
    if paths:
        warnings.warn(f"the copy lacks these mounts, pipes or sockets: {paths}", LeftOutWarning, stacklevel=3)


class Sandbox(Resource):
    """A sandbox.

    One that this process spawned, and did not detach, ends with its `with` block, when its handle is collected, or
    when the process exits. Any other ends only by `teardown`, or with its lifetime.
    """

    def __init__(self, native: _native.Sandbox, owner: object = None) -> None:
        self._native = native
        self._owner = owner or native

    def __repr__(self) -> str:
        return f"<sandkit sandbox {self.id}>"

    @property
    def id(self) -> str:
        """The id by which any process can `connect`."""
        return self._native.id

    @property
    def workdir(self) -> str:
        """Where commands run and relative paths start."""
        return self._native.workdir

    @property
    def capabilities(self) -> frozenset[str]:
        """What this sandbox can do, such as `pause`. A call that needs anything else fails as `unsupported`."""
        return frozenset(self._native.capabilities)

    @property
    def caveats(self) -> list[Caveat]:
        """How programs here may behave otherwise than under plain `docker run`."""
        return self._native.caveats

    @property
    def files(self) -> Files:
        """The sandbox's files."""
        return Files(self._native, self._owner)

    async def exec(self, command: Command, **options: Unpack[CommandOptions]) -> Output:
        """Runs a shell line, or a list of arguments, and returns when its main process ends.

        A command that fails, or that passes its `timeout` (10 minutes by default), is a result and not an exception.
        Ctrl-C or the cancellation of the task kills the command's whole process tree.
        `sandkit.CommandOptions` describes the options.
        """
        return await finish(self._native.exec(_options.command(command, options)))

    @opening
    async def stream(self, command: Command, **options: Unpack[CommandOptions]) -> CommandStream:
        """Like `exec`, but gives all of the output as it comes."""
        process, events = await finish(self._native.stream(_options.command(command, options)))
        return CommandStream(process, events, self._owner)

    async def start(self, command: Command, **options: Unpack[CommandOptions]) -> Process:
        """Starts a command in the background, with no timeout by default.

        The command blocks once its unread output has piled up. For a server, call `release_output`.
        """
        return Process(await finish(self._native.start(_options.command(command, options))), self._owner)

    async def processes(self) -> list[ProcessInfo]:
        """The commands that run, and the latest that have ended."""
        return await finish(self._native.processes())

    def process(self, id: str) -> Process:
        """A handle on a command that any client has started."""
        return Process(self._native.process(id), self._owner)

    def entrypoint(self) -> Process:
        """A handle on the image's entry point, in a sandbox that runs it."""
        return Process(self._native.process(None), self._owner)

    @opening
    async def session(self, name: str | None = None, *, shell: Sequence[str] | None = None) -> Session:
        """Opens a shell that keeps its state between calls. `shell` is as in `["bash", "-c"]`.

        With a `name`, any client opens the same session, which is created if it is missing.
        """
        return Session(await finish(self._native.session(name, shell)), self._owner, name)

    async def sessions(self) -> list[str]:
        """The names of the sandbox's named sessions."""
        return await finish(self._native.sessions())

    @cached_property
    def _interpreter(self) -> _native.Interpreter:
        return self._native.interpreter()

    async def run_code(self, code: str, *, language: str = "python", **options: Unpack[CellOptions]) -> Execution:
        """Runs a cell in the language's default context, where variables last from call to call. See `Context.run`."""
        return await (await self.default_context(language)).run(code, **options)

    async def default_context(self, language: str = "python") -> Context:
        """The context that `run_code` uses, which every client of the sandbox shares. It is started if missing."""
        return Context(await finish(self._interpreter.default_context(language)), self._owner)

    @opening
    async def create_context(
        self, language: str = "python", *, cwd: GuestPath | None = None, env: Mapping[str, str] | None = None
    ) -> Context:
        """Starts a kernel with state of its own. `language` may also be the name of one of the image's kernels."""
        native = await finish(self._interpreter.create_context(language, cwd, dict(env or {})))
        return Context(native, self._owner, is_own=True)

    async def open_context(self, id: str) -> Context:
        """A handle on a context that any client has made."""
        return Context(await finish(self._interpreter.open_context(id)), self._owner)

    async def contexts(self) -> list[Context]:
        """The sandbox's contexts, oldest first."""
        return [Context(native, self._owner) for native in await finish(self._interpreter.contexts())]

    @opening
    async def expose(self, port: int, *, address: str | None = None) -> Preview:
        """Forwards a free port of this machine's loopback, or `address` such as `127.0.0.1:8000`, to `port`."""
        return Preview(await finish(self._native.expose(port, address)), self._owner)

    async def dial(self, port: int) -> socket.socket:
        """A socket that is connected to `port` in the sandbox. For asyncio, pass it to `open_connection(sock=…)`."""
        return socket.socket(fileno=await finish(self._native.dial(port)))

    @opening
    async def forward(self, port: int, target: str) -> Forward:
        """Forwards `port` on the sandbox's loopback to `target`, a `host:port` that its network allows."""
        return Forward(await finish(self._native.forward(port, target)), self._owner)

    async def set_network(self, network: Network | None = None, *, allow: Sequence[str] = ()) -> None:
        """Replaces what the sandbox may contact, and ends the connections that are now forbidden."""
        await finish(self._native.set_network(network, allow))

    async def supply_secret(self, secret: Secret) -> None:
        """Gives one of the sandbox's secrets a new value, or its value again after a restore or a `connect`."""
        await finish(self._native.supply_secret(_options.to_json(vars(secret))))

    async def snapshot(
        self,
        kind: Literal["files", "memory"] = "files",
        *,
        labels: Mapping[str, str] | None = None,
        lifetime: Duration | None = None,
    ) -> SnapshotInfo:
        """Saves the sandbox's files, or its running processes too. The snapshot stays until it is deleted."""
        lifetime_text = None if lifetime is None else _options.duration_text(lifetime)
        return await finish(self._native.snapshot(kind, dict(labels or {}), lifetime_text))

    async def restore(self, snapshot: str, *, files_only: bool = False) -> None:
        """Rolls this sandbox back to the snapshot with that id."""
        await finish(self._native.restore(snapshot, files_only))

    async def fork(
        self, count: int, *, kind: Literal["files", "memory"] | None = None, **options: Unpack[SpawnOptions]
    ) -> list[Sandbox]:
        """Makes `count` independent copies.

        `options` override what the copies inherit, except that `env`, `labels`, `mounts` and `secrets` add to it.
        """
        clones, left_out = await finish(self._native.fork(count, kind, _options.to_json(options)))
        _warn_of_left_out(left_out)
        return [Sandbox(clone) for clone in clones]

    @opening
    async def migrate(
        self, backend: Backend, *, folders: Sequence[GuestPath] = (), **options: Unpack[SpawnOptions]
    ) -> Sandbox:
        """Starts a copy of this sandbox's files, or only of `folders`, on another backend."""
        target = await backend._native_here()
        copy, left_out = await finish(self._native.migrate(target, folders, _options.to_json(options)))
        _warn_of_left_out(left_out)
        return Sandbox(copy)

    async def export(self, file: HostPath, *, folders: Sequence[GuestPath] = ()) -> ArchiveInfo:
        """Writes every file change, or only `folders`, to an archive from which any backend can spawn."""
        return await finish(self._native.export(file, folders))

    async def commit(self, name: str) -> ImageInfo:
        """Makes an image of the sandbox's files."""
        return await finish(self._native.commit(name))

    async def diff(self, *, since: str | None = None) -> list[Difference]:
        """The paths that differ from the image, or from the snapshot `since`."""
        return await finish(self._native.diff(since))

    async def info(self) -> SandboxInfo:
        """The sandbox's settings and state."""
        return await finish(self._native.info())

    async def usage(self) -> Usage:
        """The CPU time and memory that the sandbox's processes use."""
        return await finish(self._native.usage())

    async def extend_lifetime(self, remaining: Duration) -> float:
        """Makes the sandbox last at least this long from now, and returns when it will end."""
        return await finish(self._native.extend_lifetime(_options.duration_text(remaining)))

    async def pause(self) -> None:
        """Freezes every process until `resume`."""
        await finish(self._native.pause())

    async def resume(self) -> None:
        """Lets a paused sandbox go on."""
        await finish(self._native.resume())

    async def stop(self, *, keep_memory: bool = False) -> None:
        """Ends a persistent sandbox's processes, and keeps its files for `Backend.start`."""
        await finish(self._native.stop(keep_memory))

    async def teardown(self) -> None:
        """Ends the sandbox, and returns once everything of it is removed. A second call does nothing."""
        await finish(self._native.teardown())

    async def _leave(self) -> None:
        if self._native.is_owner():
            await self.teardown()
