"""The local workspace as an editor shows it: a file with unsaved changes is read and changed in its buffer."""

import hashlib
import os
import tempfile
from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

import trio
from attrs import evolve, frozen

from tercet.schema.calls import ABSENT, FileChange
from tercet.schema.messages import Attachment
from tercet.workspace import files
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.places import Places
from tercet.workspace.policy import ResolvedPath
from tercet.workspace.undo import Keep
from tercet.workspace.versions import Expected
from tercet.workspace.workspace import Content

T = TypeVar("T")

REMEMBERED_TEXTS = 1000


class Buffers(Protocol):
    async def read(self, real: str) -> str | None:
        """`None` if the editor has no text for this file."""

    async def write(self, real: str, text: str) -> None: ...


@frozen
class _Unsaved:
    real: str
    text: str

    async def apply(self, operation: Callable[[str], T]) -> tuple[T, str]:
        """Runs a file operation on a private copy, so a buffer has a file's rules. Also gives the text after it."""

        def run() -> tuple[T, str]:
            with tempfile.TemporaryDirectory(prefix="tercet-") as folder:
                with open(copy := os.path.join(folder, "buffer"), "wb") as file:
                    file.write(self.text.encode())
                result = operation(copy)
                with open(copy, "rb") as changed:
                    return result, changed.read().decode()

        return await trio.to_thread.run_sync(run)

    def keep(self, changes: list[FileChange], keep: Keep | None) -> None:
        if keep is not None:
            for change in changes:
                keep(evolve(change, path=self.real))


class EditorWorkspace(LocalWorkspace):
    """Any other file stays with the disk, where it keeps its encoding and is replaced atomically."""

    def __init__(self, disk: LocalWorkspace, buffers: Buffers) -> None:
        vars(self).update(vars(disk))
        self._disk, self._buffers = disk, buffers
        self._saved = deque[bytes](maxlen=REMEMBERED_TEXTS)
        """The texts that files have had on disk. A buffer that has one has only not been reloaded yet."""

    async def read(
        self, path: str, offset: int, limit: int, column: int = 1, keep: Keep | None = None
    ) -> str | Attachment:
        if (unsaved := await self._unsaved(path)) is None:
            return await super().read(path, offset, limit, column, keep)
        (shown, version), _ = await unsaved.apply(lambda copy: files.read(copy, path, offset, limit, column))
        unsaved.keep([version], keep)
        return shown

    async def content(self, path: str, with_text: bool) -> Content:
        if (unsaved := await self._unsaved(path)) is None:
            return await super().content(path, with_text)
        found, _ = await unsaved.apply(lambda copy: files.content_of(copy, with_text))
        return evolve(found, path=unsaved.real)

    async def write(self, path: str, content: str, expected: Expected, keep: Keep | None = None) -> str:
        if (unsaved := await self._unsaved(path)) is None:
            return await super().write(path, content, expected, keep)
        return await self._change(path, unsaved, lambda copy: files.write(copy, path, content, expected), keep)

    async def edit(
        self, path: str, old: str, new: str, replace_all: bool, expected: Expected, keep: Keep | None = None
    ) -> str:
        if (unsaved := await self._unsaved(path)) is None:
            return await super().edit(path, old, new, replace_all, expected, keep)
        return await self._change(
            path, unsaved, lambda copy: files.edit(copy, path, old, new, replace_all, expected), keep
        )

    async def _change(
        self, path: str, unsaved: _Unsaved, change: Callable[[str], tuple[str, list[FileChange]]], keep: Keep | None
    ) -> str:
        await self._at(path, lambda *_: None, "write")  # A sandbox's bounds hold for buffers too.
        (done, changes), text = await unsaved.apply(change)
        await self._buffers.write(unsaved.real, text)
        unsaved.keep(changes, keep)
        return done

    async def _unsaved(self, path: str) -> _Unsaved | None:
        def on_disk(_: Places, found: ResolvedPath) -> Content | None:
            return None if found.is_directory else files.content_of(found.real, True)

        file = await self._at(path, on_disk)
        if file is None or (file.text is None and file.version != ABSENT):
            return None
        if (saved := _digest(file.path, file.text or "")) not in self._saved:
            self._saved.append(saved)
        text = await self._buffers.read(file.path)
        if text is None or ("\ufffd" in text and "\ufffd" not in (file.text or "")):  # The editor cannot decode it.
            return None
        return None if _digest(file.path, text) in self._saved else _Unsaved(file.path, text)


def _digest(path: str, text: str) -> bytes:
    """Editors differ in the line ends that they give."""
    plain = text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    return hashlib.sha256(os.fsencode(path) + b"\0" + plain.encode()).digest()
