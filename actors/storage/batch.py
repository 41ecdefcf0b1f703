"""One transaction's work: load the sessions, answer each request by the rules, then write all rows at once.

A rule decides before anything is written, so a refusal needs no savepoint and never touches its neighbours.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import orjson
from attrs import frozen

from tercet.actors.request import Request
from tercet.actors.session.machine import commands, rules
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage import keyed_state, queries
from tercet.actors.storage.cache.hot import Entry
from tercet.actors.storage.engines.database import Sql, select_in
from tercet.actors.storage.leases import lease
from tercet.actors.storage.projections import SESSION_TABLES, Rows
from tercet.schema import codec
from tercet.schema.errors import TercetError
from tercet.schema.events import Record
from tercet.schema.values import Receipt

T = TypeVar("T")
Known: TypeAlias = Mapping[str, tuple[str, SessionState]]

RECENT_MODELS = 10
MAX_GRANTS = 1000
# Every node locks rows in the same order, so that batches cannot deadlock.
_LOCKED_HEADS = f"{queries.HEADS} ORDER BY id FOR UPDATE"


class Operation(Request[T], abc.ABC):
    """A write that is no session rule. It may refuse, with a `TercetError`, only before it has changed anything."""

    __slots__ = ()

    def session_ids(self) -> Sequence[str]:
        """The sessions to load and lock."""
        return ()

    @abc.abstractmethod
    def run(self, batch: "Batch") -> T: ...


class Batch:
    def __init__(self, sql: Sql, now: str, node: str | None, last_model: str | None) -> None:
        """`node` is this node's name where several share the database."""
        self.sql, self.now = sql, now
        self.rows = Rows()
        self.states: dict[str, SessionState] = {}
        self.committed: list[tuple[Change, list[Record]]] = []
        self.deleted: list[str] = []
        self.heads: dict[str, str | None] = {}
        self.entries: list[Entry] = []
        self.results: list[tuple[Any, Exception | None]] = []
        self.last_model = last_model
        self.refreshes_state = False
        self._node = node
        self._foreign_owners: set[str] = set()
        self._admissions: dict[str, commands.Admission] = {}

    def run(self, requests: Sequence[Request[Any]], cache: Mapping[str, SessionState], known: Known) -> None:
        self._load(requests, cache, known)
        for request in requests:
            try:
                result = request.run(self) if isinstance(request, Operation) else self._decide(request)
                self.results.append((result, None))
            except TercetError as refusal:
                self.results.append((None, refusal))
        self.flush()
        if self._node is not None:
            lease.announce(self.sql, self._node, list(self.heads), state_changed=bool(self.entries))

    def change(self, session_id: str, *, create: bool = False) -> Change:
        state = self.states.get(session_id)
        if state is None and not create:
            raise queries.no_session(session_id)
        state = state or SessionState(id=session_id)
        return Change(state, self.now, foreign=state.owner in self._foreign_owners)

    def keep(self, change: Change) -> None:
        """Makes a change part of this transaction."""
        state = change.state
        before = self.states.get(state.id)
        if not state.calls:
            state.message = None
        records: list[Record] = []
        if change.events or state.__dict__ != (before and before.__dict__):
            records, self.heads[state.id] = self.rows.add(change, new=before is None)
            self.states[state.id] = state
        self.committed.append((change, records))

    def delete(self, session_id: str) -> None:
        self.flush()
        self.sql.execute("DELETE FROM session WHERE id = ?", (session_id,))
        for table in SESSION_TABLES:
            self.sql.execute(f"DELETE FROM {table} WHERE session_id = ?", (session_id,))
        del self.states[session_id]
        self._admissions = {id: used for id, used in self._admissions.items() if used.session_id != session_id}
        self.heads[session_id] = None
        self.deleted.append(session_id)

    def flush(self) -> None:
        if self._node is not None:
            self.rows.sort_new()
        self.rows.write(self.sql)
        self.rows = Rows()

    def put_state(self, namespace: str, key: str, value: str | None, if_version: int | None) -> int:
        version, entry = keyed_state.put(self.sql, namespace, key, value, if_version)
        self.entries.append(entry)
        return version

    def _load(self, requests: Sequence[Request[Any]], cache: Mapping[str, SessionState], known: Known) -> None:
        unknown: set[str] = set()
        message_ids = []
        for request in requests:
            if not isinstance(request, commands.Command):
                assert isinstance(request, Operation)
                unknown.update(request.session_ids())
                continue
            if state := cache.get(request.session_id):
                self.states[state.id] = state
            else:
                unknown.add(request.session_id)
            if type(request) is commands.Admit and request.chosen:
                message_ids.append(request.data.id)
        if unknown:
            for id, head in select_in(
                self.sql, queries.HEADS if self._node is None else _LOCKED_HEADS, sorted(unknown)
            ):
                kept = known.get(id)
                self.states[id] = kept[1] if kept and kept[0] == head else self._decode(head)
        if message_ids:
            self._admissions = queries.admissions(self.sql, message_ids)
        if self._node is not None and any(state.owner not in (None, self._node) for state in self.states.values()):
            self._foreign_owners = lease.live_nodes(self.sql).keys() - {self._node}

    def _decode(self, head: str) -> SessionState:
        return queries.complete(self.sql, codec.decode(head, SessionState))

    def _decide(self, command: Any) -> object:
        change = self.change(command.session_id, create=type(command) is commands.Create)
        match command:
            case commands.Execute():
                return self._execute(change, command)
            case commands.Admit():
                return self._admit(change, command)
            case commands.AnswerPermission():
                return self._answer_permission(change, command)
        result = _RULES[type(command)](change, command)
        self.keep(change)
        return result

    def _admit(self, change: Change, command: commands.Admit) -> Receipt:
        receipt = rules.admit(change, command, self._admissions.get(command.data.id))
        self.keep(change)
        if not receipt.duplicate:
            self._admissions[receipt.id] = commands.Admission(receipt.session_id, receipt.admitted_seq, command.data)
        return receipt

    def _execute(self, change: Change, command: commands.Execute) -> SessionState:
        state = rules.execute(change, command)
        self.keep(change)
        if change.events and type(command.report) is commands.Settled:
            for result in command.report.results:
                if result.whole is not None:
                    self.rows.add_output(state, result.data.call_id, result.whole)
        if state.step is not None and state.step.model != self.last_model:
            self.last_model = state.step.model
            self._remember(
                keyed_state.MODELS_NAMESPACE, keyed_state.RECENT_MODELS_KEY, (state.step.model,), RECENT_MODELS
            )
        return state

    def _answer_permission(self, change: Change, command: commands.AnswerPermission) -> SessionState:
        state = change.state
        call = rules.asking(state, command.id)
        key = keyed_state.grants_key(state.workspace, state.directory, state.part(call.id).name)
        rules.answer_permission(change, command)
        self.keep(change)
        if command.answer == "always":
            self._remember(keyed_state.GRANTS_NAMESPACE, key, call.resources, MAX_GRANTS)
        return state

    def _remember(self, namespace: str, key: str, items: tuple[str, ...], limit: int) -> None:
        """Moves `items` to the front of a stored list."""
        if self._node is not None:
            keyed_state.lock(self.sql)
        known = keyed_state.get(self.sql, namespace, key).value or []
        latest = list(dict.fromkeys([*items, *known]))[:limit]
        if latest != known:
            self.put_state(namespace, key, orjson.dumps(latest).decode(), None)


_RULES: dict[type, Callable[[Change, Any], object]] = {
    commands.Create: rules.create,
    commands.Update: rules.update,
    commands.CancelInput: rules.cancel_input,
    commands.Resume: rules.resume,
    commands.Interrupt: rules.interrupt,
    commands.Abandon: rules.abandon,
    commands.Compact: rules.compact,
}


@frozen
class SetState(Operation[int]):
    """Stores JSON text, or deletes with `None`. Answers the new version."""

    namespace: str
    key: str
    value: str | None
    if_version: int | None

    def run(self, batch: Batch) -> int:
        return batch.put_state(self.namespace, self.key, self.value, self.if_version)


@frozen
class DeleteSession(Operation[bool]):
    """Deletes a session that is at rest and, if `at_seq` is given, unchanged. Answers whether it did."""

    session_id: str
    at_seq: int | None = None

    def session_ids(self) -> Sequence[str]:
        return (self.session_id,)

    def run(self, batch: Batch) -> bool:
        state = batch.change(self.session_id).state
        if state.status in ("running", "waiting") or self.at_seq not in (None, state.seq):
            return False
        batch.delete(self.session_id)
        return True
