"""The checks that only the database can make, since they ask which node wrote what, and when."""

import json
from unittest import mock

from tercet.actors.session.machine.commands import Stale
from tercet.actors.storage import delivery, queries

STARTS = {"step.started", "tool.started", "tool.retried", "tool.resumed", "tool.woken"}
RESULTS = {"step.ended", "step.failed", "tool.succeeded", "tool.step_started", "tool.step_ended"}
_SEND = "NEW.due_at, NEW.session_id, NEW.key, NEW.kind, NEW.data"
_TRIGGERS = {
    "INSERT ON session": "wrote_session(NEW.id, 0, NEW.seq, NULL, NEW.owner)",
    "UPDATE ON session": "wrote_session(NEW.id, OLD.seq, NEW.seq, OLD.owner, NEW.owner)",
    "INSERT ON send": f"wrote_send({_SEND})",
    "UPDATE ON send": f"wrote_send({_SEND})",
}


class Audit:
    def __init__(self, world, connection):
        self._world, self._connection = world, connection
        self._starters, self._undelivered, self._lost_leases = {}, {}, set()
        self._session_writes, self._send_moves = [], []
        connection.create_function("wrote_session", 5, lambda *write: self._session_writes.append(write))
        connection.create_function("wrote_send", 5, lambda *row: self._send_moves.append(("written", row)))
        for number, (when, call) in enumerate(_TRIGGERS.items()):
            connection.execute(f"CREATE TEMP TRIGGER audit_{number} AFTER {when} BEGIN SELECT {call}; END")

    def watching_deliveries(self):
        """Most rules ignore a row that comes again, so the log alone would not show one."""
        deliver = delivery._deliver

        def watched(batch, row):
            self._send_moves.append(("delivered", tuple(row)))
            deliver(batch, row)

        return mock.patch.object(delivery, "_deliver", watched)

    def begin(self):
        self._session_writes, self._send_moves = [], []

    def committed(self, node, locked, result):
        """Judges the transaction that began last, and says whether it wrote to a session."""
        world, created = self._world, set()
        for id, after, through, owner, new_owner in self._session_writes:
            if not after:
                created.add(id)
            elif id not in locked | created:
                world.violate("rows_are_locked_first", f"{node} wrote {id} without its lock")
            records = queries.records(self._connection, id, after, through - after)[0] if through > after else []
            self._check_results(node, id, records)
            if owner not in (None, node) and new_owner == node:
                self._check_takeover(node, id, owner, records)
            if owner not in (None, node, new_owner):  # A takeover may release the claim in the same commit.
                self._count_lost_lease(owner)
        self._check_deliveries(node)
        refusals = [refusal for _, refusal in getattr(result, "results", ()) if isinstance(refusal, Stale)]
        world.tallies.update(["stale writes and claims refused"] * len(refusals))
        return bool(self._session_writes)

    def _check_results(self, node, session_id, records):
        """Only the process that last started a step or a call, or settled it by hand, may record its result."""
        for record in records:
            if (kind := record.tag.removeprefix("session.")) not in STARTS | RESULTS:
                continue
            data = json.loads(record.data)
            work = (session_id, data.get("call_id") or data["message_id"])
            if kind in STARTS:
                self._starters[work] = node
            elif (starter := self._starters.get(work, node)) != node:
                self._world.violate(
                    "only_the_starter_records", f"{session_id}: {node} wrote {record.seq} for {starter}"
                )

    def _check_takeover(self, node, session_id, owner, records):
        self._world.tallies["takeovers"] += 1
        live = "SELECT 1 FROM lease WHERE owner = ? AND expires_at > clock_timestamp()"
        # A claim ends with the work, and new work may come in the same transaction.
        has_rested = any(record.tag == "session.status" for record in records)
        if self._connection.execute(live, (owner,)).fetchall() and not has_rested:
            self._world.violate("live_leases_hold", f"{node} took {session_id} from {owner}, whose lease holds")

    def _count_lost_lease(self, owner):
        """One that the database's clock has ended early. A node counts for itself those that it did not renew."""
        world, statement = self._world, "SELECT expires_at FROM lease WHERE owner = ?"
        lease = (owner, *self._connection.execute(statement, (owner,)).fetchall())
        is_live = any(node.name == owner and not (node.dead or node.has_lapsed()) for node in world.nodes if node)
        has_ended = all(expires_at <= world.database_time() for (expires_at,) in lease[1:])
        if is_live and has_ended and "database's clock jumps" in world.struck and lease not in self._lost_leases:
            self._lost_leases.add(lease)
            world.tallies["leases ended by the database's clock"] += 1
            world.ledger.crashes += 1

    def _check_deliveries(self, node):
        for move, row in self._send_moves:
            place = row[1:3]
            if move == "written":
                self._undelivered[place] = row
            elif self._undelivered.pop(place, None) == row:
                self._world.tallies["due rows delivered"] += 1
            else:
                self._world.violate("each_due_row_is_delivered_once", f"{node} delivered {row} again")
