"""A chat's stream stays open through a rate limit."""

import httpx2
import pytest

import tercet
from support.agents import until
from support.web import Web, by_name, says, text_of


@pytest.mark.parametrize("route", ["chat", "run"])
async def test_a_chat_waits_for_a_closed_line_and_through_its_own_refusal(open_site, stage, monkeypatch, route):
    monkeypatch.setattr("tercet.actors.session.claim.BRIEF_SECONDS", 0)
    stage.script = [tercet.ModelError("rate_limit", "slow down", retry_after_seconds=0.5) for _ in range(2)]
    async with (
        open_site([stage.agent()], authenticate=by_name) as site,
        httpx2.AsyncClient(base_url=site.gateway.url.replace("ws:", "http:"), timeout=30) as http,
    ):
        web, other = Web(site, http), await site.runtime.create_session()
        await other.prompt("first")
        await until(other, "retry.scheduled")
        await other.interrupt()
        assert text_of(await getattr(web, route)(says("go"))) == "done"
        assert len(stage.requests) == 3
