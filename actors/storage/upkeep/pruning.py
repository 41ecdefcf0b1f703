"""Finds and deletes old sessions. A session and its descendants are judged together, and go or stay together."""

from collections.abc import Mapping, Sequence

from attrs import frozen

from tercet.actors.session.machine.state import Head
from tercet.actors.storage import listings, queries
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql
from tercet.schema.errors import Damaged

PAGE_SESSIONS = 200
PAGE_EVENTS = 10_000
"""These are about what one transaction can delete quickly."""
_TOPS = (
    "SELECT s.id, s.state, EXISTS (SELECT 1 FROM session c WHERE c.parent_id = s.id) FROM session s "
    "WHERE s.id > ? AND NOT EXISTS (SELECT 1 FROM session p WHERE p.id = s.parent_id) ORDER BY s.id LIMIT ?"
)


@frozen
class Deletion(Operation[bool]):
    """Deletes `ids`, if each session of `unchanged` still has that sequence number. Answers whether it did."""

    ids: Sequence[str]
    unchanged: Mapping[str, int]

    def session_ids(self) -> Sequence[str]:
        return list(self.unchanged)

    def run(self, batch: Batch) -> bool:
        if any(id not in batch.states or batch.states[id].seq != seq for id, seq in self.unchanged.items()):
            return False
        for id in self.ids:
            batch.delete(id)
        return True


@frozen
class OldTree:
    seqs: dict[str, int]
    """By session, each before its descendants."""

    def deletions(self) -> list[Deletion]:
        """To be taken from the end, so that children go before their parents."""
        ids, groups, weight = list(self.seqs), [list[str]()], 0
        for id in ids:
            if len(groups[-1]) == PAGE_SESSIONS or weight >= PAGE_EVENTS:
                groups.append([])
                weight = 0
            groups[-1].append(id)
            weight += self.seqs[id]
        return [Deletion(group[::-1], {id: self.seqs[id] for id in (ids[0], *group)}) for group in groups]


def old_trees(sql: Sql, before: str, after: str) -> tuple[list[OldTree], int, str | None]:
    """The next page of trees that can go, how many old sessions stay, and the page's cursor."""
    rows = list(sql.execute(_TOPS, (after, PAGE_SESSIONS)))
    trees, kept, weight = [], 0, 0
    for id, row, has_children in rows:
        try:
            top = queries.read_head(id, row, Head)
        except Damaged:
            continue
        if top.updated_at >= before:
            continue
        ids = listings.tree(sql, id) if has_children else [id]
        heads = queries.heads(sql, ids) if has_children else {id: top}
        if all(each in heads and _is_over(heads[each], before) for each in ids):
            ordered = sorted(heads.values(), key=lambda head: head.depth)
            trees.append(OldTree({head.id: head.seq for head in ordered}))
        else:
            kept += sum(head.updated_at < before for head in heads.values())
        if (weight := weight + sum(head.seq for head in heads.values())) >= PAGE_EVENTS:
            return trees, kept, id
    return trees, kept, rows[-1][0] if len(rows) == PAGE_SESSIONS else None


def _is_over(head: Head, before: str) -> bool:
    return head.updated_at < before and not (head.at_work or head.pending_from or head.signals_from or head.schedules)
