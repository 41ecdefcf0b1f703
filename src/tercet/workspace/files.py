"""Reads and changes local files. These functions block, and run in Trio's threads.

`real` is a resolved path, and `shown` is what the model called it.
"""

import base64
import contextlib
import difflib
import errno
import io
import itertools
import os
import stat
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator

import trio

from tercet.schema import attachments
from tercet.schema.calls import FileChange
from tercet.schema.json import valid_text
from tercet.schema.messages import Attachment
from tercet.workspace import undo
from tercet.workspace.pages import LONE_LINE_CHARACTERS, MAX_LINES, page
from tercet.workspace.replace import replace, with_line_end
from tercet.workspace.syncing import sync_directories_above, sync_directory
from tercet.workspace.text import (
    SNIFF_BYTES,
    NotText,
    check_regular,
    encoding_of,
    open_regular,
    open_text,
    pieces,
)
from tercet.workspace.workspace import WorkspaceError

MAX_EDIT_BYTES = 16 * 1024 * 1024
MAX_COMPARED_NAMES = 5000
MAX_DIRECTORY_ENTRIES = 100_000

# Shared by every workspace, since two of them can reach one file.
_LOCKS = tuple(threading.Lock() for _ in range(64))


def read(
    real: str, shown: str, offset: int, limit: int, column: int, beside: str
) -> tuple[str | Attachment, FileChange | None]:
    """With a text comes the version that was read, as a change that changes nothing."""
    if os.path.isdir(real):
        with os.scandir(real) as entries:
            listed = itertools.islice(entries, MAX_DIRECTORY_ENTRIES + 1)
            # The entry's own `is_dir` raises for a link that loops.
            names = [each.name + "/" * os.path.isdir(each) for each in listed]
        if len(names) > MAX_DIRECTORY_ENTRIES:
            raise WorkspaceError(f"{shown} has more than {MAX_DIRECTORY_ENTRIES:,} entries: use glob.")
        return page(sorted(names), offset, limit, beside=beside), None
    if found := _attachment(real, shown):
        return found, None
    version = undo.digest(_content_of(real))
    with open_text(real) as file:
        text = page(_lines(file, column), offset, limit, column, beside)
    if "\ufffd" in text:
        text = f"{text}\n[\ufffd may stand for bytes that are not valid {file.encoding}. An edit cannot match them.]"
    is_glimpse = offset > 1 or column > 1 or (limit < MAX_LINES and "[More follows" in text[-200:])
    return text, FileChange(real, undo.GLIMPSED if is_glimpse else version, version)


def write(real: str, shown: str, content: str, seen: str | None) -> tuple[str, FileChange]:
    """A text file that is replaced keeps its encoding, and its CRLF line ends if the content has only LF."""
    if shown.endswith("/"):
        raise WorkspaceError(f"{shown} names a directory: give the path of a file.")
    with _lock_for(real):
        try:
            before = os.stat(real)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(real), exist_ok=True)
            _install(real, content.encode(), None)
            sync_directories_above(os.path.dirname(real))
            return f"Created {shown}.", undo.change_of(real, None, content.encode())
        check_regular(before)
        earlier = _content_of(real)
        if seen not in (None, undo.digest(earlier)) and earlier != content.encode():
            raise WorkspaceError(
                f"{shown} was not written: someone else, or a command, has changed it since you last saw it, "
                "and this would discard that. Read it again, from its start."
            )
        mark, encoding, has_crlf = _style_of(real)
        if has_crlf and "\r" not in content:
            content = with_line_end(content, "\r\n")
        _install(real, data := mark + (content.removeprefix("\ufeff") if mark else content).encode(encoding), before)
    note = ", keeping its CRLF line ends" if has_crlf and "\r\n" in content else ""
    return f"Replaced {shown}{note}.{_of_links(before)}", undo.change_of(real, earlier, data)


def edit(real: str, shown: str, old: str, new: str, replace_all: bool) -> tuple[str, FileChange]:
    with _lock_for(real):
        with open_regular(real) as file:
            before = os.fstat(file.fileno())
            earlier = file.read(MAX_EDIT_BYTES + 1)
        try:
            data, count = _edited(earlier, old, new, replace_all)
        except WorkspaceError as error:
            raise WorkspaceError(f"{shown} is unchanged: {error}") from None
        _install(real, data, before)
    text = f"Edited {shown}: {count:,} replacement{'s' * (count != 1)}.{_of_links(before)}"
    return text, undo.change_of(real, earlier, data)


def restore(real: str, wanted: FileChange, known: Collection[str]) -> None:
    """Makes a file as it was before `wanted`, if its digest is one of those `known`."""
    with _lock_for(real):
        if os.path.realpath(real) != real:
            raise WorkspaceError("a link has taken its place")
        status = os.stat(real) if os.path.exists(real) else None
        if (found := undo.digest(_content_of(real) if status else None)) == wanted.before:
            return
        if found not in known or status is None:
            raise WorkspaceError("someone else has changed it since" if status else "someone else has deleted it")
        if wanted.before == undo.ABSENT:
            os.unlink(real)
            sync_directory(os.path.dirname(real))
        elif wanted.content is None or undo.digest(content := undo.unpack(wanted.content)) != wanted.before:
            raise WorkspaceError("its earlier content was not kept")
        else:
            _install(real, content, status)


def near_names(real: str) -> list[str]:
    """Paths that exist, and that differ little from one that does not, in the first name that is wrong."""

    def plain(name: str) -> str:
        letters = unicodedata.normalize("NFKD", name).casefold()
        return "".join(each for each in letters if each.isalnum()) or name

    folder, name = os.path.split(real)
    while not os.path.exists(folder):
        folder, name = os.path.split(folder)
    rest, found = real[len(os.path.join(folder, name)) :], defaultdict[str, list[str]](list)
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, MAX_COMPARED_NAMES):
            found[plain(entry.name)].append(entry.path)
    close = [path for each in difflib.get_close_matches(plain(name)[:200], found, 3, 0.8) for path in found[each]]
    return [path + rest if os.path.exists(path + rest) else path for path in close[:3]]


def _attachment(real: str, shown: str) -> Attachment | None:
    with open_regular(real) as file:
        if (kind := attachments.media_type_of(start := file.read(16))) is None:
            return None
        most = (attachments.MAX_CHARACTERS if kind == attachments.PDF else attachments.MAX_IMAGE_CHARACTERS) // 4 * 3
        if len(content := start + file.read(most)) > most:
            raise WorkspaceError(f"{shown} is too large to show, at more than {most:,} bytes: make a smaller copy.")
    return attachments.attachment(kind, base64.b64encode(content).decode(), valid_text(os.path.basename(shown)))


def _lines(file: io.TextIOWrapper, column: int) -> Iterator[str]:
    """As much of each line, from `column` on, as a page can show and a character more."""
    for number, of_line in itertools.groupby(pieces(file), key=lambda each: each[0]):
        line, skip = "", column - 1
        for index, (_, piece) in enumerate(of_line):
            if index or number % 1024 == 0:
                trio.from_thread.check_cancelled()
            line, skip = line + piece[skip : skip + LONE_LINE_CHARACTERS + 1], max(skip - len(piece), 0)
            if len(line) > LONE_LINE_CHARACTERS:
                break
        yield line


def _of_links(status: os.stat_result) -> str:
    return " It had other hard links, which keep the old content." * (status.st_nlink > 1)


def _edited(data: bytes, old: str, new: str, replace_all: bool) -> tuple[bytes, int]:
    mark, encoding = encoding_of(data)
    if len(data) > MAX_EDIT_BYTES:
        raise WorkspaceError(f"it is too large to edit, at more than {MAX_EDIT_BYTES >> 20} MiB. Use the shell.")
    body = data[len(mark) :]
    try:
        text = body.decode(encoding)
    except UnicodeDecodeError:
        # Every other byte is carried over, but there is no telling how such a file would spell `é`.
        if encoding != "utf-8" or not (old + new).isascii():
            raise WorkspaceError(f"it is not valid {encoding}. Keep old and new to ASCII, or convert it.") from None
        text = body.decode(encoding, "surrogateescape")
    if mark:
        old, new = old.removeprefix("\ufeff") or old, new.removeprefix("\ufeff")
    text, count = replace(text, old, new, replace_all)
    return mark + text.encode(encoding, "surrogateescape"), count


def _content_of(real: str) -> bytes:
    with open_regular(real) as file:
        return file.read(undo.MAX_BYTES + 1)


def _style_of(real: str) -> tuple[bytes, str, bool]:
    """A file's byte-order mark, its encoding, and whether its first lines all end in CRLF."""
    with open_regular(real) as file:
        start = file.read(SNIFF_BYTES)
    try:
        mark, encoding = encoding_of(start)
    except NotText:
        return b"", "utf-8", False
    text = start.decode(encoding, "replace")
    return mark, encoding, 0 < text.count("\r\n") == text.count("\n")


def _lock_for(real: str) -> threading.Lock:
    return _LOCKS[hash(real.casefold()) % len(_LOCKS)]


def _install(real: str, data: bytes, before: os.stat_result | None) -> None:
    """Puts `data` at `real` in one step, durably, with the mode and owner of the file that was there."""
    if before is not None and not os.access(real, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only")
    folder = os.path.dirname(real)
    temporary = os.path.join(folder, f".tercet-{os.urandom(8).hex()}.tmp")
    try:
        mode = 0o666 if before is None else 0o600
        with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.write(data)
            file.flush()
            if before is not None:
                with contextlib.suppress(OSError):
                    os.fchown(file.fileno(), before.st_uid if os.geteuid() == 0 else -1, before.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            os.fsync(file.fileno())
        if before is not None and _version(os.stat(real)) != _version(before):
            raise OSError(errno.EBUSY, "Another program changed the file meanwhile. Read it and try again")
        trio.from_thread.check_cancelled()
        os.replace(temporary, real)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    sync_directory(folder)


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
