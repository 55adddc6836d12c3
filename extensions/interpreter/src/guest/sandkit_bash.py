"""Adapts bash_kernel, which types each cell on a terminal.

There a tab would start a completion, `!` would expand the history, and an unclosed quote would swallow the cell. So each
cell goes into a file, which the shell reads.
"""

from __future__ import annotations

import os
import shlex
from typing import Any

from sandkit_jupyter import JupyterKernel
from sandkit_kernel import IDLE, Message


class BashKernel(JupyterKernel):
    def __init__(self, spec: dict[str, Any], stem: str, cwd: str, env: dict[str, str]) -> None:
        self.cell_file = f"{stem}.cell"
        self.was_interrupted = False
        super().__init__(spec, f"{stem}.connection", "/", env)
        self.prepare(f"cd {shlex.quote(cwd)}")

    def execute(self, code: str, *, is_silent: bool) -> None:
        with open(self.cell_file, "w", encoding="utf-8", errors="replace") as file:
            file.write(code + "\n")
        self.was_interrupted = False
        path = shlex.quote(self.cell_file)
        # Emptying the file shows that the shell has outlived the cell.
        line = f"source {path} </dev/null; _sandkit_status=$?; : >|{path}; (exit $_sandkit_status)"
        super().execute(line, is_silent=is_silent)

    def interrupt(self, *, is_repeat: bool) -> None:
        self.was_interrupted = True
        super().interrupt(is_repeat=is_repeat)

    def read_channel(self) -> list[Message]:
        messages = super().read_channel()
        for message in messages:
            if message.kind == "error" and not message.content.get("ename"):
                message.content["ename"] = "ExitStatus"
        if IDLE in messages and not self.was_interrupted and self.has_shell_ended():
            # bash_kernel would go on with a new shell, and report success.
            self.kill()
            messages.remove(IDLE)
        return messages

    def has_shell_ended(self) -> bool:
        return os.path.exists(self.cell_file) and os.path.getsize(self.cell_file) > 0
