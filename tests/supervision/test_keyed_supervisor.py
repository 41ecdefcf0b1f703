import contextlib
import contextvars
import random

import pytest
import trio

from support.actors import Boom, Crash, Echo, Leave, Sleep
from tercet import InvalidParams
from tercet.actors import ActorStopped, MailboxFull, OutcomeUnknown
from tercet.supervision import KeyedSupervisor, RestartPolicy, Supervisor


@pytest.fixture
def start(nursery, journal):
    async def start(actor=journal.keyed, **options):
        keyed = KeyedSupervisor("k", actor, **options)
        await nursery.start(keyed.run)
        return keyed

    return start


async def test_a_child_starts_on_demand_lingers_and_is_dropped(start, autojump_clock, journal):
    keyed = await start(linger_seconds=60)
    for _ in range(3):
        await keyed.ask("a", Echo())
        await trio.sleep(59)
    assert journal == ["start k/a"]
    await trio.sleep(5)
    assert "a" not in keyed
    await keyed.ask("a", Echo())
    assert journal == ["start k/a", "end k/a", "start k/a"]


async def test_no_message_is_lost_to_a_drop_and_no_key_has_two_actors(start, autojump_clock):
    received, running, starts, chance = [], set(), [], random.Random(1)

    async def actor(key, mailbox):
        starts.append(key in running)
        running.add(key)
        async for message in mailbox:
            received.append((key, message))
        await trio.sleep(0.5)
        running.remove(key)

    keyed = await start(actor, linger_seconds=1, max_idle=2)
    sent = [(chance.randrange(4), number) for number in range(500)]
    for key, number in sent:
        keyed.tell_nowait(key, number)
        await trio.sleep(chance.choice([0, 0, 0.25, 0.5, 1]))
    await keyed.stop()
    assert sorted(received, key=lambda pair: pair[0]) == sorted(sent)
    assert len(starts) > 50
    assert not any(starts)


@pytest.mark.parametrize("reason", ["owes a reply", "is busy"])
async def test_a_child_with_work_between_messages_is_dropped_only_after_it(start, autojump_clock, reason):
    async def actor(key, mailbox):
        async def work(request):
            await trio.sleep(100)
            if reason == "is busy":
                mailbox.busy = False
            else:
                request.reply(None)

        async with trio.open_nursery() as nursery:
            async for request in mailbox:
                if reason == "is busy":
                    mailbox.busy = True
                    request.reply(None)
                nursery.start_soon(work, request)

    keyed = await start(actor, linger_seconds=1)
    with trio.move_on_after(1):
        await keyed.ask("a", Echo())
    await trio.sleep(90)
    assert ("a" in keyed, keyed.working) == (True, 1)
    await trio.sleep(20)
    assert "a" not in keyed


async def test_idle_children_are_bounded_and_the_longest_idle_goes_first(start, autojump_clock):
    keyed = await start(max_idle=2)
    for key in "abac":
        await keyed.ask(key, Echo())
    assert [key for key in "abc" if key in keyed] == ["a", "c"]


async def test_at_the_limit_an_idle_child_makes_room_and_working_ones_do_not(start, autojump_clock):
    keyed = await start(max_children=2)
    await keyed.ask("idle", Echo())
    await keyed.tell("a", Sleep(9))
    await keyed.tell("b", Sleep(9))
    with pytest.raises(MailboxFull, match="2 children at work"):
        await keyed.tell("c", Sleep(9))
    assert [child.name for child in keyed.statistics().children] == ["a", "b"]


async def test_a_crashed_child_restarts_alone_with_its_queue(start, autojump_clock, journal):
    keyed = await start()
    await keyed.ask("calm", Echo())
    keyed.tell_nowait("wild", Crash())
    assert await keyed.ask("wild", Echo(1)) == 1
    with pytest.raises(OutcomeUnknown):
        await keyed.ask("wild", Crash())
    await keyed.ask("wild", Echo())
    assert (journal.count("start k/calm"), keyed.statistics().restarts) == (1, 2)


async def test_each_child_has_a_budget_of_its_own(start, autojump_clock):
    given_up = []

    async def on_give_up(key, error):
        given_up.append((key, type(error.__cause__)))
        raise Boom("a fault of the hook harms nothing")

    keyed = await start(policy=RestartPolicy(max_restarts=2), on_give_up=on_give_up)
    for key in ["a", "a", "b", "b", "wild", "wild", "wild"]:
        keyed.tell_nowait(key, Crash())
    with pytest.raises(ActorStopped):
        await keyed.ask("wild", Echo())
    assert [await keyed.ask(key, Echo(key)) for key in ("a", "b", "wild")] == ["a", "b", "wild"]
    assert given_up == [("wild", Boom)]


async def test_a_message_sent_while_it_gives_up_goes_to_a_fresh_child_afterwards(start, autojump_clock, journal):
    async def on_give_up(key, error):
        await trio.sleep(5)
        journal.append("gave up")

    keyed = await start(policy=RestartPolicy(max_restarts=0), on_give_up=on_give_up)
    await keyed.tell("a", Crash())
    await trio.sleep(1)
    assert await keyed.ask("a", Echo(1)) == 1
    assert journal == ["start k/a", "end k/a", "gave up", "start k/a"]


async def test_a_child_that_returns_is_dropped_unless_messages_wait(start, autojump_clock):
    keyed = await start()
    keyed.tell_nowait("a", Leave())
    assert await keyed.ask("a", Echo(1)) == 1
    await keyed.tell("a", Leave())
    await trio.sleep(1)
    assert "a" not in keyed


async def test_a_stop_gives_all_children_one_grace_together(start, autojump_clock, journal):
    keyed = await start(grace_seconds=5)
    for key in range(10):
        keyed.tell_nowait(key, Sleep(4 if key else 99))
        keyed.tell_nowait(key, f"finished {key}")
    await keyed.stop()
    assert trio.current_time() == 5
    assert {line for line in journal if "finished" in line} == {f"finished {key}" for key in range(1, 10)}
    with pytest.raises(ActorStopped):
        keyed.tell_nowait(1, "late")


async def test_a_child_that_fails_as_it_is_cancelled_does_not_fail_the_stop(start, autojump_clock, caplog):
    async def fail_on_cancel():
        try:
            await trio.sleep_forever()
        finally:
            raise Boom

    async def actor(key, mailbox):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_on_cancel)
            await trio.sleep_forever()

    keyed = await start(actor)
    await keyed.tell("a", "hello")
    await keyed.stop()
    assert "k/a crashed" in caplog.text


async def test_queued_messages_outlive_a_restart_of_the_whole_supervisor(nursery, autojump_clock, journal):
    tree, keyed = Supervisor(strategy="rest_for_one"), KeyedSupervisor("k", journal.keyed)
    store = tree.add("store", journal.actor)
    tree.nest(keyed)
    await nursery.start(tree.run)
    await keyed.tell("a", Sleep(99))
    store.tell_nowait(Crash())
    assert await keyed.ask("a", Echo(1)) == 1
    assert journal[-3:] == ["end k/a", "start store", "start k/a"]


async def test_a_child_sees_the_supervisors_context_variables_and_not_its_first_senders(start):
    user = contextvars.ContextVar("user")

    async def actor(key, mailbox):
        async for request in mailbox:
            request.reply(user.get())

    user.set("host")
    keyed = await start(actor)
    user.set("sender")
    assert await keyed.ask("a", Echo()) == "host"


@pytest.mark.parametrize("option", ["capacity", "grace_seconds", "linger_seconds", "max_idle", "max_children"])
def test_a_wrong_limit_is_refused_at_once(journal, option):
    with pytest.raises(InvalidParams, match=option):
        KeyedSupervisor("k", journal.keyed, **{option: -1})


# Trio orders the tasks of a turn at random, so each timing is tried several times.
@pytest.mark.parametrize("turns", 6 * [1, 2])
async def test_a_message_sent_while_the_supervisor_is_being_cancelled_is_queued_or_refused(turns):
    async def actor(key, mailbox):
        async for _ in mailbox:
            pass

    supervisor = KeyedSupervisor("keyed", actor)
    async with trio.open_nursery() as outer:
        scope = trio.CancelScope()

        async def run(task_status):
            with scope:
                await supervisor.run(task_status=task_status)

        await outer.start(run)
        scope.cancel()
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        with contextlib.suppress(ActorStopped):
            supervisor.tell_nowait("a", "hello")
    assert supervisor.statistics().state == "stopped"


async def test_a_child_that_turns_busy_between_messages_counts_as_working(start, autojump_clock):
    mailboxes = []

    async def actor(key, mailbox):
        mailboxes.append(mailbox)
        async for _ in mailbox:
            pass

    keyed = await start(actor, max_children=1)
    await keyed.tell("a", "hello")
    await trio.sleep(1)
    mailboxes[0].busy = True
    assert keyed.working == 1
    with pytest.raises(MailboxFull):
        await keyed.tell("b", "hello")
