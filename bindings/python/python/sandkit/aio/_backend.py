"""Opens a backend, and makes or finds what it has: sandboxes, pools, groups, snapshots, images and volumes."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from typing import Unpack

from .. import _native, _options
from .._options import BuildOptions, Command, ComposeOptions, Data, Duration, HostPath, SpawnOptions
from .._results import BuildReport, Caveat, ImageInfo, SandboxInfo, SnapshotInfo, VolumeInfo
from .._waiting import finish
from ._handles import follow_build, opening
from ._pool import Pool
from ._project import Project
from ._sandbox import Sandbox


async def open(name: str) -> Backend:
    """Opens a backend, such as `"bubblewrap"`, `"docker"`, `"gvisor"` or `"auto"`.

    Fails as `unavailable`, with a fix, if its runtime does not work here.
    """
    return Backend(await finish(_native.open(name)), name)


def _log_notice(text: str) -> None:
    # Few programs get here, and the import would slow the start of all.
    import logging

    logging.getLogger("sandkit").warning("%s", text)


class Backend:
    """One kind of sandbox. Threads and tasks can share a backend, and a forked child can go on using it."""

    def __init__(self, native: _native.Backend, name_with_settings: str) -> None:
        self._native = native
        self._name_with_settings = name_with_settings

    def __repr__(self) -> str:
        return f"<sandkit backend {self.name}>"

    @property
    def name(self) -> str:
        """The backend's name, without its settings."""
        return self._native.name

    @property
    def isolation(self) -> str:
        """`in-process`, `shared-kernel`, `user-space-kernel` or `virtual-machine`."""
        return self._native.isolation

    @property
    def capabilities(self) -> frozenset[str]:
        """What the backend can do on this machine, such as `memory_limit`."""
        return frozenset(self._native.capabilities)

    @property
    def caveats(self) -> builtins.list[Caveat]:
        """How programs may behave otherwise than under plain `docker run`."""
        return self._native.caveats

    async def probe(self) -> None:
        """Fails, with a fix, unless the backend can start a sandbox."""
        await finish((await self._native_here()).probe())

    @opening
    async def spawn(self, **options: Unpack[SpawnOptions]) -> Sandbox:
        """Starts a sandbox. By default it has no network, and none of this machine's files or variables.

        `sandkit.SpawnOptions` describes the options.
        """
        native = await self._native_here()
        return Sandbox(await finish(native.spawn(_options.to_json(options))))

    @opening
    async def connect(self, id: str) -> Sandbox:
        """A handle on a sandbox that any process has spawned. The sandbox does not end with this handle."""
        return Sandbox(await finish((await self._native_here()).connect(id)))

    @opening
    async def start(self, id: str, *, files_only: bool = False) -> Sandbox:
        """Starts a persistent sandbox that has stopped."""
        return Sandbox(await finish((await self._native_here()).start(id, files_only)))

    async def list(
        self, *, labels: Mapping[str, str] | None = None, group: str | None = None
    ) -> builtins.list[SandboxInfo]:
        """The sandboxes that have all of `labels`, and are members of `group`."""
        return await finish((await self._native_here()).sandboxes(dict(labels or {}), group))

    async def gc(self) -> builtins.list[str]:
        """Removes what dead owners have left and what has expired, and returns the ids."""
        return await finish((await self._native_here()).gc())

    @opening
    async def pool(
        self,
        size: int,
        *,
        prepare: Command | None = None,
        check: Command | None = None,
        check_every: Duration | None = None,
        idle: Duration | None = None,
        **options: Unpack[SpawnOptions],
    ) -> Pool:
        """Keeps `size` sandboxes ready, and returns when the first is.

        The command `prepare` runs once in each. One that fails `check` is replaced, and one that has waited for
        `idle` is torn down.
        """
        native = await self._native_here()
        settings = _options.to_json({"size": size, "check_every": check_every, "idle": idle})
        preparation = None if prepare is None else _options.command(prepare, {})
        health_check = None if check is None else _options.command(check, {})
        return Pool(await finish(native.pool(_options.to_json(options), settings, preparation, health_check)))

    async def build(
        self,
        context: HostPath,
        name: str | None = None,
        *,
        mounted_secrets: Mapping[str, Data] | None = None,
        on_log: Callable[[str], object] | None = None,
        **options: Unpack[BuildOptions],
    ) -> BuildReport:
        """Builds the Dockerfile in the folder `context`, with no network unless an option gives one.

        `mounted_secrets` are for `RUN --mount=type=secret`. `on_log` gets the steps and their output as they come.
        """
        native = await self._native_here()
        settings = _options.to_json({**options, "context": context, "name": name})
        return await follow_build(native.build(settings, dict(mounted_secrets or {})), on_log, _log_notice)

    @opening
    async def up(
        self, *files: HostPath, on_log: Callable[[str], object] | None = None, **options: Unpack[ComposeOptions]
    ) -> Project:
        """Builds and starts the services of a compose file, or of its folder. A later file overrides an earlier one."""
        native = await self._native_here()
        compose = _native.Compose(_options.to_json({**options, "files": files}))
        return Project(await follow_build(compose.up(native), on_log, _log_notice))

    async def down(self, group: str, *, volumes: bool = False) -> None:
        """Tears down every member of a group. A compose file's services are stopped gracefully first."""
        await finish((await self._native_here()).down(group, volumes))

    async def snapshots(self) -> builtins.list[SnapshotInfo]:
        """The stored snapshots."""
        return await finish((await self._native_here()).snapshots())

    async def delete_snapshot(self, id: str) -> None:
        """Deletes a snapshot. Sandboxes that started from it are unharmed."""
        await finish((await self._native_here()).delete_snapshot(id))

    async def pull(self, image: str) -> ImageInfo:
        """Fetches an image now, so that no spawn waits for it."""
        return await finish((await self._native_here()).pull(image))

    async def images(self) -> builtins.list[ImageInfo]:
        """The images that are ready."""
        return await finish((await self._native_here()).images())

    async def tag_image(self, image: str, name: str) -> ImageInfo:
        """Gives any form of image a local name, which is looked up before any registry."""
        return await finish((await self._native_here()).tag_image(image, name))

    async def save_image(self, image: str, file: HostPath) -> None:
        """Writes an archive that `docker load` takes."""
        await finish((await self._native_here()).save_image(image, file))

    async def remove_image(self, name: str) -> None:
        """Forgets a local name."""
        await finish((await self._native_here()).remove_image(name))

    async def volumes(self) -> builtins.list[VolumeInfo]:
        """The named volumes."""
        return await finish((await self._native_here()).volumes())

    async def remove_volume(self, name: str) -> None:
        """Deletes a volume that no sandbox has."""
        await finish((await self._native_here()).remove_volume(name))

    async def _native_here(self) -> _native.Backend:
        """The native handle. A forked child has none of its parent's threads, so it opens the backend again."""
        if not self._native.is_usable():
            self._native = await finish(_native.open(self._name_with_settings))
        return self._native
