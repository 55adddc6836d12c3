"""Starts a context's kernel and server, unless they already run, and tells the host on stdout where they are."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import resource
import signal
import stat
import sys
import time
from typing import Any

import sandkit_kernelspec
from sandkit_bash import BashKernel
from sandkit_jupyter import JupyterKernel
from sandkit_kernel import Kernel, LaunchError, to_line
from sandkit_plain import PlainKernel
from sandkit_server import Server

VERSION = 1
# Bytes of the lock file. The first is locked during a launch, and the second for as long as the server lives.
LAUNCH_BYTE = 0
SERVER_BYTE = 1


def make_private_folder(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise LaunchError("permission_denied", f"{path} is not a private folder of this user", "remove it")


def read_descriptor(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except FileNotFoundError:
        return None


def start_kernel(request: dict[str, Any], options: dict[str, Any], stem: str) -> Kernel:
    wanted, cwd, env = options["kernel"], options["cwd"], {**os.environ, **options["env"]}
    if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
        raise LaunchError("invalid_input", f"the context's folder {cwd} cannot be entered", "make the folder first")
    specs = sandkit_kernelspec.installed(env)
    spec = sandkit_kernelspec.choose(specs, wanted)
    if spec is None and wanted == "python":
        return PlainKernel(request, cwd, env)
    if spec is None:
        languages = ", ".join(sorted({"python", *(one["language"] or name for name, one in specs.items())}))
        message = f"the image has no Jupyter kernel for `{wanted}`"
        raise LaunchError("unsupported", message, f"install one, or use one of: {languages}")
    if "damage" in spec:
        raise LaunchError("not_ready", f"cannot read {spec['damage']}", "install the kernel again")
    if spec["language"] == "bash":
        return BashKernel(spec, stem, cwd, env)
    if spec["language"] != "python":
        return JupyterKernel(spec, f"{stem}.connection", cwd, env)
    if not os.path.isdir(os.path.expanduser("~/.ipython")):
        # The home is often the work folder, in which IPython's new files would count as the user's changes.
        env = {"IPYTHONDIR": f"{request['folder']}/ipython", **env}
    # The kernel enters `cwd` only after its imports, which a file there could shadow.
    kernel = JupyterKernel(spec, f"{stem}.connection", "/", env)
    setup = {"modules": request["ipython_modules"], "cwd": cwd}
    kernel.prepare(f"exec({request['bootstrap']!r}, {{'request': {setup!r}}})")
    return kernel


def launch(request: dict[str, Any]) -> tuple[dict[str, Any], Server | None]:
    """The context's descriptor, and its server unless another process is that already."""
    make_private_folder(request["folder"])
    stem = f"{request['folder']}/{request['id']}"
    lock = os.open(f"{stem}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.lockf(lock, fcntl.LOCK_EX, 1, LAUNCH_BYTE)
    earlier = read_descriptor(f"{stem}.json")
    options = earlier or request["options"]
    if options is None:
        raise LaunchError("not_found", f"the context {request['id']} has been closed", "create another")
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, SERVER_BYTE)
    except (BlockingIOError, PermissionError):
        if earlier:
            return earlier, None
        message = f"the context {request['id']} runs, but its description has been deleted"
        raise LaunchError("in_use", message, "create another context") from None
    kernel = start_kernel(request, options, stem)
    # What a kernel prints as it starts belongs to no cell.
    kernel.read_pipes()
    server = Server(kernel, has_lost_state=bool(earlier) and not request["is_restart"])
    descriptor = {
        "created_at": time.time(),
        **options,
        "version": VERSION,
        "id": request["id"],
        "language": kernel.language,
        "is_jupyter": isinstance(kernel, JupyterKernel),
        "port": server.listener.getsockname()[1],
        "token": server.token,
        "process": request["process"],
    }
    with open(f"{stem}.partial", "wb") as file:
        file.write(to_line(descriptor))
    os.replace(f"{stem}.partial", f"{stem}.json")
    fcntl.lockf(lock, fcntl.LOCK_UN, 1, LAUNCH_BYTE)
    return descriptor, server


def reply(message: dict[str, Any]) -> None:
    sys.stdout.buffer.write(to_line(message))
    sys.stdout.flush()


def exit_like(status: int) -> None:
    """Ends as the kernel did, so that the host reads the kernel's fate off this command's outcome."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def main(request: dict[str, Any]) -> None:
    try:
        descriptor, server = launch(request)
    except LaunchError as error:
        reply(error.reply)
        return
    except OSError as error:
        reply(LaunchError("not_ready", f"the context did not start: {error}", "").reply)
        return
    reply({"type": "ready", "descriptor": descriptor})
    if server:
        server.run()
        exit_like(server.kernel.process.returncode)
