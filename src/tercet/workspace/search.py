"""Finds local files by name and by content, without leaving the directory that was judged."""

import fnmatch
import itertools
import json
import os
import re
import signal
import sys
from collections.abc import Iterator

import trio
from attrs import field, frozen

from tercet.schema.json import valid_text
from tercet.workspace.ignored import Ignored
from tercet.workspace.pages import PAGE_BYTES
from tercet.workspace.places import Judge
from tercet.workspace.policy import ResolvedPath, relative_to
from tercet.workspace.text import check_regular
from tercet.workspace.workspace import WorkspaceError

MAX_LISTED = 1000
MAX_MATCHES = 500
MAX_SEARCHED = 100_000
GREP_SECONDS = 30

_MAX_ALTERNATIVES = 64
_NOT_ENTERED = frozenset({".git", ".hg", ".svn", ".jj", "node_modules", "__pycache__"})
_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG")
_MATCHER = """
import json, sys
paths, *arguments = json.load(sys.stdin)
sys.path += paths
from tercet.workspace.matching import main
main(*arguments)
"""
_BRACES = re.compile(r"\{([^{}]*)\}")

_Pattern = tuple[str, ...]
"""What is left of a glob pattern, name by name."""


@frozen
class Searchable:
    """The files that a search may open, how to name each, and what to say of those left out."""

    paths: list[str]
    names: list[str]
    notes: list[str]
    skipped: list[str] = field(factory=list)


def glob(root: ResolvedPath, pattern: str, judge: Judge) -> str:
    """Blocks. `pattern` is relative to `root`."""
    skipped: list[str] = []
    paths = _walk(root.real, _compile(pattern), skipped) if root.is_directory else iter(())
    # The name of a file that asks, such as `.env`, gives nothing away.
    listed = (path for path in paths if judge(path, path) != "deny")
    names = [_name_of(path, root) for path in itertools.islice(listed, MAX_LISTED + 1)]
    skipped = [path for path in skipped if judge(path, path) != "deny"]
    return _report(names, MAX_LISTED, [], f"No files match.{_of_ignored(skipped)}")


def searchable(root: ResolvedPath, include: str, judge: Judge) -> Searchable:
    """Blocks. `include` is a glob pattern. One without a `/` matches a name at any depth."""
    if not root.is_directory:
        check_regular(os.stat(root.real))
        return Searchable([root.real], [_name_of(root.real, root)], [])
    found = Searchable([], [], [])
    withheld = 0
    for path in _walk(root.real, _compile(include if "/" in include else f"**/{include}"), found.skipped):
        if not os.path.isfile(path):
            continue
        real = os.path.realpath(path) if os.path.islink(path) else path
        if len(found.paths) == MAX_SEARCHED:
            found.notes.append(f"[Only the first {MAX_SEARCHED:,} files were searched: narrow the path.]")
            break
        is_inside = any(relative_to(real, each) for each in (root.real, root.directory))
        if is_inside and judge(real, path) == "allow":
            found.paths.append(real)
            found.names.append(_name_of(path, root))
        else:
            withheld += 1
    found.skipped[:] = [path for path in found.skipped if judge(path, path) != "deny"]
    if withheld:
        found.notes.append(f"[Not searched, for want of permission: {withheld:,} of the files.]")
    return found


async def grep(files: Searchable, pattern: str, context: int) -> str:
    """Searches in a process of its own, which cancellation kills."""
    searched = await trio.run_process(
        [sys.executable, "-I", "-W", "ignore", "-c", _MATCHER],
        stdin=json.dumps([sys.path, pattern, files.paths, context, MAX_MATCHES + 1, GREP_SECONDS]).encode(),
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        start_new_session=True,
    )
    notes = list(files.notes)
    if searched.returncode not in (0, -signal.SIGALRM):
        raise WorkspaceError(searched.stderr.decode(errors="replace").strip()[-1000:] or "The search was killed.")
    # What follows the last line end was cut short by the alarm.
    rows = [json.loads(line) for line in searched.stdout.split(b"\n")[:-1]]
    matches = [
        (":" if is_match else "-").join([files.names[index], str(number), line])
        for index, number, is_match, line in rows
        if number
    ]
    if failures := [f"{files.names[index]:.200}: {cause}" for index, number, _, cause in rows if not number]:
        notes.append(f"[Could not search {len(failures):,} of the files, such as {failures[0]}.]")
    if searched.returncode:
        notes.append(f"[The search timed out after {GREP_SECONDS} s: simplify the pattern or narrow the path.]")
        raise WorkspaceError(_report(matches, MAX_MATCHES, notes, "No matches so far."))
    return _report(matches, MAX_MATCHES, notes, f"No matches.{_of_ignored(files.skipped)}")


def _report(lines: list[str], limit: int, notes: list[str], if_none: str) -> str:
    lines = [valid_text(line) for line in lines]
    sizes = itertools.accumulate(len(line.encode()) + 1 for line in lines[:limit])
    shown = lines[: sum(size <= PAGE_BYTES for size in sizes)]
    if len(shown) < len(lines):
        notes = [f"[Only the first {len(shown):,} are shown: narrow the search.]", *notes]
    return "\n".join([*(shown or [if_none]), *notes])


def _of_ignored(paths: list[str]) -> str:
    names = valid_text(", ".join(dict.fromkeys(map(os.path.basename, paths))))
    return f" What git ignores was skipped, such as {names}: name it to look there." if paths else ""


def _name_of(path: str, root: ResolvedPath) -> str:
    return relative_to(path, root.directory) or path


def _compile(pattern: str) -> frozenset[_Pattern]:
    """Expands braces, and splits each alternative into names."""
    waiting, expanded = [pattern], []
    while waiting:
        each = waiting.pop()
        if braces := _BRACES.search(each):
            waiting += [each[: braces.start()] + choice + each[braces.end() :] for choice in braces[1].split(",")]
        else:
            expanded.append(tuple(name for name in each.split("/") if name not in ("", ".")))
        if len(waiting) + len(expanded) > _MAX_ALTERNATIVES:
            raise WorkspaceError(f"The pattern has more than {_MAX_ALTERNATIVES} alternatives.")
    return frozenset((*names, "*") if names[-1] == "**" else names for names in expanded if names)


def _walk(root: str, patterns: frozenset[_Pattern], skipped: list[str]) -> Iterator[str]:
    """The matching files, in order, a directory's own before those below it. It enters no link.

    What is ignored is found only by a name with no wildcard.
    """
    waiting = [(root, patterns, Ignored.above(root))]
    while waiting:
        folder, patterns, ignored = waiting.pop()
        ignored = ignored.inside(folder)
        patterns |= {tuple(itertools.dropwhile("**".__eq__, pattern)) for pattern in patterns}
        below = []
        for entry in _entries(folder, required=folder == root):
            trio.from_thread.check_cancelled()
            rests = {each[1:] for each in patterns if each[0] != "**" and _is_match(entry.name, each[0])}
            is_folder = entry.is_dir(follow_symlinks=False)
            if is_ignored := bool(rests or is_folder) and ignored.covers(entry.path, is_folder=is_folder):
                rests = {each[1:] for each in patterns if each[0] == entry.name}
                skipped += [entry.path] * (len(skipped) < 3)
            if is_folder:
                if not (is_ignored or is_generated(entry)):
                    rests.update(each for each in patterns if each[0] == "**")
                if rests := rests - {()}:
                    below.append((entry.path, frozenset(rests), Ignored() if is_ignored else ignored))
            elif () in rests and not (entry.is_symlink() and os.path.isdir(entry.path)):
                yield entry.path
        waiting += reversed(below)


def is_generated(folder: os.DirEntry[str]) -> bool:
    return folder.name in _NOT_ENTERED or any(os.path.exists(f"{folder.path}/{mark}") for mark in _MARKS)


def _is_match(name: str, pattern: str) -> bool:
    """A name such as `[id].tsx` is also found by its own spelling."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _entries(folder: str, *, required: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        if required:
            raise
        return []
