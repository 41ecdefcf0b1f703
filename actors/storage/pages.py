"""A page of rows is bounded in bytes as well as in number."""

from collections.abc import Iterable

from tercet.actors.storage import blobs
from tercet.actors.storage.engines.database import Row

PAGE_BYTES = 4 * 2**20


def page_of(rows: Iterable[Row], limit: int) -> tuple[list[Row], bool]:
    """Takes at least one row, and says whether more follow. The last column is the large one."""
    taken: list[Row] = []
    size = 0
    for row in rows:
        size += blobs.whole_size(row[-1])
        if len(taken) == limit or (taken and size > PAGE_BYTES):
            return taken, True
        taken.append(row)
    return taken, False
