"""A sandbox's files."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterable, Iterable, Sequence

from .. import _native
from .._options import Data, GuestPath, HostPath
from .._results import Entry, Metadata, Transfer, WatchEvent
from .._waiting import finish
from ._handles import Stream, opening


class Files:
    """A sandbox's files, as its commands see them. A relative path starts at the work folder.

    A failure is a `sandkit.Error`, and also the matching `OSError`, such as `FileNotFoundError`.
    """

    def __init__(self, sandbox: _native.Sandbox, owner: object, user: str | None = None) -> None:
        self._native = sandbox.files(user)
        self._sandbox = sandbox
        self._owner = owner

    def as_user(self, user: str | int) -> Files:
        """The same files, with the rights of `user`."""
        return Files(self._sandbox, self._owner, str(user))

    async def read(self, path: GuestPath) -> bytes:
        """A file's content, of at most 256 MiB."""
        return await finish(self._native.read(path))

    async def read_text(self, path: GuestPath) -> str:
        """A file's content, which must be UTF-8."""
        return await finish(self._native.read_text(path))

    @opening
    async def read_stream(self, path: GuestPath) -> Stream[bytes]:
        """A file of any size, in chunks."""
        return Stream(await finish(self._native.read_stream(path)), self._owner)

    async def write(self, path: GuestPath, content: Data, *, mode: int | None = None) -> None:
        """Replaces a file's content at once, and makes any missing folders. Text is written as UTF-8."""
        await finish(self._native.write(path, content, mode))

    async def write_stream(self, path: GuestPath, chunks: Iterable[Data] | AsyncIterable[Data]) -> None:
        """Like `write`, from chunks. If they end in an exception, the file keeps its old content."""
        call, writer = self._native.write_stream(path)
        try:
            if isinstance(chunks, AsyncIterable):
                async for chunk in chunks:
                    if not await finish(writer.send(chunk)):
                        break
            else:
                for chunk in chunks:
                    if not await finish(writer.send(chunk)):
                        break
            await finish(writer.end())
        except BaseException:
            call.cancel()
            raise
        await finish(call)

    async def stat(self, path: GuestPath) -> Metadata:
        """What is at `path`. A symbolic link is not followed."""
        return await finish(self._native.stat(path))

    async def exists(self, path: GuestPath) -> bool:
        """Whether anything is at `path`."""
        return await finish(self._native.exists(path))

    async def list(self, path: GuestPath = ".") -> builtins.list[Entry]:
        """A folder's entries."""
        return await finish(self._native.entries(path))

    async def mkdir(self, path: GuestPath) -> None:
        """Makes a folder and any missing parents. It may exist already."""
        await finish(self._native.mkdir(path))

    async def rename(self, source: GuestPath, target: GuestPath) -> None:
        """Moves a file or a folder."""
        await finish(self._native.rename(source, target))

    async def remove(self, path: GuestPath) -> None:
        """Deletes a file, a link or an empty folder."""
        await finish(self._native.remove(path))

    async def remove_all(self, path: GuestPath) -> None:
        """Deletes a path with everything under it."""
        await finish(self._native.remove_all(path))

    @opening
    async def watch(self, path: GuestPath) -> Stream[WatchEvent]:
        """The changes under a folder from now on, at any depth."""
        return Stream(await finish(self._native.watch(path)), self._owner)

    async def upload_file(self, host: HostPath, guest: GuestPath) -> None:
        """Copies a file of any size into the sandbox."""
        await finish(self._native.upload_file(host, guest))

    async def upload_dir(
        self,
        host: HostPath,
        guest: GuestPath,
        *,
        exclude: str | Sequence[str] = (),
        exclude_from: HostPath | None = None,
        gitignore: bool = False,
    ) -> Transfer:
        """Merges a folder of this machine into the folder `guest`, with its modes, times and links.

        `exclude` has patterns in the syntax of `.gitignore`, and `exclude_from` is a file of such patterns.
        `gitignore` obeys the folder's own `.gitignore` files. Where they disagree, the one named first here decides.
        `.git` is copied unless it is excluded.
        """
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        return await finish(self._native.upload_dir(host, guest, patterns, exclude_from, gitignore))

    async def download_file(self, guest: GuestPath, host: HostPath) -> None:
        """Copies a file of any size out of the sandbox."""
        await finish(self._native.download_file(guest, host))

    async def download_dir(self, guest: GuestPath, host: HostPath) -> Transfer:
        """Merges a folder of the sandbox into the folder `host`, and writes nothing outside that."""
        return await finish(self._native.download_dir(guest, host))
