"""Builds and starts a task's services."""

from __future__ import annotations

import json
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from .. import _native, aio
from .._errors import Error, make_error
from .._options import to_json
from .._results import Caveat, ServiceDescription
from .._waiting import finish
from ..aio._handles import follow_build
from .settings import Access

ComposeDocument = Mapping[str, object]

_OPEN_THE_NETWORK = "the build's network is closed: open it with SANDKIT_NETWORK"
_NO_ESCALATION = Caveat(
    name="no_privilege_escalation",
    message="Setuid programs gain nothing on this backend, so sudo and su fail for a user who is not root.",
    fix="For a task that needs them, use the backend docker, or gvisor with a runsc that has --allow-suid.",
)


@dataclass
class Definition:
    """A task's environment as compose files. A later file overrides an earlier one."""

    backend: aio.Backend
    files: Sequence[Path | ComposeDocument]
    folder: Path
    """Where the files' relative paths start."""
    variables: Mapping[str, str]
    allowed_paths: Sequence[Path]
    on_notice: Callable[[str], object]
    main_service: str = ""
    _images: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        # The folder is deleted when this definition is collected.
        self._scratch = tempfile.TemporaryDirectory(prefix="sandkit-compose-")
        self._paths = [self._as_file(index, file) for index, file in enumerate(self.files)]

    async def describe(self) -> list[ServiceDescription]:
        """The services. Fails, with the file and the line, on anything that sandkit does not take."""
        with self._in_the_operators_terms():
            return await finish(self._compose().describe())

    async def build(self, access: Access, on_log: Callable[[str], object]) -> None:
        """Builds the images, so that no later `start` has to."""
        compose = self._compose(harness={"build_network": access.network, "build_allow": access.allow})
        reports = compose.prepare_images(await self.backend._native_here())
        with self._in_the_operators_terms():
            self._images = await follow_build(reports, on_log, self.on_notice)

    def use_images(self, images: Mapping[str, str]) -> None:
        """Has each of these services run that image, in place of its `build`."""
        self._images = dict(images)

    async def start(self, group_prefix: str, access: Access, labels: Mapping[str, str]) -> Environment:
        """Starts the services in a group of their own, and waits for their health."""
        group = group_prefix + uuid.uuid4().hex[:12]
        compose = self._compose(
            group=group, network=access.network, allow=access.allow, harness={"labels": labels, "images": self._images}
        )
        try:
            project = await follow_build(compose.up(await self.backend._native_here()), None, self.on_notice)
        except BaseException:
            # `up` keeps named volumes for the group's next start, but this group is never started again.
            with suppress(Error):
                await self.backend.down(group, volumes=True)
            raise
        return Environment(aio.Project(project))

    @contextmanager
    def _in_the_operators_terms(self) -> Iterator[None]:
        """Rewrites an error that names a generated file, or the flags with which `sandkit build` opens the network."""
        try:
            yield
        except Error as error:
            text = re.sub(rf"{re.escape(self._scratch.name)}/[^:]+:\d+: ", "", str(error))
            if error.fix is not None and "--network" in error.fix:
                text, error.fix = text.replace(error.fix, _OPEN_THE_NETWORK), _OPEN_THE_NETWORK
            error.args = (text,)
            raise

    def _compose(self, harness: Mapping[str, object] | None = None, **options: object) -> _native.Compose:
        settings = {
            "files": self._paths,
            "variables": self.variables,
            "allow_paths": [self.folder, self._scratch.name, *self.allowed_paths],
            # A task is written for Docker, where sudo works.
            "allow_privilege_escalation": "privilege_escalation" in self.backend.capabilities,
            "harness": {"main_service": self.main_service, "project_folder": self.folder, **(harness or {})},
        }
        return _native.Compose(to_json(settings | options))

    def _as_file(self, index: int, file: Path | ComposeDocument) -> Path:
        if isinstance(file, Path):
            return file.absolute()
        path = Path(self._scratch.name, f"generated-{index}.yaml")
        # JSON is YAML, except for its escapes of characters beyond U+FFFF.
        path.write_text(json.dumps(file, indent=1, ensure_ascii=False), encoding="utf-8")
        return path


def literal(text: object) -> str:
    """`text` as a compose file's value, in which no variable is expanded."""
    return str(text).replace("$", "$$")


class Environment:
    """The running services of one sample or trial."""

    def __init__(self, project: aio.Project) -> None:
        self.project = project
        self.services = project.services

    @property
    def caveats(self) -> list[Caveat]:
        """How the services' programs may behave otherwise than under Docker."""
        caveats = [caveat for sandbox in self.services.values() for caveat in sandbox.caveats]
        if any("privilege_escalation" not in sandbox.capabilities for sandbox in self.services.values()):
            caveats.append(_NO_ESCALATION)
        return list(dict.fromkeys(caveats))

    async def check_others(self, service: str) -> None:
        """Fails if the sandbox of any service but this one is lost.

        A command that finds its database gone just fails, and the model would be scored on that.
        """
        for name, sandbox in list(self.services.items()):
            if name == service:
                continue
            try:
                await sandbox.files.exists("/")
            except Error as error:
                if name in self.services:
                    text = f"the sandbox of the service `{name}` is lost: {error}"
                    raise make_error(error.kind, text, error.fix, None, error.backend, error.end_cause) from error


def caveat_text(caveat: Caveat) -> str:
    """One line for a harness's log."""
    return f"sandkit caveat `{caveat.name}`: {caveat.message} Fix: {caveat.fix}"
