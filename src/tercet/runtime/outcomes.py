"""Waiting for outcomes. Each is read from the log, so it is the same afterwards, after a restart and on any node."""

from functools import partial

import trio

from tercet.actors.hub import Watch
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.services import Services
from tercet.actors.storage import queries
from tercet.schema.values import Outcome


async def of_input(services: Services, session_id: str, input_id: str) -> Outcome:
    await trio.lowlevel.checkpoint_if_cancelled()
    store = services.store
    watch = Watch(session_id, None if store.shared else input_id)
    with services.hub.following(watch):
        in_drain = False
        # The writer's own copy shows that an input is still at work, which spares a read.
        if (state := store.published(session_id)) and state.status == "running":
            watch.promoted_seq = dict(state.awaited).get(input_id)
            in_drain = watch.promoted_seq is not None or any(pending.id == input_id for pending in state.pending)
        if in_drain:
            await watch.news()
        while watch.outcome is None:
            read = partial(store.read, queries.input_outcome, session_id, input_id)
            input_state, watch.promoted_seq, status, outcome = await store.patiently(read)
            in_drain = status == "running" or (in_drain and status == "waiting")
            if input_state == "cancelled":
                outcome = Outcome("cancelled")
            elif input_state == "held" and not in_drain:
                outcome = Outcome("held", error=(await store.head(session_id)).error)
            if outcome is not None:
                await trio.lowlevel.checkpoint()
                return outcome
            await watch.news()
    return watch.outcome


async def at_rest(services: Services, session_id: str) -> Outcome:
    """The latest outcome, once the session is idle or failed."""
    store, watch = services.store, Watch(session_id, None)
    with services.hub.following(watch):
        while (state := await store.patiently(partial(store.head, session_id))).status not in ("idle", "failed"):
            await watch.news()
    return await store.patiently(partial(store.read, queries.latest_outcome, session_id, state.seq))


async def of_work(services: Services, state: SessionState) -> Outcome:
    """How the work that is under way in `state` ends, even if more follows at once."""
    store, watch = services.store, Watch(state.id, None)
    with services.hub.following(watch):
        while not (seq := await store.patiently(partial(store.read, queries.first_rest, state.id, state.seq))):
            await store.patiently(partial(store.head, state.id))
            await watch.news()
    return await store.patiently(partial(store.read, queries.latest_outcome, state.id, seq))
