"""A disk that keeps only what POSIX promises.

A file's writes and truncations are safe once that file is synced, and a directory's entries once that directory is.
Neither sync does anything for the other. Of the rest, any part may have reached the disk when the power goes. A sector
is written whole or not at all, and so is a rename within one directory. What a file gains without data reads as zeros.
"""

import shutil
from pathlib import Path

from power_loss.trace import Kind

SECTOR_BYTES = 512


class File:
    def __init__(self, content=b""):
        self.safe, self.unsynced = bytearray(content), []
        self.flushed = set()
        """The positions of synchronous writes. Each is safe by itself, and does nothing for the writes before it."""

    def sync(self, began):
        while self.unsynced and self.unsynced[0].position < began:
            _apply(self.safe, self.unsynced.pop(0), keep_all())

    def after(self, loss):
        content, keeps = self.safe.copy(), loss()
        for record in self.unsynced:
            _apply(content, record, keep_all() if record.position in self.flushed else keeps)
        return bytes(content)


class Directory:
    def __init__(self):
        self.safe, self.unsynced, self.current = {}, [], {}

    def change(self, position, entries):
        """A name that is removed stands for `None`."""
        self.unsynced.append((position, entries))
        self.current |= entries

    def sync(self, began):
        while self.unsynced and self.unsynced[0][0] < began:
            self.safe |= self.unsynced.pop(0)[1]

    def after(self, loss):
        found, keeps = self.safe.copy(), loss()
        for position, entries in self.unsynced:
            if keeps(position):
                found |= entries
        return {name: node for name, node in found.items() if node is not None}


def keep_all():
    """A loss. Each file and directory calls it for a function that says which unsynced pieces reached the disk."""
    return lambda position: True


def lose_all():
    return lambda position: False


def lose_some(chance):
    """Each file and directory fares in its own way. A later piece without an earlier one is a reordering."""

    def loss():
        share = chance.choice((0, 0.1, 0.5, 0.9, 0.99, 1))
        if chance.random() < 0.5:
            return lambda position: chance.random() < share
        whole_changes = {}
        return lambda position: whole_changes.setdefault(position, chance.random() < share)

    return loss


def image(trace, cut, loss):
    """The tree, as `read_tree` gives it, if the power goes after the first `cut` records."""
    return dict(_walk(Path(), _replay(trace, cut), loss, {}))


def write_tree(root, tree):
    if root.exists():
        shutil.rmtree(root)
    for path, content in tree.items():
        if content is None:
            (root / path).mkdir()
        else:
            (root / path).write_bytes(content)


def _replay(trace, cut):
    nodes = {inode: Directory() if content is None else File(content) for inode, content in trace.before.values()}
    by_path = {path: nodes[inode] for path, (inode, _) in trace.before.items()}
    for path, node in by_path.items():
        if path.name:
            by_path[path.parent].safe[path.name] = by_path[path.parent].current[path.name] = node
    for record in trace.records[:cut]:
        node = nodes.get(record.inode)
        match record.kind:
            case Kind.WRITE | Kind.TRUNCATE:
                node.unsynced.append(record)
            case Kind.FLUSH:
                node.flushed.add(node.unsynced[-1].position)
            case Kind.SYNC:
                node.sync(record.number)
            case Kind.CREATE | Kind.MKDIR:
                nodes[record.number] = File() if record.kind is Kind.CREATE else Directory()
                node.change(record.position, {record.data.decode(): nodes[record.number]})
            case Kind.LINK:
                node.change(record.position, {record.data.decode(): nodes[record.number]})
            case Kind.UNLINK:
                node.change(record.position, {record.data.decode(): None})
            case Kind.RENAME:
                _rename(record.position, node, nodes[record.number], *record.data.decode().split("/"))
    return by_path[Path()]


def _rename(position, source, target, old, new):
    moved = source.current[old]
    if source is target:
        source.change(position, {old: None, new: moved})
    else:
        source.change(position, {old: None})
        target.change(position, {new: moved})


def _walk(path, node, loss, contents):
    """`contents` gives all the names of one file the same bytes."""
    if isinstance(node, File):
        if node not in contents:
            contents[node] = node.after(loss)
        yield path, contents[node]
        return
    yield path, None
    for name, child in node.after(loss).items():
        yield from _walk(path / name, child, loss, contents)


def _apply(content, record, keeps):
    if record.kind is Kind.TRUNCATE:
        if keeps(record.position):
            del content[record.number :]
            _grow(content, record.number)
        return
    start, end = record.number, record.number + len(record.data)
    if end > len(content) and keeps(record.position):
        _grow(content, end)
    for sector in range(start - start % SECTOR_BYTES, end, SECTOR_BYTES):
        if keeps(record.position):
            low, high = max(sector, start), min(sector + SECTOR_BYTES, end)
            _grow(content, high)
            content[low:high] = record.data[low - start : high - start]


def _grow(content, size):
    if size > len(content):
        content.extend(bytes(size - len(content)))
