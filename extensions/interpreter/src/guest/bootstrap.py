"""Loads sandkit's modules from the loader's request, and runs the last. No code is written to the sandbox's disk."""

from __future__ import annotations

import sys
import types
from typing import Any


def run(request: dict[str, Any]) -> None:
    for name, source in request["modules"]:
        module = sys.modules[name] = types.ModuleType(name)
        exec(compile(source, f"<{name}>", "exec", dont_inherit=True), vars(module))  # noqa: S102
    module.main(request)


run(globals()["request"])
