import pytest

from support.agents import ask
from tercet.actors.session.history import History
from tercet.actors.session.machine.commands import Stale
from tercet.actors.storage import queries


async def test_a_drain_that_has_lost_its_claim_never_gets_a_history_that_was_reverted_meanwhile(host, stage):
    async with host.open() as session:
        await ask(session, "first", id="msg_1")
        store = host.runtime._core.store
        paused_at = await store.read(queries.state, session.id)
        await ask(session, "instead", replaces="msg_1")
    async with host.open():
        with pytest.raises(Stale):
            await History().refresh(host.runtime._core.store, paused_at, "scripted", False)
