"""Every adapter that Tercet ships keeps the contract, and the check notices one that does not."""

import asyncio
import gc

import attrs
import pytest

import tercet
from tercet.testing import check_model

NAMES = {"chat": "openai-chat/m", "responses": "openai-responses/m", "anthropic": "anthropic/m"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr("tercet.testing.contract.STALL_SECONDS", 0.3)


def through_pydantic_ai(protocol, url):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    from tercet.integrations.pydantic_ai import model

    kind = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel, "anthropic": AnthropicModel}[protocol]
    provider = AnthropicProvider if protocol == "anthropic" else OpenAIProvider
    return model(kind("m", provider=provider(base_url=url, api_key="none")))


@pytest.mark.parametrize("protocol", NAMES)
async def test_a_built_in_protocol_keeps_the_contract(protocol):
    await check_model(lambda url: tercet.model(NAMES[protocol], base_url=url), protocol)


@pytest.mark.parametrize("protocol", NAMES)
def test_the_pydantic_ai_adapter_keeps_the_contract(protocol):
    asyncio.run(check_model(lambda url: through_pydantic_ai(protocol, url), protocol))
    gc.collect()  # The SDKs leave their sockets to the collector, whose warnings would fail another test.


async def test_a_careless_adapter_is_told_each_rule_that_it_breaks():
    class Careless:
        def __init__(self, url):
            self.name, self.inner = "careless", tercet.model(NAMES["chat"], base_url=url)

        async def stream(self, request):
            try:
                return await self.inner.stream(attrs.evolve(request, max_output_tokens=None))
            except tercet.ModelError as error:
                if error.type != "connection" or len(request.messages) > 1:
                    raise
                return tercet.Answer((tercet.Call("purge"),))

    with pytest.raises(AssertionError, match=r"(?s)limit of output is sent.*before its arguments.*ran with \(0,\)"):
        await check_model(Careless, "chat")
