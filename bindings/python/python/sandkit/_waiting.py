"""Waits for the native module's calls, in an event loop or by blocking.

Each method is written once, as a coroutine in `sandkit.aio`. Under `run_blocking` such a coroutine never suspends,
because `wait` then blocks the thread instead. So the blocking API needs no event loop, and works beside one too.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Coroutine
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakKeyDictionary

from . import _native

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class _ThreadState(threading.local):
    """Not a context variable, which a task that is created in a user's callback would inherit."""

    is_blocking = False


_thread = _ThreadState()


class _LoopWaker:
    """Completes one event loop's futures as their calls end."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._native = _native.Waker()
        self._keys = count()
        self._futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._native.fileno(), self._complete_futures)

    async def wait(self, call: _native.Call[Any], future: asyncio.Future[None]) -> None:
        key = next(self._keys)
        self._futures[key] = future
        try:
            call.notify(self._native, key)
            await future
        finally:
            del self._futures[key]

    def _complete_futures(self) -> None:
        for key in self._native.take_keys():
            future = self._futures.get(key)
            if future is not None and not future.done():
                future.set_result(None)


_wakers: WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWaker] = WeakKeyDictionary()


def _let_go_of_parent() -> None:
    _wakers.clear()
    _native.release_inherited_locks()


os.register_at_fork(after_in_child=_let_go_of_parent)


async def wait(call: _native.Call[Any]) -> None:
    """Returns once `call` has ended. An interruption leaves the call running."""
    if _thread.is_blocking:
        call.wait()
        return
    # The import takes longer than a sandbox's start, which a blocking program and the command line need not pay.
    import asyncio

    loop = asyncio.get_running_loop()
    if loop not in _wakers:
        _wakers[loop] = _LoopWaker(loop)
    await _wakers[loop].wait(call, loop.create_future())


async def finish(call: _native.Call[T]) -> T:
    """The result of `call`. Ctrl-C or a task's cancellation cancels the call, which kills its command."""
    try:
        await wait(call)
    except BaseException:
        call.cancel()
        raise
    return call.result()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine of `sandkit.aio` to its end on this thread."""
    was_blocking, _thread.is_blocking = _thread.is_blocking, True
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    finally:
        _thread.is_blocking = was_blocking
    coroutine.close()
    raise TypeError("a blocking call was given something that must be awaited: use sandkit.aio")
