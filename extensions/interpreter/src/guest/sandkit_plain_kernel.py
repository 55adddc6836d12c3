"""The plain Python kernel: runs cells with the standard library alone, and answers in the shape of Jupyter's messages."""

from __future__ import annotations

import ast
import base64
import builtins
import contextlib
import inspect
import json
import linecache
import os
import signal
import socket
import sys
import textwrap
import threading
import traceback
import types
from typing import Any

from sandkit_formats import extra_formats, show_open_figures, write_output_to_pipes

# The methods by which an object shows itself in Jupyter.
REPR_METHODS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_latex_": "text/latex",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
}
MATPLOTLIB_BACKEND = "sandkit_matplotlib"
MAGIC_HINT = "Lines that start with ! or % need ipykernel, which this image lacks.\n"


class Channel:
    """The socket to the server, which arrives as stdin."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=os.dup(0))
        self.lock = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.socket.sendall(b"\n")

    def publish(self, kind: str, **content: Any) -> None:
        line = json.dumps([kind, content]).encode() + b"\n"
        for stream in (sys.stdout, sys.stderr):
            # A cell may have closed or replaced the stream.
            with contextlib.suppress(Exception):
                stream.flush()
        # An interrupt must not cut a line short.
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with self.lock:
                self.socket.sendall(line)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)


def formats_of(value: Any) -> dict[str, Any]:
    formats = {"text/plain": repr(value), **extra_formats(value)}
    for method, mime_type in REPR_METHODS.items():
        # A format that fails must not cost the others.
        with contextlib.suppress(Exception):
            shown = getattr(type(value), method)(value)
            if isinstance(shown, (str, bytes)):
                formats[mime_type] = shown
    return {name: base64.b64encode(one).decode() if isinstance(one, bytes) else one for name, one in formats.items()}


class MatplotlibHook:
    """Chooses the backend when pyplot is first imported. The variable MPLBACKEND would reach child processes too."""

    def __init__(self, kernel: PlainPython) -> None:
        self.kernel = kernel

    def find_spec(self, name: str, _path: object, _target: object = None) -> None:
        if name == "matplotlib.pyplot":
            backend = sys.modules[MATPLOTLIB_BACKEND] = types.ModuleType(MATPLOTLIB_BACKEND)
            canvas = __import__("matplotlib.backends.backend_agg").backends.backend_agg.FigureCanvasAgg
            vars(backend).update(FigureCanvas=canvas, show=lambda *_, **__: show_open_figures(self.kernel.display))
            sys.modules["matplotlib"].rcParams["backend"] = f"module://{MATPLOTLIB_BACKEND}"


class PlainPython:
    def __init__(self) -> None:
        self.channel = Channel()
        self.pid = os.getpid()
        self.count = 0
        self.is_running = False
        self.event_loop: Any = None
        # The old `__main__` is still running, so this reference keeps it alive.
        self.bootstrap_module = sys.modules["__main__"]
        # pickle and multiprocessing look for a cell's functions in `__main__`.
        sys.modules["__main__"] = types.ModuleType("__main__")
        self.variables = vars(sys.modules["__main__"])
        vars(builtins)["display"] = self.display
        sys.meta_path.insert(0, MatplotlibHook(self))
        signal.signal(signal.SIGINT, self.on_interrupt)

    def on_interrupt(self, _number: int, _frame: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def display(self, *values: Any, raw: bool = False) -> None:
        for value in values:
            if raw and not isinstance(value, dict):
                raise TypeError("a raw display is a dict of formats by MIME type")
            self.channel.publish("display_data", data=value if raw else formats_of(value))

    def serve(self) -> None:
        for line in self.channel.socket.makefile("rb"):
            self.channel.publish("status", execution_state="busy")
            try:
                try:
                    self.is_running = True
                    self.run(**json.loads(line))
                finally:
                    self.is_running = False
            except BaseException as error:  # noqa: BLE001 - As in IPython, `sys.exit()` ends only the cell.
                self.leave_if_forked(error)
                self.report(error)
            self.leave_if_forked(None)
            self.channel.publish("status", execution_state="idle")

    def leave_if_forked(self, error: BaseException | None) -> None:
        """Ends a child of `os.fork` that has reached the end of the cell, so that only one kernel answers."""
        if os.getpid() != self.pid:
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))

    def run(self, code: str, is_silent: bool) -> None:
        if is_silent:
            exec(code, {})  # noqa: S102
            return
        self.count += 1
        self.channel.publish("execute_input", execution_count=self.count)
        try:
            value = self.evaluate_cell(textwrap.dedent(code) if code.lstrip("\r\n")[:1] in " \t" else code)
            if value is not None:
                self.variables["_"] = value
                self.channel.publish("execute_result", data=formats_of(value))
        finally:
            show_open_figures(self.display)

    def evaluate_cell(self, code: str) -> Any:
        """Returns the value of the last statement, if that is an expression with no `;` after it."""
        name = f"<cell {self.count}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        tree: Any = compile(code, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        self.evaluate(compile(tree, name, "exec", flags, dont_inherit=True))
        if last is None:
            return None
        value = self.evaluate(compile(ast.Expression(last), name, "eval", flags, dont_inherit=True))
        rest_of_line = code.encode().splitlines()[last.end_lineno - 1][last.end_col_offset :]
        return None if rest_of_line.lstrip(b") \t").startswith(b";") else value

    def evaluate(self, compiled: types.CodeType) -> Any:
        value = eval(compiled, self.variables)
        if not compiled.co_flags & inspect.CO_COROUTINE:
            return value
        self.event_loop = self.event_loop or __import__("asyncio").new_event_loop()
        task = self.event_loop.create_task(value)
        try:
            return self.event_loop.run_until_complete(task)
        finally:
            task.cancel()

    def report(self, error: BaseException) -> None:
        summary = traceback.TracebackException.from_exception(error)
        summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith("<sandkit_")]
        text = "".join(summary.format())
        if isinstance(error, SyntaxError) and (error.text or "").lstrip().startswith(("!", "%")):
            text += MAGIC_HINT
        self.channel.publish("error", ename=type(error).__name__, evalue=str(summary), traceback=[text.rstrip("\n")])


def main(request: dict[str, Any]) -> None:
    write_output_to_pipes()
    os.chdir(request["cwd"])
    PlainPython().serve()
