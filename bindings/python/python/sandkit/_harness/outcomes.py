"""Tells a command's failure, which the model may be scored on, from the sandbox's, which it must not be."""

import signal

from .._errors import Error
from .._results import Exit

CANNOT_RUN = 126
_NOT_FOUND = 127
_SIGNALLED = 128


def exit_code(exit: Exit) -> int:
    """The code that `docker exec` gives for a command that ended this way, and did not time out."""
    if exit.code is not None:
        return exit.code
    if exit.not_started is not None:
        return _NOT_FOUND if exit.not_started == "no_such_program" else CANNOT_RUN
    return _SIGNALLED + (exit.signal or signal.SIGKILL)


def as_fault(error: Error, fault_class: type[Error]) -> Error:
    """`error` as an instance of `fault_class`, since a harness decides by an exception's class whether to score."""
    fault = fault_class(str(error))
    vars(fault).update(vars(error))
    return fault
