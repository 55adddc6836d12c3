"""What the handles share: `async with`, and streams."""

from __future__ import annotations

import codecs
import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, ParamSpec, Self, TypeVar

from .. import _native
from .._waiting import wait

T = TypeVar("T")
P = ParamSpec("P")


class Resource(ABC):
    """A handle that an `async with` block ends."""

    @abstractmethod
    async def _leave(self) -> None:
        """Ends what this handle owns."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._leave()


R = TypeVar("R", bound=Resource)


class Opening(Coroutine[Any, Any, R]):
    """A call that gives a handle. Await it, or enter it with `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, R]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, R]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> R:
        self._resource = await self._coroutine
        return self._resource

    async def __aexit__(self, *exception: object) -> None:
        await self._resource.__aexit__(*exception)


def opening(method: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Opening[R]]:
    """Lets `async with` take the call of `method`, with no `await`."""

    @functools.wraps(method)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> Opening[R]:
        return Opening(method(*arguments, **options))

    return wrapper


class Stream(Resource, Generic[T]):
    """Items that arrive over time. A wait that is cancelled loses no item."""

    def __init__(self, native: _native.Stream[T], owner: object) -> None:
        self._native = native
        # A sandbox ends when its handle is collected, so each handle that is made from it holds on to it.
        self._owner = owner
        self._interrupted_calls: deque[_native.Call[T | None]] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        item = await self._next()
        if item is None:
            raise StopAsyncIteration
        return item

    async def close(self) -> None:
        """Ends the stream."""
        self._native.close()

    async def _next(self) -> T | None:
        call = self._interrupted_calls.popleft() if self._interrupted_calls else self._native.next()
        try:
            await wait(call)
        except BaseException:
            self._interrupted_calls.append(call)
            raise
        return call.result()

    async def _leave(self) -> None:
        await self.close()


async def follow_build(
    reports: _native.Stream[bytes | str | T],
    on_log: Callable[[str], object] | None,
    on_notice: Callable[[str], object],
) -> T:
    """Passes on a build's log, which comes as bytes, and its notices, which come as text. Returns its result."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    async with Stream(reports, None) as stream:
        async for report in stream:
            if isinstance(report, str):
                on_notice(report)
            elif not isinstance(report, bytes):
                return report
            elif on_log is not None:
                on_log(decoder.decode(report))
    raise AssertionError("a build ends with its result or its error")
