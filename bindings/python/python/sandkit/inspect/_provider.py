"""Inspect's `SandboxEnvironment`, on one service's sandbox."""

from __future__ import annotations

import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal, overload

from inspect_ai._util.cpu import effective_cpu_count
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from inspect_ai.util._sandbox.environment import HostMapping, PortMapping

from .. import aio
from .._errors import Error
from .._harness.environment import Environment
from .._harness.outcomes import CANNOT_RUN, as_fault, exit_code
from ._config import CONFIG_FILES, Config
from ._run import Run, remove_kept

_SAMPLES_FOR_EACH_CORE = 8
# Linux's limit, which counts the final NUL.
_MAX_ARGUMENT_BYTES = (128 << 10) - 1
# What a path of the model's choice can cause, and the error by which Inspect then tells the model.
_PATH_ERRNOS = {
    "not_found": errno.ENOENT,
    "not_a_folder": errno.ENOENT,
    "is_a_folder": errno.EISDIR,
    "permission_denied": errno.EACCES,
    "read_only": errno.EACCES,
    "invalid_input": errno.EACCES,
}


@sandboxenv(name="sandkit")
class SandkitSandboxEnvironment(SandboxEnvironment):
    """One service of a sample.

    A fault of the sandbox is raised as a `sandkit.Error`, which Inspect records as the sample's error. It is never a
    `SandboxUnavailableError`, since Inspect shows that one to the model and then scores the sample.
    """

    _run: ClassVar[Run] = Run()

    def __init__(self, environment: Environment, service: str) -> None:
        super().__init__()
        self._environment = environment
        self._service = service
        self._sandbox = environment.services[service]

    @property
    def sandbox(self) -> aio.Sandbox:
        """The sandbox itself, for what Inspect has no call for, such as `fork`."""
        return self._sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return CONFIG_FILES

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def default_concurrency(cls) -> int:
        return _SAMPLES_FOR_EACH_CORE * effective_cpu_count()

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if not Config(config).depends_on_samples:
            await cls._run.define(config, {})

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        with _faults():
            definition = await cls._run.define(config, metadata)
            environment = await cls._run.start(task_name, definition)
        # Inspect takes the first for the default.
        names = [definition.main_service, *environment.services]
        return {name: cls(environment, name) for name in dict.fromkeys(names)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        default = next(iter(environments.values())).as_type(cls)
        await cls._run.tear_down(default._environment)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        await cls._run.end(keeps_sandboxes=not cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        await remove_kept(id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Runs a command. It is never retried, and starts no process on the host, so the last two flags are moot."""
        if any("\0" in argument for argument in cmd):
            # Inspect tells the model of this mistake by these words, which are those of `subprocess`.
            raise ValueError("embedded null byte")
        if any(len(os.fsencode(argument)) > _MAX_ARGUMENT_BYTES for argument in cmd):
            reason = f"{cmd[0]}: {os.strerror(errno.E2BIG)}\n"
            return ExecResult(success=False, returncode=CANNOT_RUN, stdout="", stderr=reason)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _faults():
            # Inspect wants the end of a long output, and sandkit gives each end half of the cap.
            output = await self._sandbox.exec(
                cmd, stdin=input, cwd=cwd, env=env, user=user or None, timeout=timeout, output_cap=2 * limit
            )
            await self._environment.check_others(self._service)
        stdout = output.stdout[-limit:].decode(errors="replace")
        stderr = output.stderr[-limit:].decode(errors="replace")
        if output.outcome == "timed_out":
            raise SandboxTimeoutError(
                f"Command timed out after {timeout} seconds", stdout + stderr or None, reason="command"
            )
        if output.not_started == "no_such_user":
            raise SandboxUserUnsupportedError(stderr.strip())
        if output.not_started == "not_executable":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(success=output.success, returncode=exit_code(output), stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        files = await self._files_of(user)
        with _file_errors(file):
            await files.write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        files = await self._files_of(user)
        content = bytearray()
        with _file_errors(file):
            async with files.read_stream(file) as chunks:
                async for chunk in chunks:
                    content += chunk
                    if len(content) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else bytes(content)

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        as_user = ["--user", user] if user else []
        ports = [
            PortMapping(container_port=port, protocol="tcp", mappings=[HostMapping(host_ip=ip, host_port=host_port)])
            for (service, port), (ip, host_port) in self._environment.project.ports.items()
            if service == self._service
        ]
        command = shlex.join(["sandkit", "exec", "-it", *as_user, self._sandbox.id, "--", "bash", "-l"])
        return SandboxConnection(type="sandkit", command=command, ports=ports or None)

    async def _files_of(self, user: str | None) -> aio.Files:
        if user is None:
            return self._sandbox.files
        files = self._sandbox.files.as_user(user)
        # The root folder is always there, so this call fails only for its user. The file's call could not tell why.
        with _faults():
            try:
                await files.stat("/")
            except Error as error:
                if error.kind in ("invalid_input", "not_found", "unsupported"):
                    raise SandboxUserUnsupportedError(str(error)) from error
                raise
        return files


@contextmanager
def _faults(*, except_kinds: frozenset[str] = frozenset()) -> Iterator[None]:
    """Raises each `sandkit.Error`, other than those of `except_kinds`, as one that is no `OSError` or `ValueError`.

    Inspect hands such a built-in error to the model as the model's own mistake, and then scores the sample.
    """
    try:
        yield
    except Error as error:
        if type(error) is Error or error.kind in except_kinds:
            raise
        raise as_fault(error, Error) from error


@contextmanager
def _file_errors(file: str) -> Iterator[None]:
    if "\0" in file:
        raise ValueError("embedded null byte")
    try:
        with _faults(except_kinds=frozenset(_PATH_ERRNOS)):
            yield
    except Error as error:
        if error.kind not in _PATH_ERRNOS:
            raise
        number = _PATH_ERRNOS[error.kind]
        reason = str(error) if error.kind == "invalid_input" else os.strerror(number)
        # OSError makes the subclass that belongs to the number.
        raise OSError(number, reason, file) from error
