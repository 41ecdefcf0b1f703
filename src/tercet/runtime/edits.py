"""Serves an edit and `regenerate`. Each takes messages back and asks for new work, in one transaction."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from attrs import evolve

from tercet.actors.session.machine import commands
from tercet.actors.session.machine.state import Head, SessionState
from tercet.actors.storage import queries, revert_points
from tercet.runtime import stops
from tercet.runtime.core import Core
from tercet.schema.errors import Conflict, NotFound
from tercet.schema.ids import MessageId
from tercet.schema.values import Receipt, Session

T = TypeVar("T")

ATTEMPTS = 20


async def replace(core: Core, command: commands.Admit, message_id: str) -> Receipt:
    async def write(head: Head) -> Receipt:
        data = await core.store.scan(revert_points.revert_to, head.id, message_id)
        return await core.store.write(evolve(command, replacing=commands.Cut(data, head.log_id, head.seq)))

    async def is_id_in_use() -> bool:
        return command.chosen and bool(await core.store.read(queries.admissions, [command.data.id]))

    await core.store.head(command.session_id)
    try:
        if not await is_id_in_use():
            await core.store.scan(revert_points.position, command.session_id, message_id)
            return await _at_rest(core, command.session_id, write, unless=is_id_in_use)
    except (NotFound, _Overtaken):
        if not await is_id_in_use():
            raise
    # An exact retry, or a conflict.
    return await core.store.write(command)


async def regenerate(core: Core, session_id: str, message_id: str | None) -> Session:
    async def write(head: Head) -> SessionState:
        if (data := await core.store.scan(revert_points.regeneration, session_id, message_id)) is None:
            return await core.store.write(commands.Resume(session_id, core.lack))
        return await core.store.write(commands.Revert(session_id, commands.Cut(data, head.log_id, head.seq), core.lack))

    await core.store.head(session_id)
    if message_id is not None:
        await core.store.scan(revert_points.position, session_id, MessageId.check(message_id, "message_id"))
    return (await _at_rest(core, session_id, write)).view()


class _Overtaken(Conflict):
    """The same request, sent twice, has been carried out meanwhile."""


async def _at_rest(
    core: Core,
    session_id: str,
    write: Callable[[Head], Awaitable[T]],
    unless: Callable[[], Awaitable[bool]] | None = None,
) -> T:
    for _ in range(ATTEMPTS):
        head = await core.store.head(session_id)
        if unless and await unless():
            raise _Overtaken
        if head.at_work:
            await stops.stop_for_good(core, session_id)
            continue
        with suppress(commands.Outdated):
            return await write(head)
    raise Conflict(f"{session_id} keeps getting new work: leave it alone, and try again")
