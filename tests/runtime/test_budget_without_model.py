import tercet


async def test_a_budget_does_not_hide_that_the_agent_has_no_model(tmp_path):
    async with tercet.open_runtime(tmp_path, [tercet.Agent()]) as runtime:
        session = await runtime.create_session(budget=tercet.Budget(cost=1))
        outcome = await session.wait((await session.prompt("Hello")).id)
        assert outcome.error.type == "no_model"
        assert not (await session.get()).cost
