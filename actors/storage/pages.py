"""A page is bounded in bytes as well as in number."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias, TypeVar

from tercet.actors.storage import blobs
from tercet.actors.storage.engines.database import Row
from tercet.schema import codec
from tercet.schema.errors import Damaged
from tercet.schema.values import Listing

T = TypeVar("T")
Sized: TypeAlias = tuple[T, int]
"""An item, and how many bytes of its page it uses up."""

PAGE_BYTES = 4 * 2**20


def size_of_row(row: Row) -> int:
    """The last column is the large one."""
    return blobs.whole_size(row[-1])


def sized(item: T) -> Sized[T]:
    return item, len(codec.encode(item))


def page_of(rows: Iterable[Row], limit: int, size_of: Callable[[Row], int] = size_of_row) -> tuple[list[Row], bool]:
    """The first rows, and whether more follow."""
    taken: list[Row] = []
    size = 0
    for row in rows:
        size += size_of(row)
        if len(taken) == limit or (taken and size > PAGE_BYTES):
            return taken, True
        taken.append(row)
    return taken, False


def listing(rows: Iterable[Row], limit: int, read: Callable[[Row], Sized[T]], place_columns: int) -> Listing[T]:
    """A page of a list that spans sessions, so it leaves out what is damaged.

    `rows` has one beyond `limit` if more follow. Their first columns give their place, and so the cursor.
    """
    found, size, cursor = list[T](), 0, None
    for taken, row in enumerate(rows):
        if taken == limit or size > PAGE_BYTES:
            return Listing.of(found, cursor)
        cursor = "/".join(map(str, row[:place_columns]))
        with suppress(Damaged):
            item, its_size = read(row)
            found.append(item)
            size += its_size
    return Listing.of(found, None)
