"""What a durable body asks for when it starts children."""

import itertools
from collections.abc import Iterable, Mapping

from attrs import frozen

from tercet.schema.arguments import check_integer
from tercet.schema.errors import InvalidParams, LimitExceeded

MAX_TREE = 100_000
MAX_CONCURRENCY = 1024
MAX_RETRIES = 100


@frozen
class Map:
    """`name` is that of a tool, whose items are arguments, or else of an agent, whose items are texts."""

    name: str
    is_tool: bool
    items: tuple[object, ...]
    concurrency: int
    retries: int

    @classmethod
    def of(cls, target: object, items: object, concurrency: int, retries: int) -> "Map":
        if isinstance(items, str | bytes | Mapping | set | frozenset) or not isinstance(items, Iterable):
            raise InvalidParams(f"the tasks must be a list, with one item for each child, not {type(items).__name__}")
        if len(listed := tuple(itertools.islice(items, MAX_TREE))) == MAX_TREE:
            raise LimitExceeded(f"a tree holds {MAX_TREE:,} sessions with its root, so these are too many items")
        name = getattr(target, "name", None) or getattr(target, "__name__", target)
        if not isinstance(name, str):
            raise InvalidParams(f"the target must be an agent, a tool or a name, not {type(target).__name__}")
        is_agent = isinstance(listed[0], str) if listed and isinstance(target, str) else hasattr(target, "tools")
        window = check_integer(concurrency, "concurrency", 1, MAX_CONCURRENCY)
        return cls(name, not is_agent, listed, window, check_integer(retries, "retries", 0, MAX_RETRIES))
