"""Runs AI agents' code in sandboxes. The same call gives the same result on every backend, or is refused by name.

```python
backend = sandkit.open("bubblewrap")
with backend.spawn(image="python:3.12") as sandbox:
    sandbox.files.write("a.py", b"print(6 * 7)")
    print(sandbox.exec("python a.py", timeout=60).stdout_text)
```

`sandkit.aio` has the same names for asyncio. `sandkit.inspect` and `sandkit.harbor` serve those two eval harnesses.
"""

from . import _native, aio
from ._blocking import (
    Backend,
    CommandStream,
    Context,
    Files,
    Forward,
    Pool,
    Preview,
    Process,
    Project,
    Sandbox,
    Session,
    Stream,
    open,
)
from ._errors import Error
from ._options import BuildOptions, CellOptions, CommandOptions, ComposeOptions, Mount, Secret, SpawnOptions, Tmpfs
from ._results import (
    ArchiveInfo,
    BuildReport,
    Caveat,
    CellError,
    CellResult,
    Difference,
    Entry,
    Event,
    Execution,
    Exit,
    ImageInfo,
    Metadata,
    Output,
    ProcessInfo,
    ProcessUsage,
    SandboxInfo,
    Skipped,
    SnapshotInfo,
    Stderr,
    Stdout,
    Table,
    Transfer,
    Usage,
    VolumeInfo,
    WatchEvent,
)
from .aio._sandbox import LeftOutWarning

__version__ = _native.VERSION

__all__ = [
    "ArchiveInfo",
    "Backend",
    "BuildOptions",
    "BuildReport",
    "Caveat",
    "CellError",
    "CellOptions",
    "CellResult",
    "CommandOptions",
    "CommandStream",
    "ComposeOptions",
    "Context",
    "Difference",
    "Entry",
    "Error",
    "Event",
    "Execution",
    "Exit",
    "Files",
    "Forward",
    "ImageInfo",
    "LeftOutWarning",
    "Metadata",
    "Mount",
    "Output",
    "Pool",
    "Preview",
    "Process",
    "ProcessInfo",
    "ProcessUsage",
    "Project",
    "Sandbox",
    "SandboxInfo",
    "Secret",
    "Session",
    "Skipped",
    "SnapshotInfo",
    "SpawnOptions",
    "Stderr",
    "Stdout",
    "Stream",
    "Table",
    "Tmpfs",
    "Transfer",
    "Usage",
    "VolumeInfo",
    "WatchEvent",
    "aio",
    "open",
]
