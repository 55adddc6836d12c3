"""A context of the code interpreter."""

from collections.abc import Awaitable
from typing import Any, Unpack

from .. import _native, _options
from .._options import CellOptions
from .._results import Execution
from .._waiting import finish
from ._handles import Resource

_CALLBACKS = ("on_stdout", "on_stderr", "on_result")


class Context(Resource):
    """A kernel in a sandbox, whose variables last from cell to cell.

    The context lives in the sandbox, and outlives this handle. A `with` block closes one from `create_context`.
    """

    def __init__(self, native: _native.Context, owner: object, *, is_own: bool = False) -> None:
        self._native = native
        self._owner = owner
        self._is_own = is_own

    def __repr__(self) -> str:
        return f"<sandkit context {self.id}>"

    @property
    def id(self) -> str:
        """The id by which `Sandbox.open_context` finds the context, from any client and in a memory fork."""
        return self._native.id

    @property
    def language(self) -> str:
        """The kernel's language, in lower case."""
        return self._native.language

    @property
    def cwd(self) -> str:
        """The folder in which the kernel starts."""
        return self._native.cwd

    @property
    def is_jupyter(self) -> bool:
        """Whether cells run on a Jupyter kernel. Otherwise they run on plain `python3`."""
        return self._native.is_jupyter

    async def run(self, code: str, **options: Unpack[CellOptions]) -> Execution:
        """Runs a cell. One that raises an error, times out or kills its kernel is a result and not an exception.

        Ctrl-C or the cancellation of the task interrupts the cell, and keeps the context's state.
        `sandkit.CellOptions` describes the options.
        """
        settings: dict[str, Any] = {"timeout": "10m", **options}
        callbacks = {name: settings.pop(name, None) for name in _CALLBACKS}
        items = self._native.run(code, _options.to_json(settings))
        try:
            while isinstance(item := await finish(items.next()), tuple):
                name, content = item
                if callback := callbacks[name]:
                    answer = callback(content)
                    if isinstance(answer, Awaitable):
                        await answer
        finally:
            items.close()
        assert item is not None
        return item

    async def restart(self) -> None:
        """Ends the kernel with every process that its cells started, and starts a new one."""
        await finish(self._native.restart())

    async def close(self) -> None:
        """Ends the kernel with every process that its cells started, and forgets the context."""
        await finish(self._native.close())

    async def _leave(self) -> None:
        if self._is_own:
            await self.close()
