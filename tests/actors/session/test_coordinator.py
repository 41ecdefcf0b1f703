"""The coordinator's table. A needless drain finds nothing to do, so only here can a test count drains."""

import pytest

from support.agents import ask
from tercet.actors.session.actor import Coordinator


@pytest.mark.parametrize(
    ("inputs", "actions", "phase"),
    [
        ("wake", "start", "running"),
        ("interrupt", "", "idle"),
        ("wake end", "start", "idle"),
        ("wake wake wake end end", "start start", "idle"),
        ("wake interrupt", "start cancel", "stopping"),
        ("wake wake interrupt end", "start cancel", "idle"),
        ("wake interrupt wake", "start cancel", "stopping"),
        ("wake interrupt wake wake end end", "start cancel start", "idle"),
        ("wake interrupt wake interrupt end", "start cancel", "idle"),
    ],
)
def test_each_cell(inputs, actions, phase):
    coordinator = Coordinator()
    methods = {"wake": coordinator.wake, "interrupt": coordinator.interrupt, "end": coordinator.drain_ended}
    taken = ["cancel" if name == "interrupt" else "start" for name in inputs.split() if methods[name]()]
    assert (taken, coordinator.phase) == (actions.split(), phase)


async def test_a_prompt_straight_after_an_answer_shares_its_commit_with_its_step(host, stage):
    async with host.open([stage.agent(context=[])]) as session:
        await ask(session)
        commits = host.runtime._core.statistics.batch_sizes
        before = commits.total()
        for _ in range(20):
            await ask(session)
        assert commits.total() - before == 20 * 2
