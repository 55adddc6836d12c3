"""Reads a task's Dockerfile or compose file as Inspect's own Docker provider does."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import yaml
from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile
from inspect_ai.util._sandbox.environment import sandbox_prebuilt

from .. import aio
from .._errors import refusal
from .._harness.environment import ComposeDocument, Definition, literal
from .._harness.settings import Access
from .._results import ServiceDescription

logger = logging.getLogger(__name__)

CONFIG_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

_DEFAULT_IMAGE = "python:3.12-bookworm"
_METADATA_PREFIX = "SAMPLE_METADATA_"
_DOCKER_SETTINGS = "x-inspect_docker_sandbox"
_WRITABLE_MOUNTS_SETTING = "unsafe_allow_writable_host_mounts"


class Config:
    """A task's `config`, as one compose file."""

    def __init__(self, config: SandboxEnvironmentConfigType | None) -> None:
        self.folder = Path(config).absolute().parent if isinstance(config, str) else Path.cwd()
        self.file = _compose_file(config)

    @property
    def depends_on_samples(self) -> bool:
        """Whether the file uses a sample's metadata."""
        return _METADATA_PREFIX in self._text()

    def variables_of(self, metadata: Mapping[str, object]) -> dict[str, str]:
        """Those values of a sample's metadata that the file uses."""
        text = self._text()
        variables = {_METADATA_PREFIX + key.replace(" ", "_").upper(): value for key, value in metadata.items()}
        return {name: str(value) for name, value in variables.items() if name in text}

    async def prepare(self, backend: aio.Backend, variables: Mapping[str, str]) -> Definition:
        """Checks the file, and builds its images."""
        # Inspect gives a compose file the host's variables, and lets it read any path.
        host_variables = {name: value for name, value in os.environ.items() if _is_utf8(name + value)}
        definition = Definition(
            backend=backend,
            files=[self.file],
            folder=self.folder,
            variables=host_variables | dict(variables),
            allowed_paths=[Path("/")],
            on_notice=logger.warning,
        )
        services = await definition.describe()
        definition.main_service = _default_service(services)
        self._check_mounts(services)
        if sandbox_prebuilt():
            definition.use_images({service.name: _prebuilt_image(service) for service in services})
        else:
            await definition.build(Access.granted(), on_log=logger.debug)
        return definition

    def _text(self) -> str:
        return self.file.read_text("utf-8", "replace").replace("\0", "") if isinstance(self.file, Path) else ""

    def _check_mounts(self, services: list[ServiceDescription]) -> None:
        for service in services:
            if service.writable_host_paths and not self._allows_writable_mounts():
                raise refusal(
                    "permission_denied",
                    f"the service `{service.name}` could write to this machine's {service.writable_host_paths[0]}",
                    f"mount it with `:ro`, or set `{_WRITABLE_MOUNTS_SETTING}: true` under `{_DOCKER_SETTINGS}`",
                )

    def _allows_writable_mounts(self) -> bool:
        document = yaml.safe_load(self.file.read_bytes()) if isinstance(self.file, Path) else self.file
        settings = document.get(_DOCKER_SETTINGS)
        return isinstance(settings, dict) and settings.get(_WRITABLE_MOUNTS_SETTING) is True


def _compose_file(config: SandboxEnvironmentConfigType | None) -> Path | ComposeDocument:
    if config is None:
        return _lone_service({"image": _DEFAULT_IMAGE})
    if isinstance(config, ComposeConfig):
        return config.model_dump(mode="json", by_alias=True, exclude_none=True)
    if not isinstance(config, str):
        message = f"a sandbox's config cannot be of the type {type(config).__name__}"
        raise refusal("invalid_input", message, "give a Dockerfile's path, a compose file's path or a ComposeConfig")
    if not os.path.isfile(config):
        raise refusal("not_found", f"there is no file {config}", "give the path of a Dockerfile or a compose file")
    path = Path(config).absolute()
    if is_dockerfile(config):
        return _lone_service({"build": {"context": literal(path.parent), "dockerfile": literal(path.name)}})
    return path


def _lone_service(source: ComposeDocument) -> ComposeDocument:
    return {"services": {"default": {**source, "command": "tail -f /dev/null", "network_mode": "none"}}}


def _default_service(services: list[ServiceDescription]) -> str:
    names = [service.name for service in services if service.is_default]
    names += [service.name for service in services if service.name == "default"]
    if not names:
        fix = "name a service `default`, or give one `x-default: true`"
        raise refusal("invalid_input", "the compose file has no default service", fix)
    return names[0]


def _prebuilt_image(service: ServiceDescription) -> str:
    if service.image is None:
        message = f"the service `{service.name}` names no `image`, and Inspect was told to build none"
        raise refusal("image_not_found", message, "give it an `image`, and build that with `sandkit build -t`")
    return service.image


def _is_utf8(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)
