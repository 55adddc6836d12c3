"""Derives a blocking handle's members from those in `sandkit.aio`, with their signatures and docstrings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, Never, ParamSpec, Self, TypeVar, cast, overload

from ._waiting import run_blocking
from .aio._handles import Resource

Handle_co = TypeVar("Handle_co", covariant=True)
Closable = TypeVar("Closable", bound=Resource)
H = TypeVar("H")
P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")


class Mirror(Generic[Handle_co]):
    """The blocking form of a handle of `sandkit.aio`."""

    def __init__(self, handle: Handle_co) -> None:
        self._aio = handle

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__module__ = "sandkit"

    def __repr__(self) -> str:
        return repr(self._aio)


class ResourceMirror(Mirror[Closable]):
    """A handle that a `with` block ends."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(self._aio.__aexit__(*exception))


@overload
def blocking(method: Callable[Concatenate[H, P], Coroutine[Any, Any, R]]) -> Callable[Concatenate[Mirror[H], P], R]: ...


@overload
def blocking(
    method: Callable[Concatenate[H, P], Coroutine[Any, Any, R]], wrap: Callable[[R], W]
) -> Callable[Concatenate[Mirror[H], P], W]: ...


def blocking(method: Callable[..., Any], wrap: Callable[[Any], Any] = lambda result: result) -> Callable[..., Any]:
    """The blocking form of a coroutine method. `wrap` turns a handle that it returns into a blocking one."""
    return forwarded(method, lambda coroutine: wrap(run_blocking(coroutine)))


def forwarded(method: Callable[Concatenate[H, P], R], wrap: Callable[[R], W]) -> Callable[Concatenate[Mirror[H], P], W]:
    """A method that calls `method` on the mirrored handle, and gives what `wrap` makes of its result."""

    @functools.wraps(method)
    def wrapper(self: Mirror[H], /, *arguments: P.args, **options: P.kwargs) -> W:
        return wrap(method(self._aio, *arguments, **options))

    return wrapper


class Attribute(Generic[R]):
    """A read-only attribute that gives the mirrored handle's property of the same name."""

    def __init__(self, original: object) -> None:
        self.__doc__ = original.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, mirror: Mirror[Any] | None, owner: type | None = None) -> R:
        return cast(R, self if mirror is None else getattr(mirror._aio, self._name))

    def __set__(self, mirror: Mirror[Any], value: Never) -> None:
        raise AttributeError(f"`{self._name}` cannot be set")
