"""The blocking handles. Each member is made from the one in `sandkit.aio`, which has its code and its docstring."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self, TypeVar, Unpack

from . import aio
from ._mirror import Attribute, Mirror, ResourceMirror, blocking, forwarded
from ._options import GuestPath, SpawnOptions
from ._results import Caveat, Event, WatchEvent
from ._waiting import run_blocking

T = TypeVar("T")


class Stream(ResourceMirror[aio.Stream[T]]):
    """Items that arrive over time."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item = run_blocking(self._aio._next())
        if item is None:
            raise StopIteration
        return item

    def close(self) -> None:
        """Ends the stream. Another thread may call this to end a loop over it."""
        run_blocking(self._aio.close())


class Files(Mirror[aio.Files]):
    """A sandbox's files, as its commands see them. A relative path starts at the work folder.

    A failure is a `sandkit.Error`, and also the matching `OSError`, such as `FileNotFoundError`.
    """

    def as_user(self, user: str | int) -> Files:
        """The same files, with the rights of `user`."""
        return Files(self._aio.as_user(user))

    read = blocking(aio.Files.read)
    read_text = blocking(aio.Files.read_text)
    read_stream = blocking(aio.Files.read_stream, Stream[bytes])
    write = blocking(aio.Files.write)
    write_stream = blocking(aio.Files.write_stream)
    stat = blocking(aio.Files.stat)
    exists = blocking(aio.Files.exists)
    list = blocking(aio.Files.list)
    mkdir = blocking(aio.Files.mkdir)
    rename = blocking(aio.Files.rename)
    remove = blocking(aio.Files.remove)
    remove_all = blocking(aio.Files.remove_all)
    watch = blocking(aio.Files.watch, Stream[WatchEvent])
    upload_file = blocking(aio.Files.upload_file)
    upload_dir = blocking(aio.Files.upload_dir)
    download_file = blocking(aio.Files.download_file)
    download_dir = blocking(aio.Files.download_dir)


class Process(Mirror[aio.Process]):
    """A command in a sandbox. It runs on when this handle is dropped, or when a wait for it is interrupted."""

    id = Attribute[str](aio.Process.id)
    pid = Attribute[int | None](aio.Process.pid)

    output = forwarded(aio.Process.output, Stream[Event])
    release_output = forwarded(aio.Process.release_output, lambda _: None)
    wait = blocking(aio.Process.wait)
    wait_ready = blocking(aio.Process.wait_ready)
    write = blocking(aio.Process.write)
    close_stdin = blocking(aio.Process.close_stdin)
    resize = blocking(aio.Process.resize)
    signal = blocking(aio.Process.signal)
    kill = blocking(aio.Process.kill)


class CommandStream(Stream[Event]):
    """A command's `Stdout` and `Stderr`, and then its `Exit`.

    The command is killed if the stream is closed or collected before that, or if Ctrl-C interrupts a wait for an event.
    """

    def __init__(self, handle: aio.CommandStream) -> None:
        super().__init__(handle)
        self._process = Process(handle.process)

    @property
    def process(self) -> Process:
        """The command, for its stdin and for signals."""
        return self._process


class Session(ResourceMirror[aio.Session]):
    """A shell that keeps its folder, variables and options from one call to the next.

    A `with` block closes a session that has no name. A named session lasts until `close`.
    """

    @property
    def name(self) -> str | None:
        """The name by which `Sandbox.session` opens the session again, if it has one."""
        return self._aio.name

    exec = blocking(aio.Session.exec)
    stream = blocking(aio.Session.stream, CommandStream)
    close = blocking(aio.Session.close)


class Preview(ResourceMirror[aio.Preview]):
    """A port of this machine that leads into a sandbox, until this handle is closed or collected."""

    url = Attribute[str](aio.Preview.url)
    address = Attribute[tuple[str, int]](aio.Preview.address)

    state = blocking(aio.Preview.state)
    close = blocking(aio.Preview.close)


class Forward(ResourceMirror[aio.Forward]):
    """A port on a sandbox's loopback that leads to an allowed address, until this handle is closed or collected."""

    close = blocking(aio.Forward.close)


class Context(ResourceMirror[aio.Context]):
    """A kernel in a sandbox, whose variables last from cell to cell.

    The context lives in the sandbox, and outlives this handle. A `with` block closes one from `create_context`.
    """

    id = Attribute[str](aio.Context.id)
    language = Attribute[str](aio.Context.language)
    cwd = Attribute[str](aio.Context.cwd)
    is_jupyter = Attribute[bool](aio.Context.is_jupyter)

    run = blocking(aio.Context.run)
    restart = blocking(aio.Context.restart)
    close = blocking(aio.Context.close)


def _contexts(handles: list[aio.Context]) -> list[Context]:
    return [Context(handle) for handle in handles]


def _sandboxes(handles: list[aio.Sandbox]) -> list[Sandbox]:
    return [Sandbox(handle) for handle in handles]


class Sandbox(ResourceMirror[aio.Sandbox]):
    """A sandbox.

    One that this process spawned, and did not detach, ends with its `with` block, when its handle is collected, or
    when the process exits. Any other ends only by `teardown`, or with its lifetime.
    """

    id = Attribute[str](aio.Sandbox.id)
    workdir = Attribute[str](aio.Sandbox.workdir)
    capabilities = Attribute[frozenset[str]](aio.Sandbox.capabilities)
    caveats = Attribute[list[Caveat]](aio.Sandbox.caveats)

    @property
    def files(self) -> Files:
        """The sandbox's files."""
        return Files(self._aio.files)

    exec = blocking(aio.Sandbox.exec)
    stream = blocking(aio.Sandbox.stream, CommandStream)
    start = blocking(aio.Sandbox.start, Process)
    processes = blocking(aio.Sandbox.processes)
    process = forwarded(aio.Sandbox.process, Process)
    entrypoint = forwarded(aio.Sandbox.entrypoint, Process)
    session = blocking(aio.Sandbox.session, Session)
    sessions = blocking(aio.Sandbox.sessions)
    run_code = blocking(aio.Sandbox.run_code)
    default_context = blocking(aio.Sandbox.default_context, Context)
    create_context = blocking(aio.Sandbox.create_context, Context)
    open_context = blocking(aio.Sandbox.open_context, Context)
    contexts = blocking(aio.Sandbox.contexts, _contexts)
    expose = blocking(aio.Sandbox.expose, Preview)
    dial = blocking(aio.Sandbox.dial)
    forward = blocking(aio.Sandbox.forward, Forward)
    set_network = blocking(aio.Sandbox.set_network)
    supply_secret = blocking(aio.Sandbox.supply_secret)
    snapshot = blocking(aio.Sandbox.snapshot)
    restore = blocking(aio.Sandbox.restore)
    fork = blocking(aio.Sandbox.fork, _sandboxes)
    export = blocking(aio.Sandbox.export)
    commit = blocking(aio.Sandbox.commit)
    diff = blocking(aio.Sandbox.diff)
    info = blocking(aio.Sandbox.info)
    usage = blocking(aio.Sandbox.usage)
    extend_lifetime = blocking(aio.Sandbox.extend_lifetime)
    pause = blocking(aio.Sandbox.pause)
    resume = blocking(aio.Sandbox.resume)
    stop = blocking(aio.Sandbox.stop)
    teardown = blocking(aio.Sandbox.teardown)

    def migrate(
        self, backend: Backend, *, folders: Sequence[GuestPath] = (), **options: Unpack[SpawnOptions]
    ) -> Sandbox:
        """Starts a copy of this sandbox's files, or only of `folders`, on another backend."""
        return Sandbox(run_blocking(self._aio.migrate(backend._aio, folders=folders, **options)))


class Pool(ResourceMirror[aio.Pool]):
    """Sandboxes that are started before they are asked for. Each is handed out once."""

    ready = Attribute[int](aio.Pool.ready)

    take = blocking(aio.Pool.take, Sandbox)
    fill = blocking(aio.Pool.fill)
    shutdown = blocking(aio.Pool.shutdown)


class Project(ResourceMirror[aio.Project]):
    """A compose file's services. Unless they are detached, they end with this handle."""

    group = Attribute[str](aio.Project.group)
    ports = Attribute[dict[tuple[str, int], tuple[str, int]]](aio.Project.ports)

    @property
    def services(self) -> dict[str, Sandbox]:
        """Each service's sandbox, by the service's name."""
        return {name: Sandbox(sandbox) for name, sandbox in self._aio.services.items()}

    down = blocking(aio.Project.down)
    teardown = blocking(aio.Project.teardown)


class Backend(Mirror[aio.Backend]):
    """One kind of sandbox. Threads can share a backend, and a forked child can go on using it."""

    name = Attribute[str](aio.Backend.name)
    isolation = Attribute[str](aio.Backend.isolation)
    capabilities = Attribute[frozenset[str]](aio.Backend.capabilities)
    caveats = Attribute[list[Caveat]](aio.Backend.caveats)

    probe = blocking(aio.Backend.probe)
    spawn = blocking(aio.Backend.spawn, Sandbox)
    connect = blocking(aio.Backend.connect, Sandbox)
    start = blocking(aio.Backend.start, Sandbox)
    list = blocking(aio.Backend.list)
    gc = blocking(aio.Backend.gc)
    pool = blocking(aio.Backend.pool, Pool)
    build = blocking(aio.Backend.build)
    up = blocking(aio.Backend.up, Project)
    down = blocking(aio.Backend.down)
    snapshots = blocking(aio.Backend.snapshots)
    delete_snapshot = blocking(aio.Backend.delete_snapshot)
    pull = blocking(aio.Backend.pull)
    images = blocking(aio.Backend.images)
    tag_image = blocking(aio.Backend.tag_image)
    save_image = blocking(aio.Backend.save_image)
    remove_image = blocking(aio.Backend.remove_image)
    volumes = blocking(aio.Backend.volumes)
    remove_volume = blocking(aio.Backend.remove_volume)


def open(name: str) -> Backend:
    """Opens a backend, such as `"bubblewrap"`, `"docker"`, `"gvisor"` or `"auto"`.

    Fails as `unavailable`, with a fix, if its runtime does not work here.
    """
    return Backend(run_blocking(aio.open(name)))
