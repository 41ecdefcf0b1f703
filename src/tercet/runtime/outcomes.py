"""Waiting for outcomes, which `machine/outcome.py` defines."""

from functools import partial

import trio

from tercet.actors.session.followers import Watch
from tercet.actors.session.machine import outcome
from tercet.actors.session.machine.state import Head
from tercet.actors.session.services import Services
from tercet.actors.storage import queries
from tercet.schema.values import Outcome


async def of_input(services: Services, session_id: str, input_id: str) -> Outcome:
    await trio.lowlevel.checkpoint_if_cancelled()
    store = services.store
    watch = Watch(session_id)
    with services.hub.following(watch):
        # The writer's own copy spares the reads, while it has the input.
        in_drain = (recent := store.current(session_id)) is not None and recent.is_working_on(input_id)
        if in_drain:
            await watch.news()
            if (recent := store.current(session_id)) and (found := recent.outcomes.get(input_id)):
                return found
        while True:
            read = partial(store.read, queries.input_outcome, session_id, input_id)
            input_state, status, found = await store.patiently(read)
            in_drain = status == "running" or (in_drain and status == "waiting")
            error = (await store.head(session_id)).error if input_state == "held" and not in_drain else None
            if found := found or outcome.of_unpromoted(input_state, in_drain, error):
                await trio.lowlevel.checkpoint()
                return found
            await watch.news()


async def at_rest(services: Services, session_id: str) -> Outcome:
    """The latest outcome, once the session is idle or failed."""
    store, watch = services.store, Watch(session_id)
    with services.hub.following(watch):
        while (state := await store.patiently(partial(store.head, session_id))).at_work:
            await watch.news()
    return await store.patiently(partial(store.read, queries.latest_outcome, session_id, state.seq))


async def of_work(services: Services, state: Head) -> Outcome:
    """How the work that is under way in `state` ends, even if more follows at once."""
    store, watch = services.store, Watch(state.id)
    with services.hub.following(watch):
        while not (seq := await store.patiently(partial(store.read, queries.first_rest, state.id, state.seq))):
            await store.patiently(partial(store.head, state.id))
            await watch.news()
    return await store.patiently(partial(store.read, queries.latest_outcome, state.id, seq))
