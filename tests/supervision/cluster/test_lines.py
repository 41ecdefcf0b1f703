"""Nodes share each model's line."""

import tercet
from support.agents import tags, until
from support.waiting import eventually


def line_of(node):
    return node.runtime._core.services.slots.lines.of(node.stage.agent().model)


async def test_a_refusal_closes_the_line_on_every_node_also_on_one_that_starts_later(a, b, start):
    a.stage.script = [tercet.ModelError("rate_limit", "slow down", retry_after_seconds=90)]
    await a.session.prompt("go")
    for node in (b, await start()):
        await eventually(line_of(node).closed_seconds)
        session = await node.runtime.create_session()
        await session.prompt("go")
        assert 60 < (await until(session, "step.delayed")).data["limited_seconds"] <= 90
        assert "step.started" not in await tags(session)


async def test_live_nodes_share_a_limit(a, b):
    mine, theirs = (node.runtime._core.services.slots.lines for node in (a, b))
    await eventually(lambda: sorted([mine.share_of(5), theirs.share_of(5)]) == [2, 3])
    await b.runtime.aclose()
    await eventually(lambda: mine.share_of(5) == 5)
