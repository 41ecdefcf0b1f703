"""Waiting for outcomes, which `machine/outcome.py` defines."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import trio
from attrs import evolve

from tercet.actors.session.followers import Watch
from tercet.actors.session.machine import outcome
from tercet.actors.session.machine.state import Head
from tercet.actors.session.services import Services
from tercet.actors.storage import queries
from tercet.actors.storage.engines.database import Sql
from tercet.schema.json import copy_json
from tercet.schema.values import Outcome

T = TypeVar("T")


async def of_input(services: Services, session_id: str, input_id: str) -> Outcome:
    await trio.lowlevel.checkpoint_if_cancelled()
    store, hub, in_drain = services.store, services.hub, False
    read = partial(store.read, queries.input_outcome, session_id, input_id)

    def is_answering() -> bool:
        """If the writer's own copy says so, the commit that ends the work will bring the outcome."""
        return (state := store.current(session_id)) is not None and input_id in state.answering

    if not is_answering():
        with hub.following_input(session_id, input_id) as queued:
            while (await store.patiently(read))[0] in ("pending", "later"):
                await queued.news()
    with hub.following(watch := Watch(session_id)):
        if is_answering():
            await watch.news()
            if found := watch.outcomes.get(input_id):
                return found if found.value is None else evolve(found, value=copy_json(found.value))
        while True:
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
    seq = await _first(services, state, queries.first_rest)
    return await services.store.patiently(partial(services.store.read, queries.latest_outcome, state.id, seq))


async def of_compaction(services: Services, state: Head) -> Outcome:
    return await _first(services, state, queries.compaction_outcome)


async def _first(services: Services, state: Head, query: Callable[[Sql, str, int], T | None]) -> T:
    """Waits until `query` finds something in the log after `state`."""
    store, watch = services.store, Watch(state.id)
    with services.hub.following(watch):
        while (found := await store.patiently(partial(store.read, query, state.id, state.seq))) is None:
            await store.patiently(partial(store.head, state.id))
            await watch.news()
    return found
