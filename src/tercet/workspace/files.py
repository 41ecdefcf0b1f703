"""Reads and changes local files. These functions block, and run in Trio's threads.

`real` is a resolved path, and `shown` is what the model called it.
"""

import base64
import contextlib
import errno
import io
import itertools
import os
import stat
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

import trio

from tercet.schema import attachments
from tercet.schema.calls import ABSENT, GLIMPSED, FileChange
from tercet.schema.decoding import Form, NotText, decode
from tercet.schema.json import valid_text
from tercet.schema.messages import Attachment
from tercet.syncing import sync_directories_above, sync_directory
from tercet.workspace import undo
from tercet.workspace.pages import LONE_LINE_CHARACTERS, MAX_LINES, page
from tercet.workspace.replace import replace, with_line_ends_of
from tercet.workspace.text import MAX_BYTES, open_folder, open_regular, open_text, pieces, start_of
from tercet.workspace.versions import Expected, digest, snapshot
from tercet.workspace.workspace import Content, WorkspaceError

MAX_COMPARED_NAMES = 5000
MAX_DIRECTORY_ENTRIES = 100_000

# Shared by every workspace, since two of them can reach one file.
_LOCKS = tuple(threading.Lock() for _ in range(64))


def listing(real: str, shown: str, offset: int, limit: int, is_listed: Callable[[str], bool]) -> str:
    with os.scandir(real) as entries:
        found = list(itertools.islice(entries, MAX_DIRECTORY_ENTRIES + 1))
    if len(found) > MAX_DIRECTORY_ENTRIES:
        raise WorkspaceError(f"{shown} has more than {MAX_DIRECTORY_ENTRIES:,} entries: use glob.")
    # The entry's own `is_dir` raises for a link that loops.
    return page(sorted(each.name + "/" * os.path.isdir(each) for each in found if is_listed(each.path)), offset, limit)


def read(real: str, shown: str, offset: int, limit: int, column: int) -> tuple[str | Attachment, FileChange]:
    """With it comes the version that was read, as a change that changes nothing."""
    version, _ = snapshot(real)
    if found := _attachment(real, shown):
        return found, FileChange(real, version, version)
    with open_text(real) as file:
        text = page(_lines(file, column), offset, limit, column)
    is_glimpse = offset > 1 or column > 1 or (limit < MAX_LINES and "[More follows" in text[-200:])
    return text, FileChange(real, GLIMPSED if is_glimpse else version, version)


def content_of(real: str, with_text: bool) -> Content:
    version, data = snapshot(real)
    with contextlib.suppress(NotText):
        if with_text and data is not None:
            return Content(real, version, decode(data)[0])
    return Content(real, version)


def write(real: str, shown: str, content: str, expected: Expected) -> tuple[str, list[FileChange]]:
    """A text file that is replaced keeps its encoding, and its line ends if the content has only LF."""
    if shown.endswith("/"):
        raise WorkspaceError(f"{shown} names a directory: give the path of a file.")
    with _lock_for(real):
        status = _status(real)
        version, earlier = snapshot(real)
        text, form = _text_of(real) if status else ("", Form())
        if "\r" not in content:
            content = with_line_ends_of(text, content)
        try:
            data = _encoded(content, form)
            if data != earlier and (objection := expected.objection(version)):
                raise WorkspaceError(objection)
        except WorkspaceError as error:
            raise WorkspaceError(f"{shown} was not written: {error}") from None
        _install(real, data, status)
        after = digest(data) if len(data) <= MAX_BYTES else snapshot(real)[0]
    change = undo.change_of(real, version, earlier, after)
    if status is None:
        return f"Created {shown}.", [change]
    note = ", keeping its CRLF line ends" if "\r\n" in text and "\r\n" in content else ""
    # The model knows the whole of what it has written, as if it had read it.
    return f"Replaced {shown}{note}.{_of_links(status)}", [change, FileChange(real, after, after)]


def edit(
    real: str, shown: str, old: str, new: str, replace_all: bool, expected: Expected
) -> tuple[str, list[FileChange]]:
    with _lock_for(real):
        status = os.stat(real)
        version, earlier = snapshot(real)
        try:
            if objection := expected.objection(version):
                raise WorkspaceError(objection)
            data, count = _edited(earlier, old, new, replace_all)
        except WorkspaceError as error:
            raise WorkspaceError(f"{shown} is unchanged: {error}") from None
        _install(real, data, status)
    text = f"Edited {shown}: {count:,} replacement{'s' * (count != 1)}.{_of_links(status)}"
    return text, [undo.change_of(real, version, earlier, digest(data))]


def restore(real: str, wanted: FileChange, known: Collection[str]) -> bool:
    """Makes a file as it was before `wanted`, if its version is one of those `known`. Says whether it had to."""
    with _lock_for(real):
        if os.path.realpath(real) != real:
            raise WorkspaceError("a link has taken its place")
        status = _status(real)
        if (found := snapshot(real)[0]) == wanted.before:
            return False
        if found not in known:
            raise WorkspaceError("someone else has changed it since" if status else "someone else has deleted it")
        if wanted.before == ABSENT:
            os.unlink(real)
            sync_directory(os.path.dirname(real))
        elif wanted.content is None or digest(content := undo.unpack(wanted.content)) != wanted.before:
            raise WorkspaceError("its earlier content was not kept")
        else:
            _install(real, content, status)
        return True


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
    import difflib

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


def _edited(data: bytes | None, old: str, new: str, replace_all: bool) -> tuple[bytes, int]:
    if data is None:
        raise WorkspaceError(f"it is too large to edit, at more than {MAX_BYTES >> 20} MiB. Use the shell.")
    text, form = decode(data)
    if form.has_mark:
        old, new = old.removeprefix("\ufeff") or old, new.removeprefix("\ufeff")
    text, count = replace(text, old, new, replace_all)
    return _encoded(text, form), count


def _encoded(text: str, form: Form) -> bytes:
    try:
        return form.encode(text)
    except UnicodeEncodeError as error:
        lacking = error.object[error.start]
        raise WorkspaceError(
            f"it is in {form.encoding}, which has no {lacking!r}. Do without, or convert it."
        ) from None


def _status(real: str) -> os.stat_result | None:
    try:
        return os.stat(real)
    except FileNotFoundError:
        return None


def _text_of(real: str) -> tuple[str, Form]:
    try:
        with open_regular(real) as file:
            return start_of(file)
    except NotText:
        return "", Form()


def _lock_for(real: str) -> threading.Lock:
    return _LOCKS[hash(real.casefold()) % len(_LOCKS)]


def _install(real: str, data: bytes, before: os.stat_result | None) -> None:
    """Puts `data` at `real` in one step, durably, with the mode and owner of the file that was there."""
    if before is not None and not os.access(real, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only")
    folder, name = os.path.split(real)
    temporary, mode = f".tercet-{os.urandom(8).hex()}.tmp", 0o666 if before is None else 0o600
    with open_folder(folder, create=before is None) as at:
        try:
            with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, mode, dir_fd=at)) as file:
                file.write(data)
                file.flush()
                if before is not None:
                    with contextlib.suppress(OSError):
                        os.fchown(file.fileno(), before.st_uid if os.geteuid() == 0 else -1, before.st_gid)
                    os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
                os.fsync(file.fileno())
            if _version(_status(real)) != _version(before):
                raise OSError(errno.EBUSY, "Another program changed the file meanwhile. Read it and try again")
            trio.from_thread.check_cancelled()
            os.replace(temporary, name, src_dir_fd=at, dst_dir_fd=at)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary, dir_fd=at)
            raise
    sync_directory(folder)
    if before is None:
        sync_directories_above(folder)


def _version(status: os.stat_result | None) -> tuple[int, int, int] | None:
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)
