"""Runs once in ipykernel, and makes it behave as the plain kernel does where a notebook's habits would lose something."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Any

from sandkit_formats import extra_formats, show_open_figures, write_output_to_pipes


def stop_capturing_output() -> None:
    """ipykernel forwards child processes' output from a thread, which may still be behind when the cell has ended."""
    for descriptor, stream in [(1, sys.stdout), (2, sys.stderr)]:
        # ipykernel's stream has a descriptor only while it captures, and that one is the original.
        with contextlib.suppress(OSError):
            os.dup2(stream.fileno(), descriptor)
    write_output_to_pipes()


def add_formats(shell: Any) -> None:
    own_format = shell.display_formatter.format

    def format_with_extras(value: Any, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        formats, metadata = own_format(value, *args, **kwargs)
        # An object that has displayed itself has no formats.
        if formats:
            formats = {**extra_formats(value, has_png="image/png" in formats), **formats}
        return formats, metadata

    shell.display_formatter.format = format_with_extras


def print_page(_shell: object, data: Any, *_: object, **__: object) -> None:
    print(re.sub(r"\x1b\[[0-9;]*m", "", data["text/plain"] if isinstance(data, dict) else data))


def show_figures_of_agg(_result: object) -> None:
    """After `matplotlib.use("Agg")`, which scripts often call, a notebook would show no chart."""
    if "matplotlib.pyplot" in sys.modules and sys.modules["matplotlib"].get_backend().lower() == "agg":
        show_open_figures(sys.modules["IPython.display"].display)


def main(request: dict[str, Any]) -> None:
    os.chdir(request["cwd"])
    stop_capturing_output()
    __import__("IPython.display")
    shell = sys.modules["IPython"].get_ipython()
    add_formats(shell)
    shell.events.register("post_run_cell", show_figures_of_agg)
    # The answer to `name?` is meant for a pager, and would not be published.
    shell.set_hook("show_in_pager", print_page, 10)
    # IPython's own `exit` lets the rest of the cell run.
    for names in (shell.user_ns, shell.user_ns_hidden):
        names.update(exit=sys.exit, quit=sys.exit)
    # The history stays in memory. On disk, it would change a file with each cell.
    shell.history_manager.db_cache_size = sys.maxsize
