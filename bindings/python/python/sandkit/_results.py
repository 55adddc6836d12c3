"""What calls return. Times are seconds since the epoch, durations are seconds, and sizes are bytes."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from ._errors import make_error

_MAX_QUOTED_BYTES = 4096

Outcome: TypeAlias = Literal["exited", "signalled", "timed_out", "out_of_memory", "not_started"]


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How a command ended."""

    outcome: Outcome
    code: int | None
    """The exit code, or None unless the outcome is `exited`."""
    signal: int | None
    """The signal's number, if the outcome is `signalled`."""
    not_started: str | None
    """Why it never ran: `no_such_program`, `not_executable`, `no_such_cwd`, `no_such_user` or `no_resources`."""
    duration: float

    @property
    def success(self) -> bool:
        """Whether the command exited with code 0."""
        return self.code == 0


@dataclass(frozen=True, kw_only=True)
class Output(Exit):
    """A finished command. A stream that exceeded `output_cap` has its start directly followed by its end."""

    stdout: bytes
    stderr: bytes
    stdout_dropped: int
    """How many bytes were cut from the middle of `stdout`."""
    stderr_dropped: int

    @property
    def stdout_text(self) -> str:
        """`stdout` as UTF-8, with U+FFFD for each invalid sequence."""
        return self.stdout.decode(errors="replace")

    @property
    def stderr_text(self) -> str:
        """`stderr` as UTF-8, with U+FFFD for each invalid sequence."""
        return self.stderr.decode(errors="replace")

    def check(self) -> Self:
        """Returns this result if the command exited with code 0.

        Otherwise raises a `sandkit.Error` of the kind `command_failed`, whose `output` is this result. The message
        quotes the last 4 KiB of stderr, or of stdout if stderr is blank, with control characters escaped.
        """
        if self.success:
            return self
        endings = {
            "exited": f"exited with code {self.code}",
            "signalled": f"was ended by signal {self.signal}",
            "timed_out": "timed out",
            "out_of_memory": "ran out of memory",
            "not_started": f"did not start ({self.not_started})",
        }
        message = f"the command {endings[self.outcome]}"
        name, stream = ("stderr", self.stderr) if self.stderr.strip() else ("stdout", self.stdout)
        if tail := stream.rstrip()[-_MAX_QUOTED_BYTES:]:
            message += f". Its {name} ends:{_quoted(tail)}"
        error = make_error("command_failed", message)
        error.output = self
        raise error


def _quoted(output: bytes) -> str:
    """Each line of `output` on an indented line, in a form that cannot drive a terminal."""
    lines = (line.decode(errors="replace") for line in output.splitlines())
    escaped = ("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line) for line in lines)
    return "".join(f"\n    {line}" for line in escaped)


@dataclass(frozen=True)
class Stdout:
    """Some of a command's standard output. It may end within a line or a character."""

    data: bytes


@dataclass(frozen=True)
class Stderr:
    """Some of a command's standard error."""

    data: bytes


@dataclass(frozen=True)
class Skipped:
    """A gap in a process's log: the sandbox no longer has this many bytes."""

    count: int


Event: TypeAlias = Stdout | Stderr | Skipped | Exit


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """A command that was started in a sandbox."""

    id: str
    command: str
    pid: int | None
    exit: Exit | None
    """None while the command runs."""


@dataclass(frozen=True, kw_only=True)
class ProcessUsage:
    """What one live process uses."""

    pid: int
    command: str
    cpu: float
    memory: int


@dataclass(frozen=True, kw_only=True)
class Usage:
    """A sandbox's CPU time so far, and its live processes with their resident memory."""

    cpu: float
    memory: int
    processes: list[ProcessUsage]


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """What is known of a path."""

    kind: Literal["file", "folder", "symlink", "special"]
    size: int
    mode: int
    """The permission bits, such as `0o644`."""
    uid: int
    gid: int
    modified: float
    link_target: str | None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One entry of a folder. Its path is relative to that folder."""

    path: str
    metadata: Metadata


@dataclass(frozen=True, kw_only=True)
class WatchEvent:
    """A change under a watched folder. After `overflowed`, some changes are lost: list the folder again."""

    kind: Literal["created", "modified", "removed", "overflowed"]
    path: str


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A path that differs from the image or from a snapshot."""

    kind: Literal["added", "changed", "deleted"]
    path: str


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """What an upload or a download of a folder copied."""

    entries: int
    bytes: int
    skipped: list[str]
    """Sockets, named pipes and devices, which cannot be copied."""
    orphaned_git_files: list[str]
    """The `.git` files of worktrees and submodules whose repository was left behind."""
    ignored: int = 0
    """How many paths an upload's rules left out. An ignored folder counts as one."""


@dataclass(frozen=True, kw_only=True)
class Caveat:
    """A way in which programs may behave otherwise than under plain `docker run`."""

    name: str
    message: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """A sandbox's settings and state."""

    id: str
    image: str
    image_id: str
    env: dict[str, str] = field(repr=False)
    user: str
    workdir: str
    labels: dict[str, str]
    memory: int | None
    cpus: float | None
    pids: int | None
    disk: int | None
    network: Literal["none", "allow", "public", "direct"]
    allow: list[str]
    group: str | None
    hostname: str | None
    detached: bool
    paused: bool
    persistent: bool
    stopped: bool
    created_at: float
    expires_at: float
    caveats: list[Caveat]
    details: dict[str, str]
    """The backend's own facts, such as the name of a pod."""


@dataclass(frozen=True, kw_only=True)
class SnapshotInfo:
    """A saved state of a sandbox. Pass its `id` as the option `snapshot` of a spawn."""

    id: str
    kind: Literal["files", "memory"]
    source: SandboxInfo
    created_at: float
    expires_at: float | None
    size: int
    labels: dict[str, str]
    left_out: list[str]
    """The paths that the snapshot lacks: mounts, pipes and sockets."""


@dataclass(frozen=True, kw_only=True)
class ArchiveInfo:
    """An archive that was written. Pass its file as the option `archive` of a spawn."""

    size: int
    left_out: list[str]
    """The paths that the archive lacks: mounts, pipes and sockets."""


@dataclass(frozen=True, kw_only=True)
class ImageInfo:
    """An image that a backend has ready."""

    backend: str
    name: str
    size: int


@dataclass(frozen=True, kw_only=True)
class VolumeInfo:
    """A named volume."""

    name: str
    labels: dict[str, str]
    created_at: float


@dataclass(frozen=True, kw_only=True)
class BuildReport:
    """A finished build. Pass its `name` as the option `image` of a spawn."""

    name: str
    image_id: str
    steps: int
    cached_steps: int


@dataclass(frozen=True, kw_only=True)
class ServiceDescription:
    """A service of a compose file, as the providers for Inspect and Harbor need to know it."""

    name: str
    is_default: bool
    image: str | None
    has_way_out: bool
    writable_host_paths: list[str]


@dataclass(frozen=True, kw_only=True)
class Table:
    """A pandas `DataFrame`. A missing value is None, and a value that JSON lacks is text: a date is in ISO 8601."""

    columns: list[str]
    index: list[Any]
    rows: list[list[Any]]
    """The first rows: as many as hold 200,000 values, the index included."""
    total_rows: int


@dataclass(frozen=True, kw_only=True, repr=False)
class CellResult:
    """Something that a cell displayed, or the value of its last expression."""

    is_main: bool
    """Whether this is the value of the last expression."""
    formats: dict[str, bytes]
    """The content by MIME type. Pictures and PDFs are the file's own bytes, and all else is UTF-8."""
    left_out: list[str]
    """The MIME types whose content did not fit in `output_cap`."""

    def __repr__(self) -> str:
        return f"CellResult(is_main={self.is_main}, text={self.text!r}, formats={list(self.formats)})"

    def _text_of(self, mime_type: str) -> str | None:
        content = self.formats.get(mime_type)
        return None if content is None else content.decode()

    @property
    def text(self) -> str | None:
        """The value as the language prints it."""
        return self._text_of("text/plain")

    @property
    def html(self) -> str | None:
        """The value as HTML. The cell wrote it, so show it only where a script can do no harm."""
        return self._text_of("text/html")

    @property
    def png(self) -> bytes | None:
        """The bytes of a PNG file, such as a matplotlib chart."""
        return self.formats.get("image/png")

    @property
    def table(self) -> Table | None:
        """The rows of a pandas `DataFrame`."""
        content = self.formats.get("application/vnd.sandkit.table+json")
        return None if content is None else Table(**json.loads(content))


@dataclass(frozen=True, kw_only=True)
class CellError:
    """An error that a cell raised."""

    name: str
    value: str
    traceback: str


@dataclass(frozen=True, kw_only=True)
class Execution:
    """A cell that has ended. Its context keeps its state unless the outcome is `kernel_died`."""

    outcome: Literal["finished", "raised", "timed_out", "still_running", "busy", "kernel_died"]
    """A cell that is `still_running` has ignored its interrupt. A `busy` one never ran, since an earlier one held the kernel."""
    kernel_exit: Exit | None
    """How the kernel's process ended, if the outcome is `kernel_died`."""
    duration: float
    count: int | None
    """The cell's number in its kernel, from 1."""
    stdout: str
    stderr: str
    results: list[CellResult]
    error: CellError | None
    dropped_bytes: int
    """How many bytes were cut from the middle of the printed text."""
    dropped_results: int
    """How many displays after the first 1,000 were left out."""
    is_state_lost: bool
    """Whether the context's earlier kernel had ended, so that this cell ran without the earlier cells' variables."""

    @property
    def success(self) -> bool:
        """Whether the cell ran to its end."""
        return self.outcome == "finished"

    @property
    def value(self) -> CellResult | None:
        """The value of the last expression, if it has one."""
        return next((result for result in self.results if result.is_main), None)

    @property
    def text(self) -> str | None:
        """The value of the last expression, as the language prints it."""
        return self.value.text if self.value else None
