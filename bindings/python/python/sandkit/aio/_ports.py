"""Ports that are forwarded into a sandbox, or out of it."""

from typing import Literal

from .. import _native
from .._waiting import finish
from ._handles import Resource


class Preview(Resource):
    """A port of this machine that leads into a sandbox, until this handle is closed or collected."""

    def __init__(self, native: _native.Preview, owner: object) -> None:
        self._native = native
        self._owner = owner

    def __repr__(self) -> str:
        return f"<sandkit preview {self.url}>"

    @property
    def url(self) -> str:
        """The URL, such as `http://127.0.0.1:41234`."""
        return self._native.url

    @property
    def address(self) -> tuple[str, int]:
        """The address and port on this machine. The preview carries any protocol over TCP."""
        return self._native.address

    async def state(self) -> Literal["serving", "stopped", "paused", "gone"]:
        """Whether a server answers, which is found by trying a connection."""
        return await finish(self._native.state())

    async def close(self) -> None:
        """Closes the port and its connections."""
        await finish(self._native.close())

    async def _leave(self) -> None:
        await self.close()


class Forward(Resource):
    """A port on a sandbox's loopback that leads to an allowed address, until this handle is closed or collected."""

    def __init__(self, native: _native.Forward, owner: object) -> None:
        self._native = native
        self._owner = owner

    async def close(self) -> None:
        """Closes the port."""
        await finish(self._native.close())

    async def _leave(self) -> None:
        await self.close()
