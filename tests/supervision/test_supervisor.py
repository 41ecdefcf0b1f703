import math

import pytest
import trio

from support.actors import Boom, Crash, Echo, Leave, Sleep
from tercet import InvalidParams, NotFound, Unavailable
from tercet.actors import ActorStopped, OutcomeUnknown
from tercet.supervision import RestartPolicy, Supervisor, TooManyRestarts


def states(supervisor):
    return {child.name: (child.state, child.restarts) for child in supervisor.statistics().children}


@pytest.mark.parametrize("strategy", ["one_for_one", "rest_for_one"])
@pytest.mark.parametrize(
    ("restart", "last_message", "restarted"),
    [
        ("permanent", Leave, True),
        ("permanent", Crash, True),
        ("transient", Leave, False),
        ("transient", Crash, True),
        ("temporary", Leave, False),
        ("temporary", Crash, False),
    ],
)
async def test_who_restarts(nursery, autojump_clock, journal, strategy, restart, last_message, restarted):
    supervisor = Supervisor(strategy=strategy)
    supervisor.add("before", journal.actor)
    child = supervisor.add("child", journal.actor, restart=restart)
    supervisor.add("after", journal.actor)
    await nursery.start(supervisor.run)
    child.tell_nowait(last_message())
    queued = child.ask_nowait(Echo("next"))
    if restarted:
        assert await queued.wait() == "next"
    else:
        with pytest.raises(ActorStopped):
            await queued.wait()
    await trio.sleep(1)
    assert states(supervisor) == {
        "before": ("running", 0),
        "child": ("running", 1) if restarted else ("stopped", 0),
        "after": ("running", int(restarted and strategy == "rest_for_one")),
    }


async def test_rest_for_one_ends_dependants_in_reverse_and_starts_them_in_order(nursery, autojump_clock, journal):
    supervisor = Supervisor(strategy="rest_for_one")
    _, b, c, _ = [supervisor.add(name, journal.actor) for name in "abcd"]
    temporary = supervisor.add("e", journal.actor, restart="temporary")
    await nursery.start(supervisor.run)
    taken, queued = c.ask_nowait(Sleep(99)), c.ask_nowait(Echo(1))
    await trio.sleep(1)
    journal.clear()
    await b.tell(Crash())
    await trio.sleep(1)
    assert journal == ["end b", "end e", "end d", "end c", "start b", "start c", "start d"]
    assert await queued.wait() == 1
    with pytest.raises(OutcomeUnknown):
        await taken.wait()
    with pytest.raises(ActorStopped):
        await temporary.tell("hello")


async def test_the_request_that_an_actor_crashed_on_is_never_delivered_again(nursery, autojump_clock, journal, caplog):
    supervisor = Supervisor()
    address = supervisor.add("a", journal.actor)
    await nursery.start(supervisor.run)
    with pytest.raises(OutcomeUnknown):
        await address.ask(Crash())
    assert await address.ask(Echo(1)) == 1
    assert journal == ["start a", "end a", "start a"]
    assert [(record.getMessage(), record.exc_info[0]) for record in caplog.records] == [("a crashed", Boom)]


async def test_restarts_back_off_up_to_a_cap_and_start_over_after_a_quiet_time(nursery, autojump_clock, journal):
    async def delay_after_a_crash():
        before = trio.current_time()
        await address.tell(Crash())
        await address.ask(Echo())
        return trio.current_time() - before

    supervisor = Supervisor(policy=RestartPolicy(max_restarts=None, first_delay_seconds=1, max_delay_seconds=5))
    address = supervisor.add("a", journal.actor)
    await nursery.start(supervisor.run)
    assert [await delay_after_a_crash() for _ in range(5)] == [1, 2, 4, 5, 5]
    await trio.sleep(31)
    assert await delay_after_a_crash() == 1


async def test_one_restart_too_many_stops_every_child_and_reaches_the_host(autojump_clock, journal):
    supervisor = Supervisor(policy=RestartPolicy(max_restarts=2))
    supervisor.add("calm", journal.actor)
    address = supervisor.add("wild", journal.actor)
    for _ in range(3):
        address.tell_nowait(Crash())
    queued = address.ask_nowait(Echo())
    with pytest.raises(TooManyRestarts, match=r"2 restarts.*wild crashed with Boom") as caught:
        await supervisor.run()
    assert isinstance(caught.value.__cause__, Boom)
    assert (journal.count("start wild"), journal[-1]) == (3, "end calm")
    with pytest.raises(ActorStopped):
        await queued.wait()


async def test_each_child_is_ready_before_the_next_starts_and_they_stop_in_reverse(nursery, autojump_clock, journal):
    async def slow(mailbox):
        await trio.sleep(3)
        journal.append("ready slow")
        await mailbox.wait_stopping()
        await trio.sleep(3)
        journal.append("end slow")

    supervisor = Supervisor()
    for name, actor in [("first", journal.actor), ("slow", slow), ("last", journal.actor)]:
        supervisor.add(name, actor)
    await nursery.start(supervisor.run)
    assert journal == ["start first", "ready slow", "start last"]
    await supervisor.stop()
    assert journal[3:] == ["end last", "end slow", "end first"]


async def test_a_crash_during_the_first_start_is_raised_as_it_is(nursery, journal):
    async def broken(mailbox):
        raise Boom

    supervisor = Supervisor()
    for name, actor in [("first", journal.actor), ("broken", broken), ("last", journal.actor)]:
        supervisor.add(name, actor)
    with pytest.raises(Boom):
        await nursery.start(supervisor.run)
    assert journal == ["start first", "end first"]


async def test_a_child_that_is_never_ready_is_named(autojump_clock):
    async def mute(mailbox):
        await trio.sleep_forever()

    supervisor = Supervisor()
    supervisor.add("mute", mute)
    with pytest.raises(Unavailable, match=r"mute never .* mailbox.ready"):
        await supervisor.run()


async def test_a_stop_gives_queued_messages_the_grace_and_answers_every_request(nursery, autojump_clock, journal):
    async def refused_while_waiting_for_room():
        with pytest.raises(ActorStopped):
            await address.tell("late")

    supervisor = Supervisor()
    address = supervisor.add("a", journal.actor, capacity=3, grace_seconds=5)
    await nursery.start(supervisor.run)
    await address.tell(Sleep(2))
    await trio.sleep(1)
    in_time, too_slow, never_taken = [address.ask_nowait(each) for each in (Sleep(1), Sleep(99), Echo())]
    async with trio.open_nursery() as senders:
        senders.start_soon(refused_while_waiting_for_room)
        await trio.sleep(0.5)
        await supervisor.stop()
    assert trio.current_time() == 6.5
    await in_time.wait()
    with pytest.raises(OutcomeUnknown):
        await too_slow.wait()
    with pytest.raises(ActorStopped):
        await never_taken.wait()


async def test_under_host_cancellation_a_later_childs_last_write_still_lands(autojump_clock, journal):
    async def writer(mailbox):
        try:
            await mailbox.wait_stopping()
        finally:
            with trio.CancelScope(shield=True):
                journal.append(await store.ask(Echo("last write")))

    supervisor = Supervisor()
    store = supervisor.add("store", journal.actor)
    supervisor.add("writer", writer)
    with trio.move_on_after(1):
        await supervisor.run()
    assert journal == ["start store", "last write", "end store"]
    assert trio.current_time() == 1


async def test_cancelling_a_stop_leaves_it_under_way(nursery, autojump_clock, journal):
    supervisor = Supervisor()
    reply = supervisor.add("a", journal.actor).ask_nowait(Sleep(3))
    await nursery.start(supervisor.run)
    with trio.move_on_after(1):
        await supervisor.stop()
    await supervisor.wait_stopped()
    await reply.wait()
    assert supervisor.statistics().state == "stopped"


async def test_stopping_a_supervisor_that_has_not_run_returns_and_starts_nothing(nursery, autojump_clock, journal):
    supervisor = Supervisor()
    reply = supervisor.add("a", journal.actor).ask_nowait(Echo())
    with trio.fail_after(1):
        await supervisor.stop()
        await nursery.start(supervisor.run)
    with pytest.raises(ActorStopped):
        await reply.wait()
    assert journal == []


async def test_a_supervisor_runs_once(nursery):
    supervisor = Supervisor("tree")
    await nursery.start(supervisor.run)
    with pytest.raises(InvalidParams, match="tree has already been run"):
        await supervisor.run()
    with pytest.raises(InvalidParams, match="tree has already been run"):
        Supervisor().nest(supervisor)
    assert supervisor.statistics().state == "running"


async def test_a_nested_supervisor_that_gives_up_is_restarted_with_its_addresses(nursery, autojump_clock, journal):
    outer, inner = Supervisor(), Supervisor("inner", policy=RestartPolicy(max_restarts=0))
    calm, wild = inner.add("calm", journal.actor), inner.add("wild", journal.actor)
    outer.add("outside", journal.actor)
    outer.nest(inner)
    await nursery.start(outer.run)
    await wild.tell(Crash())
    assert (await wild.ask(Echo(1)), await calm.ask(Echo(2))) == (1, 2)
    assert states(outer) == {"outside": ("running", 0), "inner": ("running", 1)}
    assert states(inner) == {"calm": ("running", 1), "wild": ("running", 1)}
    await outer.stop()
    assert journal[-3:] == ["end wild", "end calm", "end outside"]


async def test_a_nested_supervisor_can_be_stopped_by_itself(nursery, autojump_clock, journal):
    outer, inner = Supervisor(), Supervisor("inner")
    inner.add("a", journal.actor)
    outer.nest(inner)
    await nursery.start(outer.run)
    await inner.stop()
    await trio.sleep(60)
    assert states(outer) == {"inner": ("stopped", 0)}


@pytest.mark.parametrize("strategy", ["one_for_one", "rest_for_one"])
async def test_children_come_and_go_while_it_runs(nursery, autojump_clock, journal, strategy):
    supervisor = Supervisor(strategy=strategy)
    await nursery.start(supervisor.run)
    await supervisor.add("b", journal.actor).ask(Echo())
    first = supervisor.add("a", journal.actor)
    await first.ask(Echo())
    reply = first.ask_nowait(Sleep(1))
    await supervisor.remove("a")
    await reply.wait()
    with pytest.raises(ActorStopped):
        first.tell_nowait("gone")
    assert await supervisor.add("a", journal.actor).ask(Echo(2)) == 2
    assert journal == ["start b", "start a", "end a", "start a"]


async def test_a_child_can_be_removed_while_it_waits_to_restart(nursery, autojump_clock, journal):
    supervisor = Supervisor(policy=RestartPolicy(first_delay_seconds=5))
    address = supervisor.add("a", journal.actor)
    await nursery.start(supervisor.run)
    await address.tell(Crash())
    await trio.sleep(1)
    assert states(supervisor) == {"a": ("restarting", 0)}
    await supervisor.remove("a")
    await trio.sleep(60)
    assert journal == ["start a", "end a"]


async def test_cancelling_a_removal_skips_the_grace(nursery, autojump_clock, journal):
    supervisor = Supervisor()
    reply = supervisor.add("a", journal.actor, grace_seconds=60).ask_nowait(Sleep(30))
    await nursery.start(supervisor.run)
    with trio.move_on_after(1):
        await supervisor.remove("a")
    assert journal[-1] == "end a"
    with pytest.raises(OutcomeUnknown):
        await reply.wait()
    assert (trio.current_time(), states(supervisor)) == (1, {})


async def test_a_child_that_removes_itself_does_not_deadlock(nursery, autojump_clock):
    async def resign(mailbox):
        mailbox.ready()
        await supervisor.remove(mailbox.name)

    supervisor = Supervisor()
    supervisor.add("a", resign)
    await nursery.start(supervisor.run)
    await trio.sleep(60)
    assert states(supervisor) == {}


async def test_mistakes_are_named_and_change_nothing(journal):
    supervisor = Supervisor()
    supervisor.add("a", journal.actor)
    mistakes = {
        "strategy": lambda: Supervisor(strategy="one_for_all"),
        "max_restarts": lambda: RestartPolicy(max_restarts=-1),
        "first_delay_seconds": lambda: RestartPolicy(first_delay_seconds=math.nan),
        "already has a child": lambda: supervisor.add("a", journal.actor),
        "async function": lambda: supervisor.add("b", None),
        "restart": lambda: supervisor.add("b", journal.actor, restart="always"),
        "capacity": lambda: supervisor.add("b", journal.actor, capacity=0),
        "grace_seconds": lambda: supervisor.add("b", journal.actor, grace_seconds=-1),
    }
    for named, mistake in mistakes.items():
        with pytest.raises(InvalidParams, match=named):
            mistake()
    with pytest.raises(NotFound, match="'b'"):
        await supervisor.remove("b")
    assert list(states(supervisor)) == ["a"]
