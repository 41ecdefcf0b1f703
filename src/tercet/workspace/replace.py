"""Replaces text whatever its line ends are, and leaves the line ends as they were."""

import bisect
import re
import unicodedata

from tercet.workspace.workspace import WorkspaceError

_MAX_REPLACEMENTS = 100_000
_MAX_RESULT_CHARACTERS = 64 * 1024 * 1024
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_LINE_END = re.compile(r"\r\n|\r|\n")


def replace(text: str, old: str, new: str, replace_all: bool) -> tuple[str, int]:
    """The new text and the number of replacements. Any line end in `old` matches any in `text`."""
    plain, old, new = (with_line_end(each, "\n") for each in (text, old, new))
    if old == new:
        raise WorkspaceError("old and new are the same, so there is nothing to change")
    starts = _find(plain, old, replace_all)
    if len(plain) + len(starts) * (len(new) - len(old)) > _MAX_RESULT_CHARACTERS:
        raise WorkspaceError("the result would be too large")
    # Where each CRLF is in `plain`. Each makes what follows it one character later in `text`.
    pairs = [found.start() - before for before, found in enumerate(re.finditer("\r\n", text))]
    old_lines, new_lines = old.split("\n"), new.split("\n")
    result = []
    done = 0
    line_end, line_end_at = "\n", -1
    for start in starts:
        begin, end = (at + bisect.bisect_left(pairs, at) for at in (start, start + len(old)))
        if line_end_at < begin:
            line_end, line_end_at = _line_end_near(text, begin)
        ends = _LINE_END.findall(text, begin, end)
        result += [text[done:begin], _join(new_lines, old_lines, ends, line_end)]
        done = end
    return "".join([*result, text[done:]]), len(starts)


def with_line_end(text: str, line_end: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n", line_end)


def with_line_ends_of(earlier: str, text: str) -> str:
    """`text`, which has only LF, as the next version of `earlier`.

    A spreadsheet ends its rows with CRLF, and the lines within a cell with LF. So a line that stays keeps its own end.
    """
    ends = _LINE_END.findall(earlier) if "\r" in earlier else ["\n"]
    if len(set(ends)) == 1:
        return text.replace("\n", ends[0])
    lines, old_lines = text.split("\n"), _LINE_END.split(earlier)
    usual = ends[0] if ends[0] == ends[-1] else "\n"
    return _join(lines, old_lines, ends, usual, by_place=len(lines) == len(old_lines))


def _find(text: str, old: str, replace_all: bool) -> list[int]:
    first = text.find(old)
    if first < 0:
        hint = "Read the file and copy the text exactly, without line numbers."
        if old.strip() and " ".join(old.split()) in " ".join(text.split()):
            hint = "It is there with other spacing: copy the tabs and spaces exactly."
            if odd := _ODD_SPACE.search(text):
                hint += f" The file has U+{ord(odd[0]):04X}, which only looks like a space."
        elif not old.isascii() and unicodedata.normalize("NFC", old) in unicodedata.normalize("NFC", text):
            hint = "It is there, with accents composed in another way: choose text without them."
        raise WorkspaceError(f"old was not found. {hint}")
    count = text.count(old)
    if not replace_all and text.find(old, first + 1) >= 0:
        raise WorkspaceError(f"old occurs {max(count, 2)} times. Add the lines around it, or set replace_all.")
    if count > _MAX_REPLACEMENTS:
        raise WorkspaceError(f"old occurs {count:,} times, and the limit is {_MAX_REPLACEMENTS:,}")
    starts = [first]
    while len(starts) < count:
        starts.append(text.find(old, starts[-1] + len(old)))
    return starts


def _line_end_near(text: str, position: int) -> tuple[str, int]:
    """The end of the line at `position`, and where it is. A last line without one takes that of the line before."""
    if found := _LINE_END.search(text, position):
        return found[0], found.start()
    last = max(text.rfind("\n"), text.rfind("\r"))
    return _LINE_END.findall(f"\n {text[max(0, last - 1) : last + 1]}")[-1], len(text)


def _join(lines: list[str], old_lines: list[str], old_ends: list[str], usual: str, *, by_place: bool = True) -> str:
    """A line that was there keeps its end. Any other takes that of the line whose place it has, or else `usual`."""
    kept: dict[str, list[str]] = {}
    for line, end in reversed(list(zip(old_lines, old_ends, strict=False))):
        kept.setdefault(line, []).append(end)
    result = []
    for number, line in enumerate(lines[:-1]):
        if kept.get(line):
            result += [line, kept[line].pop()]
        else:
            result += [line, old_ends[number] if by_place and number < len(old_ends) else usual]
    return "".join([*result, lines[-1]])
