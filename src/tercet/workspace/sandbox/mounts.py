"""What bubblewrap is to mount. These functions block."""

import contextlib
import itertools
import os
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from tercet.workspace.guards import controls_in
from tercet.workspace.places import Places
from tercet.workspace.policy import ANYTHING, Policy, is_within, relative_to
from tercet.workspace.sandbox.bounds import Bounds
from tercet.workspace.search import is_generated
from tercet.workspace.text import open_folder, open_regular
from tercet.workspace.workspace import WorkspaceError

MAX_DEPTH = 4
MAX_ENTRIES = 20_000
MAX_COVERED = 1000
_MAX_INDEX_BYTES = 32 * 2**20


def plan(places: Places, bounds: Bounds, reading: Policy) -> list[list[str]]:
    """A mount covers those before it, so they go from the outermost place to the innermost."""
    mounts = {"/tmp": ["--tmpfs"], "/var/tmp": ["--tmpfs"]}
    if places.home != "/":
        mounts[places.home] = ["--tmpfs"]
    for path in bounds.system:
        is_alias = os.path.islink(path) and is_within(os.path.realpath(path), bounds.system)
        mounts[path] = ["--symlink", os.path.realpath(path)] if is_alias else ["--ro-bind-try", path]
    mounts |= {path: ["--ro-bind-try", path] for path in bounds.readable if not is_within(path, bounds.writable)}
    mounts |= {path: ["--bind-try", path] for path in bounds.writable}
    covers = dict(_covers(places, bounds, reading))
    if len(covers) > MAX_COVERED:
        raise WorkspaceError(f"the sandbox would have to hide over {MAX_COVERED:,} files: deny their folder to `read`")
    for path in covers:
        # A folder that is no mount could be renamed away, and made again without what covers its contents.
        for folder in map(str, Path(path).parents):
            if bounds.reach(folder) == "write":
                mounts.setdefault(folder, ["--bind", folder])
    hidden = [path for path, mount in covers.items() if mount == ["--tmpfs"]]
    ordered = sorted((mounts | covers).items(), key=lambda each: each[0].count("/") - (each[0] == "/"))
    sealed = [*hidden, *["/"] * ("/" not in mounts)]
    special = [["--proc", "/proc"], ["--dev", "/dev"], *(["--remount-ro", path] for path in sealed)]
    return [*([*mount, path] for path, mount in ordered), *special]


def pinned(mounts: list[list[str]], changeable: Sequence[str], stack: ExitStack) -> tuple[list[str], list[int]]:
    """The arguments, with a descriptor in place of each source that another sandbox could swap for a link meanwhile."""
    words, descriptors = list[str](), list[int]()
    for option, source, *rest in mounts:
        if "bind" in option and is_within(os.path.dirname(source), changeable):
            if not os.path.lexists(source):
                continue
            with open_folder(os.path.dirname(source)) as at:
                descriptors.append(os.open(os.path.basename(source), os.O_PATH | os.O_NOFOLLOW, dir_fd=at))
            stack.callback(os.close, descriptors[-1])
            if stat.S_ISLNK(os.fstat(descriptors[-1]).st_mode):
                raise WorkspaceError(f"{source} became a link while the sandbox was starting")
            option, source = f"{option.removesuffix('-try')}-fd", str(descriptors[-1])
        words += [option, source, *rest]
    return words, descriptors


def _covers(places: Places, bounds: Bounds, reading: Policy) -> Iterator[tuple[str, list[str]]]:
    """What is hidden or kept from change inside the bounds. Covering a path that does not exist would create it."""
    certain = Policy(tuple(rule for rule in reading.rules if rule.pattern != ANYTHING))
    judge = places.judge_below(places.resolve("."), certain, is_approved=False)
    tracked, hidden = _index_of(places.directory), list[str]()
    named = [*places.store, *places.configuration, *(places.resolve(path).real for path in certain.guarded_paths())]
    found = (path for folder in dict.fromkeys((*bounds.readable, *bounds.writable)) for path in _near_the_top(folder))
    for path in sorted({*named, *itertools.islice(found, MAX_ENTRIES)}):
        if bounds.reach(path) == "none" or is_within(path, hidden) or not os.path.exists(path):
            continue
        action, is_folder = judge(path, path), os.path.isdir(path)
        # Hiding a file that git tracks would show it as changed, and git would give it away all the same.
        if action == "ask" and os.fsencode(f"{relative_to(path, places.directory)}\0") in tracked:
            action = "allow"
        is_only_named_so = is_folder and action == "ask" and path.endswith(".env")
        if action != "allow" and not is_only_named_so and not _holds_a_root(path, bounds):
            hidden.append(path)
            yield path, ["--tmpfs"] if is_folder else ["--ro-bind", os.devnull]
        elif path in places.configuration or (
            controls_in(path) and bounds.reach(path) != "write" and bounds.reach(os.path.dirname(path)) == "write"
        ):
            yield path, ["--ro-bind", path]


def _holds_a_root(path: str, bounds: Bounds) -> bool:
    return any(relative_to(root, path) for root in (*bounds.readable, *bounds.writable))


def _near_the_top(root: str) -> Iterator[str]:
    """Breadth first, without links, and without entering `.git`, environments or caches."""
    waiting = deque([(root, 1)])
    while waiting:
        folder, depth = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in (each for each in entries if not each.is_symlink()):
                yield entry.path
                if depth < MAX_DEPTH and entry.is_dir() and not is_generated(entry):
                    waiting.append((entry.path, depth + 1))


def _index_of(directory: str) -> bytes:
    """Git's index has the path of each tracked file, and then a NUL."""
    with contextlib.suppress(OSError), open_regular(os.path.join(directory, ".git/index")) as file:
        return file.read(_MAX_INDEX_BYTES)
    return b""
