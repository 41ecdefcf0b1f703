"""One transaction's work: load the sessions, answer each request by the rules, then write all rows at once.

A rule decides before anything is written, so a refusal needs no savepoint and never touches its neighbours.
"""

import abc
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

from attrs import evolve, frozen

from tercet.actors.request import Request
from tercet.actors.session.machine import children, commands, sends
from tercet.actors.session.machine.fold import Admission, Change, Known
from tercet.actors.session.machine.remembered import recent_model
from tercet.actors.session.machine.rules import RULES
from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage import blobs, keyed_state, offers, queries, usage
from tercet.actors.storage.accounts import Accounts
from tercet.actors.storage.cache.hot import Entry
from tercet.actors.storage.engines.database import Sql
from tercet.actors.storage.feed import notices
from tercet.actors.storage.leases import lease
from tercet.actors.storage.projections import PROJECTIONS, SESSION_TABLES, Rows
from tercet.actors.storage.search import index
from tercet.schema.errors import Damaged, TercetError, Unavailable
from tercet.schema.events import Record
from tercet.schema.messages import Failure

if TYPE_CHECKING:
    from tercet.actors.storage.placement import Placement

T = TypeVar("T")
_WITH_TEXT = {commands.Admit, commands.Signal, commands.CreateSchedule, commands.ResolveCall, commands.AnswerPermission}


class Operation(Request[T], abc.ABC):
    """A write that is no session rule. It may refuse, with a `TercetError`, only before it has changed anything."""

    __slots__ = ()

    def session_ids(self) -> Sequence[str]:
        """The sessions to load and lock."""
        return ()

    @abc.abstractmethod
    def run(self, batch: "Batch") -> T: ...


class Batch:
    refreshes_state = wakes_takers = False
    freed: Collection[str] = ()
    """The accounts that may have more room than before."""
    scrubs: tuple[Request[Any], ...] = ()
    """Requests to clear what was deleted out of the files, after the commit."""
    _has_accounts = False
    _foreign_owners: Container[str | None] = ()

    def __init__(self, sql: Sql, placement: "Placement") -> None:
        self.sql, self.now, self.dialect = sql, placement.now(), placement.database.dialect
        self.states: dict[str, SessionState] = {}
        self.committed: list[tuple[Change, list[Record]]] = []
        self.deleted: list[str] = []
        self.heads: dict[str, str] = {}
        """The text of each session's row, as it has read or written it."""
        self.entries: list[Entry] = []
        self.results: list[tuple[Any, Exception | None]] = []
        self.last_model = placement.copies.last_model
        self.placement, self._rows = placement, Rows()
        self._changed: dict[str, None] = {}
        self._known = Known(placement.redact, partial(offers.find, sql))
        self._stops: dict[str, sends.StopChild] = {}
        self.charges: list[usage.Charged] = []
        self.addressed: set[str] = set()
        """The sessions that it has written sends to."""
        self.damaged: dict[str, Damaged] = {}
        self.staged: set[str] = set()
        """Ids that have the first pieces of a session, and so no session."""

    @cached_property
    def accounts(self) -> Accounts:
        accounts = Accounts(self.sql, self.now, self.placement, self.states, self.charges)
        self.freed, self._has_accounts = accounts.freed, True
        return accounts

    def run(self, requests: Sequence[Request[Any]]) -> None:
        if self.placement.has_feeds is None:
            self.placement.has_feeds = notices.are_wanted(self.sql)
        self._load(requests)
        for request in requests:
            try:
                result = request.run(self) if isinstance(request, Operation) else self._decide(request)
                self.results.append((result, None))
            except TercetError as refusal:
                self.results.append((None, refusal))
            while self._stops:
                self._stop_children()
        self.heads |= self._rows.write(self.sql, self.placement.lock_blobs)
        if self.charges:
            usage.add(self.sql, self.charges, self.now[:10], self.placement.ledger_name)
        if self._has_accounts:
            self.accounts.write()
        if self.placement.has_feeds is not False:
            self.wakes_takers |= notices.write(self.sql, self._news())
        if not self.placement.is_alone:
            news = [*self._changed, *self.freed, *[lease.NOTICES] * self.wakes_takers]
            self.placement.announce(self.sql, news, state_changed=bool(self.entries))

    def change(self, session_id: str, *, create: bool = False, for_user: str | None = None) -> Change:
        state = self.states.get(session_id)
        if session_id in self.damaged and (for_user is None or create):
            raise Damaged(*self.damaged[session_id].args)
        if not create and (state is None or for_user not in (None, state.owned_by)):
            raise queries.no_session(session_id)
        state = state or SessionState(id=session_id)
        change = Change(state, self.now, self._known)
        change.is_claimed_elsewhere = state.claim.owner in self._foreign_owners
        if state.budget or state.owned_by or state.parent_id or state.summarising or self.placement.has_agent_budgets:
            change.accounts = self.accounts
        return change

    def keep(self, change: Change) -> None:
        """Makes a change part of this transaction."""
        state = change.state
        before = self.states.get(state.id)
        records: list[Record] = []
        if change.events or state != before:
            if change.accounts:
                self.accounts.follow(change)
            self.charges += change.charges
            if state.id in self.staged:
                self.wipe(state.id)
            records, self._changed[state.id] = self._rows.add(change, new=before is None), None
            self.states[state.id] = state
        self.committed.append((change, records))
        admissions = self._known.admissions
        for pending, prompt in change.admitted:
            admissions[pending.id] = Admission(state.id, pending.admitted_seq, prompt)
        for pending, input_state, _ in change.inputs:
            if input_state == "cancelled" and (earlier := admissions.get(pending.id)):
                admissions[pending.id] = evolve(earlier, cancelled=True)
        if change.has_extras:
            if change.extras.offers:
                self.flush()
                offers.write(self.sql, state, change.extras.offers, self.now)
            self.send(change.extras.sends)
            for seq, signal_id, _, fingerprint in change.extras.signals:
                if signal_id:
                    self._known.signal_uses[state.id, signal_id] = (seq, fingerprint)
        if change.grant:
            self.entries += keyed_state.remember(self.sql, change.grant)
        if change.model_used and change.model_used != self.last_model:
            self.entries += keyed_state.remember(self.sql, recent_model(change.model_used))
            self.last_model = change.model_used

    def send(self, rows: sends.Sends) -> None:
        self._rows.sends |= rows
        self.addressed.update(session_id for (session_id, _), send in rows.items() if send)
        for (session_id, key), send in rows.items():
            if send and isinstance(send.message, sends.StopChild):
                self._stops[session_id] = send.message
            elif key == sends.FROM_PARENT:
                self._stops.pop(session_id, None)

    def replace(self, change: Change) -> None:
        """Puts the fold of a session's whole log in the place of its row and projections."""
        state = change.state
        self._clear(state.id, PROJECTIONS)
        # What it sent to others has been delivered, or still has its row.
        change.extras.sends = {place: send for place, send in change.extras.sends.items() if place[0] == state.id}
        self.send(change.extras.sends)
        self._rows.add(change, new=True)
        self._changed[state.id] = None
        self._rows.events.clear()
        self.states[state.id] = state
        fence = Change(state, self.now)
        fence.stopped = fence.wake = True
        self.committed.append((fence, []))

    def delete(self, session_id: str) -> None:
        self.flush()
        self._tell_relatives(session_id)
        self.accounts.close(session_id)
        self.wipe(session_id)
        known = self._known
        known.signal_uses = {place: use for place, use in known.signal_uses.items() if place[0] != session_id}
        known.admissions = {id: used for id, used in known.admissions.items() if used.session_id != session_id}
        self._changed[session_id] = None
        self.deleted.append(session_id)
        self.note_deletion()

    def note_deletion(self) -> None:
        self.placement.note_deletion(self.sql)

    def wipe(self, session_id: str) -> None:
        self.flush()
        blobs.release(self.sql, session_id, self.placement.lock_blobs)
        index.forget(self.sql, self.dialect, session_id)
        self._clear(session_id, (*SESSION_TABLES, "send"))
        self.staged.discard(session_id)

    def write(self, rows: Rows, whole: SessionState | None = None) -> None:
        """Rows that were made outside the writer. With `whole`, they are the last of that new session."""
        self.flush()
        self.heads |= rows.write(self.sql, self.placement.lock_blobs)
        if whole is not None:
            self.staged.discard(whole.id)
            self.states[whole.id], self._changed[whole.id] = whole, None
            self.committed.append((Change(whole, self.now), []))

    def lock(self, session_ids: Sequence[str]) -> None:
        self.placement.lock_heads(self.sql, session_ids)

    def flush(self) -> None:
        self.heads |= self._rows.write(self.sql, self.placement.lock_blobs)
        self._rows = Rows()

    def _news(self) -> Iterator[Change]:
        """An import or a rebuild folds events of another time, which are no news."""
        for change, _ in self.committed:
            kept = self.states.get(change.state.id)
            if change.now is self.now and kept and kept.log_id == change.state.log_id:
                yield change

    def _stop_children(self) -> None:
        """A stop goes down its tree in its own transaction. For a child that is yet to start, the send remains."""
        stops, self._stops = self._stops, {}
        self.load(sorted(stops))
        for id, message in stops.items():
            if id in self.states:
                children.stop(change := self.change(id), message)
                change.extras.sends[id, sends.FROM_PARENT] = None
                self.keep(change)

    def _tell_relatives(self, session_id: str) -> None:
        """A session that is deleted takes its children with it. If it was damaged, its parent has had no report."""
        relatives = "SELECT id, parent_id, owned_by FROM session WHERE"
        statement = f"{relatives} id = ? UNION ALL {relatives} parent_id = ?"
        family = {id: rest for id, *rest in self.sql.execute(statement, (session_id, session_id))}
        parent_id, owner = family.pop(session_id, (None, None))
        end = sends.Send(sends.AT_ONCE, sends.DeleteChild())
        self.send({(id, sends.FROM_PARENT): end for id, (_, its_owner) in family.items() if its_owner == owner})
        if parent_id and session_id in self.damaged:
            self.send(sends.lost_child(parent_id, session_id, Failure("damaged", "it was damaged, and then deleted")))

    def _clear(self, session_id: str, tables: Sequence[str]) -> None:
        self.flush()
        self.sql.execute("DELETE FROM session WHERE id = ?", (session_id,))
        for table in tables:
            self.sql.execute(f"DELETE FROM {table} WHERE session_id = ?", (session_id,))
        self.states.pop(session_id, None)
        self.damaged.pop(session_id, None)

    def _load(self, requests: Sequence[Request[Any]]) -> None:
        """The sessions, and the earlier uses of the ids that the rules must know of."""
        session_ids, message_ids, signal_ids = [], [], []
        for request in requests:
            if isinstance(request, commands.Command):
                session_ids.append(request.session_id)
            elif isinstance(request, Operation):
                session_ids += request.session_ids()
            if type(request) is commands.Execute:
                continue
            if type(request) is commands.Admit and request.chosen:
                message_ids.append(request.data.id)
            elif type(request) is commands.CancelInput:
                message_ids.append(request.id)
            elif type(request) is commands.Signal and request.data.signal_id:
                signal_ids.append((request.session_id, request.data.signal_id))
        self.load(session_ids)
        if not self.placement.is_alone:
            self._load_accounts(requests)
        if message_ids:
            self._known.admissions = queries.admissions(self.sql, message_ids)
        for place in signal_ids:
            if use := queries.signal_use(self.sql, *place):
                self._known.signal_uses[place] = use

    def _load_accounts(self, requests: Sequence[Request[Any]]) -> None:
        """All at once, so that two nodes cannot deadlock. It passes over children that are between requests."""
        stopped = [each.session_id for each in requests if isinstance(each, commands.Interrupt)]
        seen = set(stopped)
        # A stop goes on to lock its tree, and whoever has locked a child may be waiting for the same account.
        while stopped := [id for parent in stopped for id in self._awaited_children(parent) if id not in seen]:
            self.load(stopped)
            seen.update(stopped)
        asking = {each.session_id for each in requests if _may_need_accounts(each)}
        self.accounts.load(
            [each for id, each in self.states.items() if id in asking or each.in_flight or not each.parent_id]
        )

    def _awaited_children(self, session_id: str) -> list[str]:
        state = self.states.get(session_id)
        return [id for _, wait in state.parked() for id in wait.children] if state else []

    def load(self, session_ids: Iterable[str]) -> None:
        """Locks those that are not loaded yet."""
        placement, copies, unknown = self.placement, self.placement.copies, dict[str, None]()
        for id in session_ids:
            if id not in self.states and id not in self._changed:
                if id in copies.current:
                    self.states[id] = copies.current[id]
                else:
                    unknown[id] = None
        if not unknown:
            return
        for id, row in placement.lock_heads(self.sql, list(unknown)):
            self.heads[id] = row
            try:
                is_cached = copies.rows.get(id) == row
                self.states[id] = copies.states[id] if is_cached else queries.read_state(self.sql, id, row)
            except Damaged as error:
                self.damaged[id] = error
        if absent := [id for id in unknown if id not in self.heads]:
            for id in queries.headless(self.sql, absent):
                if queries.is_staged(self.sql, id):
                    self.staged.add(id)
                else:
                    self.damaged[id] = queries.damaged(id)
        self._foreign_owners = placement.foreign_owners(self.sql, self.states.values())

    def _decide(self, command: Any) -> object:
        change = self.change(command.session_id, create=type(command) is commands.Create, for_user=command.for_user)
        result = RULES[type(command)](change, command)
        if type(command) in _WITH_TEXT and not self.placement.redact and "redact" in (change.state.setup or ()):
            _refuse_unredacted(command)
        if change.accounts and change.events and _is_prompt(command):
            self.accounts.count_prompt(change)
        self.keep(change)
        return result


def _may_need_accounts(request: Request[Any]) -> TypeGuard[commands.Command[Any]]:
    if isinstance(request, commands.Execute):
        return request.plan is not None or isinstance(request.report, commands.Summarise)
    return isinstance(request, commands.Command)


def _is_prompt(command: commands.Command[Any]) -> bool:
    """Whether it counts towards its owner's rate."""
    if isinstance(command, commands.Admit):
        return not command.data.synthetic
    return isinstance(command, commands.Revert) and command.cut.data.regenerates


def _refuse_unredacted(command: commands.Command[Any]) -> None:
    """A process that does not execute a session can still write to it."""
    if not isinstance(command, commands.AnswerPermission) or command.message:
        raise Unavailable(
            f"{command.session_id} ran with `redact`, and this text would be stored without it: "
            "send it through the program that gives that"
        )


@frozen
class SetState(Operation[int]):
    """Stores JSON text, or deletes with `None`. Answers the new version."""

    namespace: str
    key: str
    value: str | None
    if_version: int | None

    def run(self, batch: Batch) -> int:
        version, entry = keyed_state.put(batch.sql, self.namespace, self.key, self.value, self.if_version)
        batch.entries.append(entry)
        if self.value is None:
            batch.note_deletion()
        return version


@frozen
class DeleteSession(Operation[bool]):
    """Deletes a session that is at rest or damaged. Answers whether it did."""

    session_id: str
    for_user: str | None = None

    def session_ids(self) -> Sequence[str]:
        return (self.session_id,)

    def run(self, batch: Batch) -> bool:
        is_readable = self.for_user or self.session_id not in batch.damaged
        if is_readable and batch.change(self.session_id, for_user=self.for_user).state.at_work:
            return False
        batch.delete(self.session_id)
        return True
