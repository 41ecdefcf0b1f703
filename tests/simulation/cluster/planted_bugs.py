"""Bugs that only several nodes can show."""

import math

from tercet.actors.session.machine import commands, recovery, rules
from tercet.actors.storage import delivery
from tercet.actors.storage.engines.database import select_in
from tercet.supervision.cluster import actor
from tercet.supervision.cluster.placement import Clustered


def a_takeover_settles_nothing(patch):
    patch.setattr(recovery, "recover", lambda *_: None)


def no_epoch_fences_a_write(patch):
    check_claim = rules._check_claim

    def check(change, command):
        if isinstance(command.report, commands.TakeClaim):
            check_claim(change, command)

    patch.setattr(rules, "_check_claim", check)


def a_takeover_ignores_a_live_lease(patch):
    patch.setattr(Clustered, "foreign_owners", lambda *_: ())


def no_polling_backs_the_hints(patch):
    patch.setattr(actor, "POLL_SECONDS", math.inf)


def due_rows_are_read_before_they_are_locked(patch):
    find_due = delivery.due

    class Sessions(list):
        rows = ()

    def due(sql, now, among):
        sessions = Sessions(find_due(sql, now, among))
        statement = f"SELECT {delivery._COLUMNS} FROM send WHERE session_id IN ({{keys}}) AND due_at <= ?"
        sessions.rows = select_in(sql, statement, sessions, now)
        return sessions

    def run(self, batch):
        batch.flush()
        for row in self.sessions.rows:
            batch.sql.execute("DELETE FROM send WHERE session_id = ? AND key = ?", row[1:3])
            delivery._deliver(batch, row)

    patch.setattr(delivery, "due", due)
    patch.setattr(delivery.Deliver, "run", run)


def rows_are_not_locked(patch):
    patch.delattr(Clustered, "lock_heads")
