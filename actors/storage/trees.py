"""The limit on the size of a tree of sessions.

Counting a tree takes as long as it is large. So a node adds what it starts to the last count, and counts again when
that is old, or before it refuses. Several nodes can together pass the limit by what they start between two counts.
"""

from functools import partial

import trio
from cachetools import LRUCache

from tercet.actors.session.machine import sends
from tercet.actors.session.machine.state import Head
from tercet.actors.storage import queries
from tercet.actors.storage.engines.database import Sql, one
from tercet.actors.storage.store import Store
from tercet.schema import maps
from tercet.schema.errors import LimitExceeded
from tercet.schema.values import NO_CHILDREN

TRUSTED_SECONDS, REFUSING_SECONDS = 30, 2
KEPT_COUNTS = 1024
_TREE = (
    "WITH RECURSIVE above (id, parent_id) AS (SELECT id, parent_id FROM session WHERE id = ? "
    "UNION SELECT s.id, s.parent_id FROM session s JOIN above ON s.id = above.parent_id), "
    "tree (id) AS (SELECT id FROM above UNION SELECT s.id FROM session s JOIN tree ON s.parent_id = tree.id) "
)


class Trees:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes = LRUCache[str, tuple[int, float]](KEPT_COUNTS)
        """By tree: its size, and when it was counted."""

    async def make_room(self, head: Head, children: int) -> None:
        """Raises `LimitExceeded` if the session's tree cannot take so many more."""
        now = trio.current_time()
        is_alone = head.parent_id is None and head.children == NO_CHILDREN
        size, counted_at = self._sizes.pop(head.tree, (1, now if is_alone else now - TRUSTED_SECONDS - 1))
        if now - counted_at > (TRUSTED_SECONDS if size + children <= maps.MAX_TREE else REFUSING_SECONDS):
            self._sizes[head.tree] = size, now  # Meanwhile, others add to it and do not count too.
            counted = await self._store.patiently(partial(self._store.scan, _size, head))
            size, counted_at = counted + max(self._sizes.pop(head.tree, (size, now))[0] - size, 0), now
        fits = size + children <= maps.MAX_TREE
        self._sizes[head.tree] = size + children * fits, counted_at
        if not fits:
            raise LimitExceeded(
                f"a tree holds {maps.MAX_TREE:,} sessions, and this one has {size:,}, so {children:,} more are "
                "too many: delete some of its children, or use a new session"
            )


def _size(sql: Sql, head: Head) -> int:
    """With the children that are queued, or on their way."""
    [existing] = one(sql.execute(f"{_TREE} SELECT count(*) FROM tree", (head.id,))) or [0]
    with_queues = f"{_TREE} SELECT s.id FROM tree JOIN session s ON s.id = tree.id WHERE s.state LIKE ?"
    parents = [id for (id,) in sql.execute(with_queues, (head.id, '%"queued_seq":%'))]
    queued = sum(each.children.queued for each in queries.heads(sql, parents).values())
    starts = "SELECT count(*) FROM send WHERE due_at = ? AND data LIKE ?"
    [starting] = one(sql.execute(starts, (sends.SOON, f'%"root_log_id":"{head.tree}"%'))) or [0]
    return int(existing + queued + starting)
