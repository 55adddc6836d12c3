"""What the provider keeps during one run of Inspect: the tasks' built images, and the samples' services."""

from __future__ import annotations

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from inspect_ai.log import transcript
from inspect_ai.util import SandboxEnvironmentConfigType

from .. import aio
from .._errors import Error
from .._harness.environment import Definition, Environment, caveat_text
from .._harness.settings import Access, open_backend
from .._results import Caveat
from ._config import Config

logger = logging.getLogger(__name__)

_GROUP_PREFIX = "inspect-sample-"
_TASK_LABEL = "inspect.task"
_KEPT_LABEL = {"inspect.kept": "true"}


class Run:
    """The provider's state, from the first task's start until `end`."""

    def __init__(self) -> None:
        self._backend: aio.Backend | None = None
        self._definitions: dict[str, Definition] = {}
        self._build_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._environments: set[Environment] = set()
        self._logged_caveats: set[Caveat] = set()

    async def define(self, config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]) -> Definition:
        """The definition for a sample with this metadata. Samples with the same files and variables share one."""
        task_config = Config(config)
        variables = task_config.variables_of(metadata)
        key = json.dumps([str(task_config.file), variables], sort_keys=True)
        # Samples of one file build in turn, so that all but the first find the common steps in the cache.
        async with self._build_locks[str(task_config.file)]:
            if key not in self._definitions:
                self._backend = self._backend or await open_backend()
                self._definitions[key] = await task_config.prepare(self._backend, variables)
            return self._definitions[key]

    async def start(self, task_name: str, definition: Definition) -> Environment:
        """Starts one sample's services, and puts their caveats in the sample's transcript."""
        environment = await definition.start(_GROUP_PREFIX, Access.granted(), {_TASK_LABEL: task_name})
        self._environments.add(environment)
        for caveat in environment.caveats:
            transcript().info(caveat_text(caveat), source="sandkit")
            if caveat not in self._logged_caveats:
                self._logged_caveats.add(caveat)
                logger.warning("%s", caveat_text(caveat))
        return environment

    async def tear_down(self, environment: Environment) -> None:
        """Ends one sample's services, and deletes their volumes."""
        self._environments.discard(environment)
        await environment.project.teardown(volumes=True)

    async def end(self, *, keeps_sandboxes: bool) -> None:
        """Ends the services that are left, and forgets the tasks, whose files may change before the next run."""
        self._backend = None
        self._definitions.clear()
        self._build_locks.clear()
        self._logged_caveats.clear()
        left, self._environments = self._environments, set()
        await asyncio.gather(*map(_replace_by_copies if keeps_sandboxes else self.tear_down, left))


async def _replace_by_copies(environment: Environment) -> None:
    """A sample's sandboxes end with this process, so that a crash leaks none. What stays is a detached copy of each."""
    for name, sandbox in environment.services.items():
        try:
            [copy] = await sandbox.fork(1, detached=True, labels=_KEPT_LABEL)
        except Error as error:
            logger.warning("cannot keep the service `%s` of %s: %s", name, environment.project.group, error)
        else:
            print(f"Kept the service `{name}` of {environment.project.group}: sandkit exec -it {copy.id} -- bash")
    # The copies share the volumes.
    with _unless_in_use():
        await environment.project.teardown()


async def remove_kept(id: str | None) -> None:
    """Tears down the sandbox `id`, or else each one that a run has kept. Deletes every sample's unused volumes."""
    backend = await open_backend()
    ids = [id] if id else [info.id for info in await backend.list(labels=_KEPT_LABEL)]
    for kept in ids:
        await (await backend.connect(kept)).teardown()
        print(f"Removed {kept}")
    if "mounts" in backend.capabilities:
        for volume in await backend.volumes():
            if volume.name.startswith(_GROUP_PREFIX):
                with _unless_in_use():
                    await backend.remove_volume(volume.name)


@contextmanager
def _unless_in_use() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if error.kind != "in_use":
            raise
