"""Harbor's `BaseEnvironment`, on a group of sandboxes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal
from weakref import WeakValueDictionary

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from pydantic import Field

from .. import aio
from .._errors import make_error, refusal
from .._harness.environment import Definition, Environment, caveat_text, literal
from .._harness.settings import Access, open_backend
from . import _commands, _documents
from ._faults import Faults

# Trials of one task build in turn, so that all but the first find every step in the cache.
_build_locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class SandkitOptions(EnvironmentOptions):
    """What `--environment-kwarg` can set."""

    backend: str | None = Field(default=None, description="sandkit's backend. The default is SANDKIT_BACKEND, or auto.")
    network: str | None = Field(
        default=None,
        description="The most that a task may contact: public, none, direct, or rules with commas. "
        "The default is SANDKIT_NETWORK, or public.",
    )
    allow_path: Path | None = Field(
        default=None, description="A folder, outside the task's own, that its compose file may build from or mount."
    )


class SandkitEnvironment(BaseEnvironment):
    """Runs a Harbor task's Dockerfile, image or compose file on one of sandkit's backends.

    A fault of a sandbox is raised as a `sandkit.Error`, so that the trial has an exception and no valid reward.
    """

    options_model = SandkitOptions
    options: SandkitOptions

    _running: Environment | None = None
    _services_with_a_way_out: frozenset[str] = frozenset()

    @staticmethod
    def type() -> str:
        return "sandkit"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        # Harbor asks before a backend is open. One that lacks any of these refuses the task by name at its start.
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def _uses_compose(self) -> bool:
        return bool(self._task_files())

    @cached_property
    def _faults(self) -> Faults:
        return Faults()

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def start(self, force_build: bool) -> None:
        with self._faults.watching():
            definition = self._define(await open_backend(self.options.backend), force_build)
            services = await definition.describe()
            self._services_with_a_way_out = frozenset(service.name for service in services if service.has_way_out)
            async with _build_locks.setdefault(self.environment_dir, asyncio.Lock()):
                await definition.build(Access.granted(self.options.network), on_log=self._log_build)
            access = self._access(self.network_policy)
            self._running = await definition.start("harbor-trial-", access, {"harbor.session": self.session_id})
        for caveat in self._running.caveats:
            self.logger.warning("%s", caveat_text(caveat))
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        running, self._running = self._running, None
        if running is not None:
            try:
                await running.project.teardown(volumes=delete)
            finally:
                self._faults.raise_first()

    async def stop_service(self, service: str) -> None:
        sandbox = self._sandbox(service)
        del self._environment().services[service]
        with self._faults.watching():
            await sandbox.teardown()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._faults.watching():
            access = self._access(network_policy)
            for name, sandbox in self._environment().services.items():
                if name in self._services_with_a_way_out:
                    await sandbox.set_network(access.network, allow=access.allow)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self.service_exec(command, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if "\0" in command:
            # The agent's own mistake, which is no fault of the sandbox.
            raise ValueError("embedded null byte")
        shell = "sh"
        if self.is_main_service(service):
            shell = "bash"
            cwd = cwd or self.task_env_config.workdir
            env = self._merge_env(env)
            user = self._resolve_user(user)
        sandbox = self._sandbox(service)
        with self._faults.watching():
            process = await sandbox.start(command, shell=[shell, "-c"], cwd=cwd or None, env=env, user=user)
            result = await _commands.follow(process, self._output_callback(), timeout_sec or None)
            await self._environment().check_others(service or MAIN_SERVICE_NAME)
        return result

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        try:
            with self._files() as files:
                await files.upload_file(source_path, target_path)
        except IsADirectoryError:
            # As `docker cp` does.
            with self._files() as files:
                await files.upload_file(source_path, PurePosixPath(target_path, Path(source_path).name))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with self._files() as files:
            transfer = await files.upload_dir(source_dir, target_dir)
        self._log_skipped(transfer.skipped)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        with self._files(service) as files:
            await files.download_file(source_path, target_path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        with self._files(service) as files:
            transfer = await files.download_dir(source_dir, target_dir)
        self._log_skipped(transfer.skipped)

    def _task_files(self) -> list[Path]:
        own = self.environment_dir / COMPOSE_FILE_NAME
        return ([own] if own.exists() else []) + self.extra_docker_compose_paths

    def _define(self, backend: aio.Backend, force_build: bool) -> Definition:
        folder = self.environment_dir.resolve()
        image = self.task_env_config.docker_image
        variables = self._startup_env() | _documents.log_variables()
        variables |= {"CONTEXT_DIR": str(folder), "MAIN_IMAGE_NAME": f"hb__{self.environment_id}"}
        main: dict[str, object] = {}
        if image and should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build):
            main["image"] = literal(image)
            variables["PREBUILT_IMAGE_NAME"] = image
        elif (folder / DOCKERFILE_NAME).exists():
            main["build"] = {"context": literal(folder)}
        if cpus := self._limit(backend, "cpu"):
            main["cpus"] = str(cpus)
        if megabytes := self._limit(backend, "memory"):
            main["mem_limit"] = f"{megabytes}M"
        if self._effective_cpus:
            variables["CPUS"] = str(self._effective_cpus)
        if self._effective_memory_mb:
            variables["MEMORY"] = f"{self._effective_memory_mb}M"

        task_files = self._task_files()
        mounted = [Path(mount["source"]) for mount in self._host_mounts if mount["type"] == "bind"]
        allowed_paths = [folder.parent, *self.extra_docker_compose_paths, *mounted]
        if self.options.allow_path is not None:
            allowed_paths.append(self.options.allow_path)
        return Definition(
            backend=backend,
            files=[
                _documents.defaults(main, task_files),
                *task_files,
                _documents.overrides(self._startup_env(), self._host_mounts),
            ],
            # A task that only names an image need not have the folder.
            folder=folder if folder.is_dir() else folder.parent,
            variables=variables,
            allowed_paths=allowed_paths,
            on_notice=self.logger.warning,
            main_service=MAIN_SERVICE_NAME,
        )

    def _limit(self, backend: aio.Backend, resource: Literal["cpu", "memory"]) -> float | None:
        """The task's limit. One that Harbor leaves to the environment is dropped if the backend cannot enforce it."""
        limit = self._resource_limit_value(resource, auto_mode=ResourceMode.LIMIT)
        is_optional = self._resource_mode(resource) == ResourceMode.AUTO
        if limit and is_optional and f"{resource}_limit" not in backend.capabilities:
            self.logger.warning("sandkit caveat: %s cannot enforce the task's %s limit here", backend.name, resource)
            return None
        return limit

    def _access(self, policy: NetworkPolicy) -> Access:
        granted = Access.granted(self.options.network)
        if policy.network_mode == NetworkMode.PUBLIC:
            return granted
        if refused := [rule for rule in policy.allowed_hosts if not granted.permits(rule)]:
            message = f"the task's allow-list has {', '.join(refused)}, which this run does not grant"
            raise refusal("permission_denied", message, "list all of the task's hosts in SANDKIT_NETWORK")
        closed = [rule for rule in granted.private_rules if rule not in policy.allowed_hosts]
        if policy.allowed_hosts and closed:
            warning = "sandkit caveat: the task's allow-list lacks %s, so a host that resolves there is refused"
            self.logger.warning(warning, ", ".join(closed))
        return Access(allow=tuple(policy.allowed_hosts))

    def _environment(self) -> Environment:
        if self._running is None:
            # Harbor tries to download logs after a failed start, and prints this error last.
            cause = self._faults.first or "it has stopped, or was never started"
            raise make_error("gone", f"the environment is not running: {cause}")
        return self._running

    def _sandbox(self, service: str | None) -> aio.Sandbox:
        services = self._environment().services
        name = service or MAIN_SERVICE_NAME
        if name not in services:
            raise refusal("not_found", f"no service `{name}` is running", f"use one of: {', '.join(services)}")
        return services[name]

    @contextmanager
    def _files(self, service: str | None = None) -> Iterator[aio.Files]:
        """A service's files with root's rights, which `docker cp` has."""
        sandbox = self._sandbox(service)
        with self._faults.watching_files():
            yield sandbox.files.as_user("root") if "several_users" in sandbox.capabilities else sandbox.files

    def _log_build(self, text: str) -> None:
        self.logger.debug("%s", text.rstrip())

    def _log_skipped(self, paths: list[str]) -> None:
        if paths:
            self.logger.warning("sandkit cannot copy these sockets, pipes or devices: %s", paths)
