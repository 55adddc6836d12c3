"""Keeps Harbor from grading a trial whose sandbox has failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import Error, FileError
from .._harness.outcomes import as_fault

# The kinds of `FileError` that count as the sandbox's fault, and not as the path's.
_FAULTS_OF_FILE_CALLS = ("storage_full", "other")


class RuntimeRequestError(Error):
    """A fault of a sandbox. Harbor goes by an exception's name, and does not grade a trial that has this one."""


class Faults:
    """One environment's faults."""

    def __init__(self) -> None:
        self.first: Error | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises each `sandkit.Error` as a fault, and remembers the first."""
        try:
            yield
        except Error as error:
            fault = as_fault(error, RuntimeRequestError)
            self.first = self.first or fault
            raise fault from error

    @contextmanager
    def watching_files(self) -> Iterator[None]:
        """Like `watching`, but an error that a path causes, such as a missing artifact, is a plain `OSError`."""
        with self.watching():
            try:
                yield
            except FileError as error:
                if error.kind in _FAULTS_OF_FILE_CALLS:
                    raise
                raise OSError(error.errno, str(error)) from error

    def raise_first(self) -> None:
        """Raises the first fault again, since Harbor passes over one that it meets while it collects artifacts."""
        fault, self.first = self.first, None
        if fault is not None:
            raise fault
