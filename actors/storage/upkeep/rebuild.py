"""Rebuilds one session's row and projections from its log."""

import contextlib
from collections.abc import Sequence

from attrs import frozen

from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import Claim, Head, SessionState
from tercet.actors.storage import queries
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql
from tercet.actors.storage.upkeep.check import Unsound, fold_row, log_rows
from tercet.schema.errors import Conflict, Damaged, NotFound


@frozen
class Rebuild(Operation[Head]):
    change: Change

    def session_ids(self) -> Sequence[str]:
        return (self.change.state.id,)

    def run(self, batch: Batch) -> Head:
        state = self.change.state
        last, more = queries.records(batch.sql, state.id, state.seq - 1, 1)
        if more or [record.id for record in last] != [self.change.events[-1][1]]:
            raise Conflict(f"{state.id} is at work: interrupt it, and rebuild it again")
        batch.replace(self.change)
        return state


def refold(sql: Sql, session_id: str) -> Rebuild:
    """Only reads. Whatever ran under the lost claim is fenced, and is then recovered as after a crash."""
    if queries.is_staged(sql, session_id):
        raise queries.no_session(session_id)
    change = Change(SessionState(id=session_id), "")
    state = change.state
    try:
        for row in log_rows(sql, session_id):
            fold_row(change, row)
    except Unsound as problem:
        raise Damaged(f"{session_id} cannot be rebuilt, because {problem}: restore a backup, or delete it") from None
    # The claim is not in the log. Where it is lost, the new epoch is a generous guess.
    epoch = state.claim.epoch + state.seq
    with contextlib.suppress(Damaged, NotFound if change.events else Damaged):
        head = queries.head(sql, session_id)
        epoch, state.replay_owner = max(head.claim.epoch, state.claim.epoch) + 1, head.replay_owner
    if not change.events:
        raise Damaged(f"{session_id} cannot be rebuilt, because its log is gone: restore a backup, or delete it")
    state.claim = Claim(epoch)
    return Rebuild(change)
