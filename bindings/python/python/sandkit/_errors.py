"""sandkit's exceptions. An error that Python has a class for is an instance of that class too."""

import errno
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._results import Output


class Error(Exception):
    """A failure of sandkit, or of a sandbox. A command that fails is a result, and not an error.

    Attributes:
        kind: What went wrong, such as `gone`, `unsupported` or `not_found`.
        fix: What to do about it, if that is known.
        path: The path in the sandbox, for a file call.
        backend: The backend's name, if the call reached one.
        end_cause: For the kind `gone`, why the sandbox ended, such as `expired`, if that is known.
        is_retry_safe: Whether the call is known to have had no effect.
        output: For the kind `command_failed`, the result on which `check` was called.
    """

    __module__ = "sandkit"

    kind: str = "other"
    fix: str | None = None
    path: str | None = None
    backend: str | None = None
    end_cause: str | None = None
    is_retry_safe: bool = False
    output: "Output | None" = None

    def __str__(self) -> str:
        # OSError would print only its errno and file name.
        return Exception.__str__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), str(self), vars(self))


class InvalidInputError(Error, ValueError):
    """An argument or an option is malformed."""


class FileError(Error, OSError):
    """A file call failed, in a way for which Python has no narrower class."""


class InvalidPathError(FileError, InvalidInputError):
    """The path is malformed, or the call makes no sense for that file."""


class NotFoundError(FileError, FileNotFoundError):
    """There is no such file, folder, process or snapshot."""


class AlreadyExistsError(FileError, FileExistsError):
    """The path or the name is taken."""


class PermissionDeniedError(FileError, PermissionError):
    """The user may not do this."""


class NotAFolderError(FileError, NotADirectoryError):
    """A folder was needed, and the path is something else."""


class IsAFolderError(FileError, IsADirectoryError):
    """A file was needed, and the path is a folder."""


class StdinClosedError(Error, BrokenPipeError):
    """The process no longer reads its input."""


class PortClosedError(Error, ConnectionRefusedError):
    """Nothing in the sandbox listens on the port."""


_CLASSES: dict[str, type[Error]] = {
    "invalid_input": InvalidInputError,
    "not_found": NotFoundError,
    "already_exists": AlreadyExistsError,
    "permission_denied": PermissionDeniedError,
    "not_a_folder": NotAFolderError,
    "is_a_folder": IsAFolderError,
    "folder_not_empty": FileError,
    "read_only": FileError,
    "storage_full": FileError,
    "stdin_closed": StdinClosedError,
    "port_closed": PortClosedError,
}
_CLASSES_WITH_A_PATH = _CLASSES | {"invalid_input": InvalidPathError, "limit_exceeded": FileError, "other": FileError}
_ERRNOS = {
    "invalid_input": errno.EINVAL,
    "not_found": errno.ENOENT,
    "already_exists": errno.EEXIST,
    "permission_denied": errno.EACCES,
    "not_a_folder": errno.ENOTDIR,
    "is_a_folder": errno.EISDIR,
    "folder_not_empty": errno.ENOTEMPTY,
    "read_only": errno.EROFS,
    "storage_full": errno.ENOSPC,
    "limit_exceeded": errno.EFBIG,
    "stdin_closed": errno.EPIPE,
    "port_closed": errno.ECONNREFUSED,
}


def make_error(
    kind: str,
    text: str,
    fix: str | None = None,
    path: str | None = None,
    backend: str | None = None,
    end_cause: str | None = None,
    is_retry_safe: bool = False,
) -> Error:
    """The exception for an error of the Rust library, whose `text` already has the fix."""
    classes = _CLASSES if path is None else _CLASSES_WITH_A_PATH
    fields = {
        "kind": kind,
        "fix": fix,
        "path": path,
        "backend": backend,
        "end_cause": end_cause,
        "is_retry_safe": is_retry_safe,
    }
    return _rebuild(classes.get(kind, Error), text, fields)


def refusal(kind: str, message: str, fix: str) -> Error:
    """An error that this package finds by itself, written as the Rust library writes its own."""
    return make_error(kind, f"{message}\n  fix: {fix}", fix)


def _rebuild(error_class: type[Error], text: str, fields: dict[str, Any]) -> Error:
    error = error_class(text)
    vars(error).update(fields)
    if isinstance(error, OSError):
        error.errno = _ERRNOS.get(error.kind, errno.EIO)
        error.strerror = os.strerror(error.errno)
        error.filename = error.path
    return error
