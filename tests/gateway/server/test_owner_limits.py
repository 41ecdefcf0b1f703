import httpx2
import pytest

import tercet
from support.agents import ask
from support.web import by_name, says
from tercet.schema.owners import Owners


@pytest.mark.parametrize(
    ("route", "body"), [("ai-sdk", {"id": "x"}), ("ag-ui", {"threadId": "x", "runId": "r1"})], ids=["ai-sdk", "ag-ui"]
)
async def test_a_chat_route_answers_429_over_the_rate_and_keeps_nothing(open_site, stage, route, body):
    async with (
        open_site([stage.agent()], authenticate=by_name) as site,
        httpx2.AsyncClient(base_url=site.gateway.url.replace("ws:", "http:"), timeout=30) as http,
    ):
        await site.runtime.set_limits("one", tercet.OwnerLimits(prompts_per_minute=1))
        await (await site.runtime.create_session("ses_first", owner="one")).prompt("go")
        headers = {"Authorization": "Bearer user-one"}
        response = await http.post(f"{route}/default", json=body | {"messages": [says("go")]}, headers=headers)
        assert (response.status_code, 0 < int(response.headers["Retry-After"]) <= 60) == (429, True)
        assert [each.id for each in await site.runtime.list_sessions()] == ["ses_first"]


async def test_a_user_reads_only_their_own_usage_and_sets_no_limits(open_site, stage):
    async with open_site([stage.agent()], authenticate=by_name) as site:
        for owner in ("one", "two"):
            await ask(await site.runtime.create_session(owner=owner))
        async with tercet.connect(site.gateway.url, token="user-one") as one:
            assert [(row.owner, row.steps) for row in await one.usage()] == [("one", 1)]
            assert [each.owner for each in await Owners(one).list_owners()] == ["one"]
            for refused in (lambda: one.usage(owner="two"), lambda: one.set_limits("one", None)):
                with pytest.raises(tercet.Forbidden):
                    await refused()
