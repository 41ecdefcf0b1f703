"""Actors that crash inside a live runtime. The faults are planted, since no input should cause one."""

import pytest

import tercet
from support.agents import Hold, ask, call, tags, tool_parts
from tercet.actors.session.drain import Drain
from tercet.actors.session.followers import SessionHub
from tercet.supervision import RestartPolicy, TooManyRestarts

pytestmark = pytest.mark.usefixtures("crashes")


class Fault(Exception):
    pass


@pytest.fixture
def plant(monkeypatch):
    def plant(owner, name, when):
        """Has a method raise whenever `when(self)` is true."""
        real = getattr(owner, name)

        def faulty(self, *arguments, **options):
            if when(self):
                raise Fault("planted")
            return real(self, *arguments, **options)

        monkeypatch.setattr(owner, name, faulty)

    return plant


def restarts(runtime):
    return {child.name: child.restarts for child in runtime.statistics().children}


async def test_a_crashed_session_actor_is_recovered_and_disturbs_no_other(host, stage, plant):
    stage.script, hold, faults = [calm := Hold("calm"), call("effect", label="a")], stage.hold("a"), [True]
    plant(Drain, "nudge", lambda drain: faults and faults.pop())
    async with host.open() as session:
        neighbour = await host.runtime.create_session()
        await neighbour.prompt("go")
        await calm.reached.wait()
        await session.prompt("go", id="msg_go")
        await hold.reached.wait()
        await session.prompt("steer")
        assert (await session.wait("msg_go")).status == "completed"
        assert [part.error for part in await tool_parts(session)] == ["Tool execution interrupted"]
        calm.release()
        assert (await neighbour.wait()).text == "calm"
        assert restarts(host.runtime) == {"storage": 0, "hub": 0, "sessions": 1, "courier": 0, "recovery": 0}
    assert stage.effects == ["a"]


async def test_a_session_actor_that_keeps_crashing_is_failed_alone_and_can_be_resumed(host, stage, plant, monkeypatch):
    monkeypatch.setattr("tercet.supervision.tree.RestartPolicy", lambda **_: RestartPolicy(first_delay_seconds=0))
    doomed = {"ses_1"}
    plant(Drain, "run", lambda drain: drain._session_id in doomed)
    async with host.open() as session:
        await session.prompt("go")
        assert "planted" in (await session.wait()).error.message
        assert (await session.get()).status == "failed"
        assert (await ask(await host.runtime.create_session())).status == "completed"
        doomed.clear()
        assert (await session.resume()).status == "completed"


async def test_a_crashed_storage_actor_restarts_its_dependants_and_no_caller_hangs(host, stage, plant, nursery):
    stage.script, hold, faults = [call("effect", label="a")], stage.hold("a"), []
    plant(SessionHub, "committed", lambda _: faults and faults.pop())
    async with host.open() as session, session.subscribe() as stream:
        await session.prompt("go", id="msg_go")
        await hold.reached.wait()
        faults.append(True)
        with pytest.raises(tercet.Unavailable):
            await session.prompt("unsure", id="msg_unsure")
        assert (await session.prompt("unsure", id="msg_unsure")).duplicate
        assert (await session.wait("msg_go")).status == "completed"
        last, seen = (await session.get()).seq, []
        async for item in stream:
            seen += [item.seq] if isinstance(item, tercet.Event) else []
            if len(seen) == last:
                break
        assert seen == list(range(1, last + 1))
        assert restarts(host.runtime) == {"storage": 1, "hub": 1, "sessions": 1, "courier": 1, "recovery": 1}
        assert (await tags(session)).count("step.recovered") == 1
    assert stage.effects == ["a"]


async def test_a_storage_actor_that_keeps_crashing_reaches_the_host(host, plant, monkeypatch):
    monkeypatch.setattr("tercet.supervision.supervisor.RestartPolicy", lambda: RestartPolicy(first_delay_seconds=0))
    with pytest.raises(TooManyRestarts, match="storage crashed with Fault"):
        async with host.open() as session:
            plant(SessionHub, "committed", lambda _: True)
            for _ in range(100):
                with pytest.raises(tercet.Unavailable):
                    await session.update(title="again")
