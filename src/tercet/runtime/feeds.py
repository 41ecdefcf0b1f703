"""Serves the verbs of the feed. `schema/feed.py` declares them."""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

import trio

from tercet.actors.hub import Follower
from tercet.actors.storage.feed import taking
from tercet.runtime.core import Core
from tercet.schema.arguments import MAX_PAGE, check_integer, check_workspace_name
from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.feed import Notice
from tercet.schema.times import seconds_until

T = TypeVar("T")

MAX_WAIT_SECONDS, MAX_HOLD_SECONDS = 3600, 86_400
PATIENCE_SECONDS = 60
"""How long a call rides out a database server that is away."""


async def create_feed(core: Core, name: str) -> None:
    creation = taking.CreateFeed(check_workspace_name(name, "name"))
    await _patiently(core, partial(core.store.write, creation))
    # A transaction that began before the feed was there writes no notice, so it must not commit after this returns.
    writers = partial(_patiently, core, partial(core.store.read, core.store.placement.other_writers))
    earlier = await writers()
    while earlier:
        await trio.sleep(0.01)
        earlier &= await writers()


async def delete_feed(core: Core, name: str) -> None:
    deletion, is_gone = taking.DeleteFeed(check_workspace_name(name, "name")), False
    while not is_gone:
        is_gone = await core.store.write(deletion)


async def take_notices(
    core: Core, name: str, limit: int, wait_seconds: float, hold_seconds: float
) -> tuple[Notice, ...]:
    check_workspace_name(name, "name")
    _check_seconds(hold_seconds, "hold_seconds", MAX_HOLD_SECONDS)
    take = taking.Take(name, check_integer(limit, "limit", 1, MAX_PAGE), hold_seconds)
    deadline = trio.current_time() + _check_seconds(wait_seconds, "wait_seconds", MAX_WAIT_SECONDS)
    store, placement = core.store, core.store.placement
    with placement.takers.following(taker := Follower(name)):
        while True:
            due = await _patiently(core, partial(store.read, taking.next_due, name))
            seconds = math.inf if due is None else seconds_until(due, placement.now()) if due else 0
            if seconds <= 0:
                if taken := await _patiently(core, partial(store.write, take)):
                    return tuple(taken)
            elif trio.current_time() >= deadline:
                return ()
            else:
                with trio.move_on_at(min(deadline, trio.current_time() + seconds)):
                    await taker.news()


async def ack_notices(core: Core, name: str, ids: Sequence[str]) -> None:
    check_workspace_name(name, "name")
    if not isinstance(ids, list | tuple):
        raise InvalidParams(f"ids must be a list of ids, not {type(ids).__name__}")
    if len(ids) > MAX_PAGE:
        raise LimitExceeded(f"ids has {len(ids):,} entries, and the limit is {MAX_PAGE:,}")
    if places := [taking.place_of(id) for id in ids]:
        await _patiently(core, partial(core.store.write, taking.Acknowledge(name, places)))


async def _patiently(core: Core, repeatable: Callable[[], Awaitable[T]]) -> T:
    deadline = trio.current_time() + PATIENCE_SECONDS
    while True:
        try:
            return await repeatable()
        except core.store.placement.passing_faults:
            if trio.current_time() >= deadline:
                raise
            await trio.sleep(0.25)


def _check_seconds(value: float, field: str, most: int) -> float:
    if type(value) not in (int, float) or not 0 <= value <= most:
        raise InvalidParams(f"{field} must be a number from 0 to {most:,}, not {value!r:.60}")
    return value
