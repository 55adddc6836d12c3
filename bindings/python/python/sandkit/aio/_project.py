"""The running services of a compose file."""

from .. import _native
from .._waiting import finish
from ._handles import Resource
from ._sandbox import Sandbox


class Project(Resource):
    """A compose file's services. Unless they are detached, they end with this handle."""

    def __init__(self, native: _native.Project) -> None:
        self._native = native

    def __repr__(self) -> str:
        return f"<sandkit project {self.group}>"

    @property
    def group(self) -> str:
        """The name of the group in which the services reach each other."""
        return self._native.group

    @property
    def services(self) -> dict[str, Sandbox]:
        """Each service's sandbox, by the service's name."""
        return {name: Sandbox(sandbox, self._native) for name, sandbox in self._native.services().items()}

    @property
    def ports(self) -> dict[tuple[str, int], tuple[str, int]]:
        """Each published port's address on this machine, by its service and its number there.

        This handle relays the connections, so the ports of a detached project close with it.
        """
        return {(service, port): address for service, port, address in self._native.ports}

    async def down(self, *, volumes: bool = False) -> None:
        """Stops the services gracefully, and tears them down. Named volumes stay unless `volumes` is true."""
        await finish(self._native.down(volumes))

    async def teardown(self, *, volumes: bool = False) -> None:
        """Like `down`, with no stop signal and no grace period."""
        await finish(self._native.teardown(volumes))

    async def _leave(self) -> None:
        if self._native.is_owner():
            await self.down()
