"""Tells a command's failure, which the model may be scored on, from the sandbox's, which it must not be."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import Error
from .._results import Exit

_CANNOT_RUN = 126
_NOT_FOUND = 127
_SIGNALLED = 128


def exit_code(exit: Exit) -> int:
    """The code that `docker exec` gives for a command that ended this way, and did not time out."""
    if exit.code is not None:
        return exit.code
    if exit.not_started is not None:
        return _NOT_FOUND if exit.not_started == "no_such_program" else _CANNOT_RUN
    return _SIGNALLED + (exit.signal or signal.SIGKILL)


@contextmanager
def faults(*, except_kinds: frozenset[str] = frozenset()) -> Iterator[None]:
    """Raises each `sandkit.Error`, other than those of `except_kinds`, as one that is no `OSError` or `ValueError`.

    A harness hands such a built-in error to the model as the model's own mistake, and then scores the sample.
    """
    try:
        yield
    except Error as error:
        if type(error) is Error or error.kind in except_kinds:
            raise
        fault = Error(str(error))
        vars(fault).update(vars(error))
        raise fault from error
