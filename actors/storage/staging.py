"""Writes a new session in pieces, so that a long one does not hold the writer.

Its row in `session` goes in last, so until then it does not exist. A durable send marks the pieces as such, and removes
them if no more come. Whoever makes a session of that id meanwhile takes the id over.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

from attrs import frozen

from tercet.actors.session.machine import sends
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql, one
from tercet.actors.storage.projections import Rows
from tercet.actors.storage.store import Store
from tercet.schema import codec, times
from tercet.schema.errors import Conflict, Unavailable
from tercet.schema.ids import EventId

PIECE_ROWS = 512
PIECE_CHARACTERS = 4 * 2**20
PATIENCE_SECONDS = 600


class Taken(Conflict):
    """A session has the id."""


@frozen
class StageRows(Operation[None]):
    """With `whole`, it is the last, and `check` may still refuse."""

    session_id: str
    mark: sends.Unstage
    is_first: bool
    rows: Rows
    whole: SessionState | None = None
    check: Callable[[Sql], None] | None = None

    def session_ids(self) -> Sequence[str]:
        return (self.session_id,)

    def run(self, batch: Batch) -> None:
        id = self.session_id
        if id in batch.states or id in batch.damaged:
            raise Taken(f"{id} exists already: choose another id")
        batch.flush()
        mine = "UPDATE send SET kind = kind WHERE session_id = ? AND key = ? AND data = ? RETURNING key"
        if not self.is_first and not one(batch.sql.execute(mine, (id, sends.STAGING, codec.encode(self.mark)))):
            raise Unavailable(f"another call has begun to make {id}, or this one stood still: try again")
        if self.check:
            self.check(batch.sql)
        if self.is_first and id in batch.staged:
            batch.wipe(id)
        if self.whole is None:
            batch.staged.add(id)
            batch.send({(id, sends.STAGING): sends.Send(times.after(batch.now, PATIENCE_SECONDS), self.mark)})
        elif not self.is_first:
            batch.send({(id, sends.STAGING): None})
        batch.write(self.rows, self.whole)


class Builder:
    def __init__(self, store: Store, session_id: str) -> None:
        self.state = SessionState(id=session_id)
        self._store, self._rows, self._mark, self._is_first = store, Rows(), sends.Unstage(EventId.create()), True

    def add(self, change: Change) -> None:
        """Takes a change of `state`. It is slow for a large one, and may be called in a thread."""
        self._rows.add(change, new=True)
        self.state = change.state

    async def write_pieces(self) -> None:
        """Writes the rows so far, until what is left fits one piece."""
        while piece := _take_piece(self._rows, self.state.id):
            await self._store.write(StageRows(self.state.id, self._mark, self._is_first, piece))
            self._is_first = False

    async def finish(self, check: Callable[[Sql], None] | None = None) -> SessionState:
        await self.write_pieces()
        await self._store.write(StageRows(self.state.id, self._mark, self._is_first, self._rows, self.state, check))
        return self.state


def _take_piece(rows: Rows, session_id: str) -> Rows | None:
    blobs = rows.blobs.get(session_id, {})
    groups = (rows.events, rows.messages.values(), rows.outputs, blobs.items())
    counts = [_fitting(group) for group in groups]
    if counts == [len(group) for group in groups]:
        return None
    piece, (events, messages, outputs, files) = Rows(), counts
    piece.events, rows.events[:events] = rows.events[:events], []
    piece.outputs, rows.outputs[:outputs] = rows.outputs[:outputs], []
    piece.messages = {key: rows.messages.pop(key) for key in list(itertools.islice(rows.messages, messages))}
    if files:
        piece.blobs[session_id] = {key: blobs.pop(key) for key in list(itertools.islice(blobs, files))}
    return piece


def _fitting(rows: Iterable[Sequence[object]]) -> int:
    """How many of the first rows fit a piece: one at least."""
    count = size = 0
    for row in itertools.islice(rows, PIECE_ROWS):
        count, size = count + 1, size + sum(len(value) for value in row if isinstance(value, str))
        if size > PIECE_CHARACTERS:
            break
    return count
