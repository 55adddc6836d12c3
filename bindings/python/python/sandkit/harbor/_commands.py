"""Gives a command's output as Harbor wants it."""

import asyncio

from harbor.environments.base import ExecResult, OutputCallback, OutputStream

from .. import aio
from .._harness.outcomes import exit_code
from .._results import Exit, Stderr, Stdout

# An agent's command can print without end, so each stream's result has only this much of its end.
_MAX_OUTPUT_BYTES = 256 << 20
# A line that grows beyond this goes to the callback in pieces.
_MAX_LINE_BYTES = 1 << 20


class _Collector:
    """Keeps one stream of a command, and hands each of its lines to a callback."""

    def __init__(self, name: OutputStream, on_line: OutputCallback | None) -> None:
        self._name = name
        self._on_line = on_line
        self._kept = bytearray()
        self._dropped = 0
        self._unfinished_line = bytearray()

    async def add(self, data: bytes) -> None:
        self._kept += data
        excess = max(0, len(self._kept) - _MAX_OUTPUT_BYTES)
        del self._kept[:excess]
        self._dropped += excess
        if self._on_line is None:
            return
        *line_ends, rest = data.split(b"\n")
        for line_end in line_ends:
            self._unfinished_line += line_end + b"\n"
            await self._flush()
        self._unfinished_line += rest
        if len(self._unfinished_line) > _MAX_LINE_BYTES:
            await self._flush()

    async def end(self) -> str:
        await self._flush()
        remark = f"[sandkit dropped the first {self._dropped} bytes]\n" if self._dropped else ""
        return remark + self._kept.decode(errors="replace")

    async def _flush(self) -> None:
        if self._on_line is not None and self._unfinished_line:
            await self._on_line(self._unfinished_line.decode(errors="replace"), self._name)
        self._unfinished_line.clear()


async def follow(process: aio.Process, on_line: OutputCallback | None, timeout: int | None) -> ExecResult:
    """The result of `process`. A timeout raises the `RuntimeError` that Harbor's Docker environment does.

    As there, neither a timeout nor a cancellation kills anything, since the verifier may need the agent's servers.
    """
    try:
        return await asyncio.wait_for(_collect(process, on_line), timeout)
    except TimeoutError:
        raise RuntimeError(f"Command timed out after {timeout} seconds") from None


async def _collect(process: aio.Process, on_line: OutputCallback | None) -> ExecResult:
    stdout, stderr = _Collector("stdout", on_line), _Collector("stderr", on_line)
    async with process.output() as events:
        async for event in events:
            match event:
                case Stdout(data):
                    await stdout.add(data)
                case Stderr(data):
                    await stderr.add(data)
                case Exit():
                    return ExecResult(
                        stdout=await stdout.end(), stderr=await stderr.end(), return_code=exit_code(event)
                    )
    raise AssertionError("a command's stream ends with its exit or an error")
