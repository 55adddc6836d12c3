"""The `sandkit` program, which is the same code as the one that cargo installs."""

import signal
import sys

from . import _native

# With -P, no folder named sandkit in the current one is taken for this package.
_RERUN_ARGUMENTS = ["-P", "-m", "sandkit"]


def main() -> None:
    """Runs the command line of this process, and exits with its code."""
    # The interpreter's own handler would swallow Ctrl-C, since no Python code runs until the program ends.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_program(sys.executable, _RERUN_ARGUMENTS, sys.argv[1:]))


if __name__ == "__main__":
    main()
