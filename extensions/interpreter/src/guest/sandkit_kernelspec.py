"""Finds the image's Jupyter kernels, in the folders where Jupyter looks for them."""

from __future__ import annotations

import glob
import json
import os
import site
import sys
from typing import Any


def data_folders(env: dict[str, str]) -> list[str]:
    """In order of precedence."""
    user_data = env.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    user = [env.get("JUPYTER_DATA_DIR") or f"{user_data}/jupyter", f"{site.getuserbase()}/share/jupyter"]
    environment = [f"{sys.prefix}/share/jupyter"] if sys.prefix != "/usr" else []
    is_virtual = sys.prefix != sys.base_prefix
    named = [folder for folder in env.get("JUPYTER_PATH", "").split(":") if folder]
    system = ["/usr/local/share/jupyter", "/usr/share/jupyter"]
    return named + (environment + user if is_virtual else user + environment) + system


def installed(env: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Each kernel's `kernel.json` by the kernel's name, with `language` in lower case and `resource_dir` added."""
    specs: dict[str, dict[str, Any]] = {}
    for data_folder in data_folders(env):
        for path in sorted(glob.glob(f"{glob.escape(data_folder)}/kernels/*/kernel.json")):
            folder = os.path.dirname(path)
            try:
                with open(path, "rb") as file:
                    spec = json.load(file)
                spec.update(language=spec.get("language", "").lower(), resource_dir=folder)
            except (OSError, ValueError, AttributeError) as error:
                # One damaged kernel must not hide the others.
                spec = {"language": "", "damage": f"{path}: {error}"}
            specs.setdefault(os.path.basename(folder).lower(), spec)
    return specs


def choose(specs: dict[str, dict[str, Any]], wanted: str) -> dict[str, Any] | None:
    """The kernel that is named `wanted`, or else the first for that language."""
    named = specs.get("python3" if wanted == "python" else wanted)
    return named or next((spec for spec in specs.values() if spec["language"] == wanted), None)
