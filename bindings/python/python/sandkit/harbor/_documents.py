"""The compose files that go under and over a task's own, as with Harbor's Docker environment."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from harbor.constants import MAIN_SERVICE_NAME
from harbor.models.trial.paths import EnvironmentPaths

from .._harness.environment import ComposeDocument, literal

# A task's compose file may share these folders with another service, by mounting HOST_NAME_PATH at ENV_NAME_PATH.
_LOG_FOLDERS = {
    "VERIFIER_LOGS": EnvironmentPaths.verifier_dir,
    "AGENT_LOGS": EnvironmentPaths.agent_dir,
    "ARTIFACTS": EnvironmentPaths.artifacts_dir,
}


def log_variables() -> dict[str, str]:
    """The variables for the log folders. Each source is a volume, so that a task gets no folder of the host."""
    sources = {f"HOST_{name}_PATH": name.lower() for name in _LOG_FOLDERS}
    return sources | {f"ENV_{name}_PATH": str(folder) for name, folder in _LOG_FOLDERS.items()}


def defaults(main: ComposeDocument, task_files: Sequence[Path]) -> ComposeDocument:
    """What a task's files override: an idle main service with the keys `main`, and the log folders that they share."""
    text = b"".join(file.read_bytes() for file in task_files).replace(b"\0", b"")
    shared = {name.lower(): folder for name, folder in _LOG_FOLDERS.items() if f"HOST_{name}_PATH".encode() in text}
    volumes = [f"{volume}:{folder}" for volume, folder in shared.items()]
    service = {**main, "command": ["sh", "-c", "sleep infinity"], "volumes": volumes}
    return {"services": {MAIN_SERVICE_NAME: service}, "volumes": {volume: {} for volume in shared}}


def overrides(env: Mapping[str, str], mounts: Sequence[Mapping[str, object]]) -> ComposeDocument:
    """What overrides a task's files: the main service's variables, and the operator's mounts."""
    environment = {name: literal(value) for name, value in env.items()}
    volumes = [
        {key: literal(value) if isinstance(value, str) else value for key, value in mount.items()} for mount in mounts
    ]
    return {"services": {MAIN_SERVICE_NAME: {"environment": environment, "volumes": volumes}}}
