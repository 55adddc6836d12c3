"""The options that calls take, and their form on the way to the native module, which validates them."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import KW_ONLY, asdict, dataclass, field
from datetime import timedelta
from typing import Literal, TypeAlias, TypedDict

from ._errors import refusal
from ._results import CellResult

HostPath: TypeAlias = str | os.PathLike[str]
GuestPath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Data: TypeAlias = str | bytes | bytearray | memoryview
Command: TypeAlias = str | bytes | Sequence[GuestPath]
"""A shell line, or a list of arguments that starts with the program."""
Duration: TypeAlias = float | str | timedelta
"""Seconds, or text such as `"10m"`."""
Size: TypeAlias = int | str
"""Bytes, or text such as `"1GiB"`."""
Network: TypeAlias = Literal["none", "public", "direct"]

_DURATION_OPTIONS = {"timeout", "lifetime", "stop_when_idle", "check_every", "idle"}


@dataclass(frozen=True)
class Secret:
    """A value that the sandbox can send to one host, and cannot read.

    The variable `name` holds a placeholder, which the proxy replaces in the headers of HTTPS requests to `host`.
    A secret does not allow its host.
    """

    name: str
    host: str
    value: str | None = field(default=None, repr=False)
    """By default, this process's variable `name`."""
    _: KW_ONLY
    only_in: Sequence[str] = ()
    """The only headers in which the placeholder is replaced."""
    trusting: str | None = field(default=None, repr=False)
    """The CA certificates for the host, as PEM, in place of this machine's."""


class Tmpfs(TypedDict, total=False):
    """The options of a file system in memory."""

    size: Size
    mode: int


class Mount(TypedDict, total=False):
    """What appears at `guest`: exactly one of `host`, `volume` and `tmpfs`. A host path is read-only by default."""

    guest: str
    host: HostPath
    volume: str
    tmpfs: Tmpfs
    writable: bool


class CommandOptions(TypedDict, total=False):
    """The keyword arguments of `exec`, `stream` and `start`.

    Keys:
        timeout: After this the command's whole process tree is killed. None waits for ever.
        open_stdin: Keeps stdin open for `Process.write`.
        terminal: Runs the command in a terminal, of these columns and rows.
        output_cap: How much of each stream `exec` keeps. The default is 8 MiB.
        shell: What runs a shell line, such as `["bash", "-c"]`.
    """

    timeout: Duration | None
    cwd: GuestPath | None
    env: Mapping[str, str] | None
    user: str | int | None
    stdin: Data | None
    open_stdin: bool
    terminal: bool | tuple[int, int]
    output_cap: Size | None
    shell: Sequence[str] | None


class CellOptions(TypedDict, total=False):
    """The keyword arguments of `run_code` and `Context.run`.

    Keys:
        timeout: After this the cell is interrupted. The default is 10 minutes, and None waits for ever.
        env: Environment variables for this cell alone, in Python, R or bash.
        output_cap: How much printed text is kept, and as much again of results. The default is 8 MiB.
        on_stdout: Called with each piece of text as it arrives.
        on_result: Called with each result as it arrives.
    """

    timeout: Duration | None
    env: Mapping[str, str] | None
    output_cap: Size | None
    on_stdout: Callable[[str], object] | None
    on_stderr: Callable[[str], object] | None
    on_result: Callable[[CellResult], object] | None


class SpawnOptions(TypedDict, total=False):
    """The keyword arguments of `spawn`. They are the keys of a spec file, with `snapshot`, `archive` and `detached`.

    Keys:
        snapshot: Starts from this snapshot, in place of an image.
        archive: Starts from this file of `Sandbox.export`.
        lifetime: The default is one hour.
        allow: The only hosts and addresses that the sandbox may contact.
        detached: The sandbox outlives its handle and this process.
        persistent: The sandbox is detached, and its files outlive a stop, a crash and a reboot.
    """

    image: HostPath | None
    snapshot: str | None
    archive: HostPath | None
    env: Mapping[str, str] | None
    workdir: str | None
    user: str | int | None
    shell: Sequence[str] | None
    memory: Size | None
    cpus: float | None
    pids: int | None
    disk: Size | None
    shared_memory: Size | None
    lifetime: Duration | None
    labels: Mapping[str, str] | None
    mounts: Sequence[Mount] | None
    network: Network | None
    allow: Sequence[str] | None
    secrets: Sequence[Secret] | None
    group: str | None
    hostname: str | None
    peers: Mapping[str, str] | None
    run_entrypoint: bool
    wait_healthy: bool
    image_as_is: bool
    min_isolation: str | None
    allow_privilege_escalation: bool
    after_restore: str | None
    flatten_owners: bool
    files_only: bool
    detached: bool
    persistent: bool
    stop_when_idle: Duration | None


class BuildOptions(TypedDict, total=False):
    """The keyword arguments of `build`.

    Keys:
        file: The Dockerfile, if it is not the context's own.
    """

    file: HostPath | None
    args: Mapping[str, str] | None
    labels: Mapping[str, str] | None
    target: str | None
    no_cache: bool
    network: Network | None
    allow: Sequence[str] | None
    secrets: Sequence[Secret] | None
    memory: Size | None
    cpus: float | None
    disk: Size | None


class ComposeOptions(TypedDict, total=False):
    """The keyword arguments of `up`. They mean what the flags of `sandkit up` do.

    Keys:
        variables: The values for `${NAME}` in the files.
    """

    group: str | None
    variables: Mapping[str, str] | None
    env_files: Sequence[HostPath] | None
    profiles: Sequence[str] | None
    network: Network | None
    allow: Sequence[str] | None
    allow_paths: Sequence[HostPath] | None
    allow_volumes: Sequence[str] | None
    allow_privilege_escalation: bool
    tag_images: bool
    no_ports: bool
    lifetime: Duration | None
    detached: bool


def duration_text(duration: object) -> str:
    """A duration with its unit."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, int | float):
        return f"{duration:f}s"
    if isinstance(duration, str):
        return duration
    raise TypeError(f"a duration is a number of seconds, a str or a timedelta, not {type(duration).__name__}")


def command(words: Command, options: CommandOptions) -> tuple[Command, Mapping[str, object]]:
    """A command as the native module takes it."""
    if isinstance(options.get("shell"), str | bool):
        raise TypeError('`shell` is what runs a shell line, as a list such as ["bash", "-c"]')
    if options.get("timeout") in (0, math.inf):
        raise refusal("invalid_input", f"{options['timeout']} is no timeout", "use `timeout=None` to wait for ever")
    if options.get("timeout") is None:
        return words, options
    return words, {**options, "timeout": duration_text(options["timeout"])}


def to_json(options: Mapping[str, object]) -> str:
    """Options as the native module takes them. One that is None keeps its default."""
    given = {
        name: duration_text(value) if name in _DURATION_OPTIONS else value
        for name, value in options.items()
        if value is not None
    }
    if isinstance(image := given.get("image"), os.PathLike):
        # `Path("./app")` loses its `./`, and would be taken for an image's name.
        given["image"] = os.path.abspath(image)
    return json.dumps(given, default=_to_plain_value)


def _to_plain_value(value: object) -> object:
    if isinstance(value, Secret):
        return asdict(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, AbstractSet):
        return list(value)
    hint = ": pass its `id`" if hasattr(value, "id") else ""
    raise TypeError(f"no option takes a value of the type {type(value).__name__}{hint}")
