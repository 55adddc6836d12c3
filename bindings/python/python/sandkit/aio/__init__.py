"""sandkit for asyncio. The names are those of `sandkit`, awaited. Results, options and errors are `sandkit`'s own.

```python
backend = await sandkit.aio.open("bubblewrap")
async with backend.spawn() as sandbox:
    result = await sandbox.exec("echo hello")
```
"""

from .._errors import Error
from .._options import Secret
from ._backend import Backend, open
from ._context import Context
from ._files import Files
from ._handles import Stream
from ._pool import Pool
from ._ports import Forward, Preview
from ._process import CommandStream, Process, Session
from ._project import Project
from ._sandbox import Sandbox

__all__ = [
    "Backend",
    "CommandStream",
    "Context",
    "Error",
    "Files",
    "Forward",
    "Pool",
    "Preview",
    "Process",
    "Project",
    "Sandbox",
    "Secret",
    "Session",
    "Stream",
    "open",
]
