"""Runs a program under the recorder, and reads what it did."""

import enum
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

from attrs import frozen

HEAD = struct.Struct("4Q")
PATIENCE_SECONDS = 60


class Kind(enum.Enum):
    """The comments say what a record's `inode`, `number` and `data` are."""

    WRITE = "w"  # file, offset, bytes
    TRUNCATE = "t"  # file, size
    SYNC = "s"  # file or directory, the trace's position when the sync began
    FLUSH = "f"  # file, whose last write was synchronous
    CREATE = "c"  # directory, new file, name
    MKDIR = "d"  # directory, new directory, name
    LINK = "l"  # directory, file, name
    UNLINK = "u"  # directory, nothing, name
    RENAME = "r"  # old directory, new directory, OLD/NEW
    NOTE = "n"  # nothing, nothing, a JSON list


@frozen
class Record:
    position: int
    kind: Kind
    inode: int
    number: int
    data: bytes


@frozen
class Trace:
    """`before` has the inode and the content of each path at the start, which count as being on the disk."""

    root: Path
    before: dict[Path, tuple[int, bytes | None]]
    records: tuple[Record, ...]

    def notes(self, cut=None):
        return [json.loads(record.data) for record in self.records[:cut] if record.kind is Kind.NOTE]


def compile_recorder(folder):
    library, source = folder / "recorder.so", Path(__file__).with_name("recorder.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-U_FORTIFY_SOURCE", "-o", library, source], check=True)
    return library


def record(recorder, root, *arguments):
    """Runs Python with these arguments in `root`. The trace's file is beside that."""
    root = root.resolve()
    before = {path: ((root / path).stat().st_ino, content) for path, content in read_tree(root).items()}
    file = root.with_suffix(".trace")
    environment = os.environ | {
        "LD_PRELOAD": str(recorder),
        "POWER_LOSS_ROOT": str(root),
        "POWER_LOSS_TRACE": str(file),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [Path(__file__).parents[1], *sys.path])),
    }
    subprocess.run([sys.executable, *arguments], cwd=root, env=environment, check=True, timeout=PATIENCE_SECONDS)
    return Trace(root, before, tuple(_parse(file.read_bytes())))


def read_tree(root):
    """The content of each file, and `None` for each directory. Parents come first."""
    paths = [root, *sorted(root.rglob("*"))]
    return {path.relative_to(root): None if path.is_dir() else path.read_bytes() for path in paths}


def _parse(raw):
    position = 0
    while position < len(raw):
        kind, inode, number, size = HEAD.unpack_from(raw, position)
        start = position + HEAD.size
        yield Record(position, Kind(chr(kind)), inode, number, raw[start : start + size])
        position = start + size
