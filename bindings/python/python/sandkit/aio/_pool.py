"""A pool of ready sandboxes."""

from .. import _native
from .._waiting import finish
from ._handles import Resource, opening
from ._sandbox import Sandbox


class Pool(Resource):
    """Sandboxes that are started before they are asked for. Each is handed out once."""

    def __init__(self, native: _native.Pool) -> None:
        self._native = native

    @property
    def ready(self) -> int:
        """How many sandboxes wait."""
        return self._native.ready()

    @opening
    async def take(self) -> Sandbox:
        """A sandbox that is yours, as if from `spawn`."""
        return Sandbox(await finish(self._native.take()))

    async def fill(self) -> None:
        """Waits until the pool is full."""
        await finish(self._native.fill())

    async def shutdown(self) -> None:
        """Tears down the sandboxes that were not taken."""
        await finish(self._native.shutdown())

    async def _leave(self) -> None:
        if self._native.is_owner():
            await self.shutdown()
