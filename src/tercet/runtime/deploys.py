"""Serves the reads with which new code is tried on the open calls, from another process."""

from contextlib import suppress

import orjson

from tercet.actors.session.machine.state import OpenCall, SessionState
from tercet.actors.storage import queries
from tercet.actors.storage.engines.database import Sql
from tercet.actors.storage.pages import PAGE_BYTES
from tercet.runtime.core import Core
from tercet.schema import codec, events
from tercet.schema.arguments import check_integer
from tercet.schema.errors import Damaged
from tercet.schema.ids import CallId, SessionId
from tercet.schema.maintenance import CallPage, JournalEvent, JournalPage, StartedCall

PAGE_SESSIONS = 200


async def open_calls(core: Core, cursor: str | None) -> CallPage:
    return await core.store.scan(_page_of_calls, "" if cursor is None else SessionId.check(cursor, "cursor"))


async def journal(core: Core, session_id: str, call_id: str, after: int) -> JournalPage:
    place = events.CallPlace(session_id, CallId.check(call_id, "call_id"), check_integer(after, "after", 0))
    page, more = await core.store.scan(queries.journal_events, place)
    found = [JournalEvent(seq, data.tag, orjson.loads(codec.encode(data)), signal) for seq, data, signal in page]
    return JournalPage(tuple(found), more)


def _page_of_calls(sql: Sql, after: str) -> CallPage:
    statement = "SELECT id FROM session WHERE id > ? AND status NOT IN ('idle', 'failed') ORDER BY id LIMIT ?"
    ids, calls, size = [id for (id,) in sql.execute(statement, (after, PAGE_SESSIONS))], list[StartedCall](), 0
    for id in ids:
        with suppress(Damaged):
            calls += (found := _calls_of(sql, queries.state(sql, id)))
            size += sum(len(codec.encode(call)) for call in found)
        if size > PAGE_BYTES:
            return CallPage(tuple(calls), id)
    return CallPage(tuple(calls), ids[-1] if len(ids) == PAGE_SESSIONS else None)


def _calls_of(sql: Sql, state: SessionState) -> list[StartedCall]:
    prompt = events.PromptAdmitted("", "", "steer")
    if state.calls and state.metadata_seq:
        prompt = queries.event_data(sql, state.id, state.metadata_seq, events.PromptAdmitted)
    declared = {tool.get("name") for tool in prompt.tools}
    return [
        StartedCall(
            state.id,
            call.id,
            state.step_agent or state.agent,
            name,
            state.arguments(call),
            call.idempotency_key,
            call.repeats,
            state.owned_by,
            (state.metadata or {}) | ({} if prompt.from_user else prompt.metadata or {}),
            prompt.metadata,
            _places(sql, state, call),
        )
        for call in state.calls
        if (name := state.part(call.id).name) not in declared and not call.answers_with
    ]


def _places(sql: Sql, state: SessionState, call: OpenCall) -> tuple[events.CallPlace, ...]:
    """Oldest first."""
    places, earlier = [events.CallPlace(state.id, call.id, state.message_seq)], call.continues
    while earlier:
        places.append(earlier)
        earlier = queries.continued_call(sql, earlier)
    return tuple(reversed(places)) if call.has_journal else ()
