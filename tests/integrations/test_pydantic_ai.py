"""Pydantic AI's real SDKs against a provider on loopback."""

import asyncio
import gc
import json
import subprocess
import sys

import attrs
import pytest

import tercet
from support.agents import ask, data_of, tool_parts
from support.files import PDF
from support.provider import Provider, refuse, sse


@attrs.frozen
class Ticket:
    topic: str


def gemini(*parts):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "cachedContentTokenCount": 4}
    return [
        sse(
            {
                "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
                "usageMetadata": usage,
            }
        )
    ]


def others(url):
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.models.mistral import MistralModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.azure import AzureProvider
    from pydantic_ai.providers.bedrock import BedrockProvider
    from pydantic_ai.providers.mistral import MistralProvider

    keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret", "region_name": "us-east-1"}
    yield BedrockConverseModel("amazon.nova-lite-v1:0", provider=BedrockProvider(base_url=url, **keys))
    yield MistralModel("mistral-large-latest", provider=MistralProvider(api_key="key", base_url=url))
    yield OpenAIResponsesModel(
        "gpt-4o",
        provider=AzureProvider(azure_endpoint=url.removesuffix("/v1"), api_key="key", api_version="2024-10-21"),
    )


def test_each_provider_gets_one_request_a_step_and_gemini_does_all_that_ours_do(tmp_path, monkeypatch):
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    from tercet.integrations.pydantic_ai import model

    async def look(what: str) -> str:
        """Looks."""
        return f"saw {what}"

    async def main():
        last = model(GoogleModel("gemini-3.5-flash-lite", provider=GoogleProvider(api_key="key", base_url=google.url)))
        chosen = tercet.Fallback(*map(model, others(failing.url)), last)
        agent = tercet.Agent(
            model=chosen, tools=[look], output=Ticket, instructions="Sort.", budget=tercet.Budget(cost=5)
        )
        async with tercet.open_runtime(tmp_path, [agent]) as runtime:
            session = await runtime.create_session()
            assert (await ask(session, files=[PDF])).value_as(Ticket) == Ticket("lamp")
            errors = [data["error"] for data in await data_of(session, "step.failed")]
            assert [(error["type"], "503" in error["message"]) for error in errors] == [("server", True)] * 3, errors
            view = await session.get()
            assert (view.usage, (await tool_parts(session))[0].output) == (tercet.Usage(30, 15, 12), "saw it")
            assert 0 < view.cost < 0.001

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    script = [
        gemini({"functionCall": {"name": "look", "args": {"what": "it"}}, "thoughtSignature": "c2lnbmVk"}),
        gemini({"text": "It is a lamp."}),
        gemini({"functionCall": {"name": "final_answer", "args": {"topic": "lamp"}}}),
    ]
    with Provider(default=lambda _: refuse(503)) as failing, Provider(*script) as google:
        asyncio.run(main())
    gc.collect()  # The SDKs leave their sockets to the collector, whose warnings would fail another test.
    first, second, third = [each.json for each in google.requests]
    assert len(failing.requests) == 3 and "Sort." in json.dumps(first["systemInstruction"])
    assert "maxOutputTokens" not in json.dumps(first) and "application/pdf" in json.dumps(first)
    assert "c2lnbmVk" in json.dumps(second) and "saw it" in json.dumps(second)
    assert third["toolConfig"]["functionCallingConfig"] == {"mode": "ANY", "allowedFunctionNames": ["final_answer"]}
    with pytest.raises(tercet.InvalidParams, match="Pydantic AI model"):
        model(object())


def test_neither_extra_is_imported_unless_it_is_used(tmp_path):
    program = """
import sys, tercet.blocking
with tercet.blocking.open_runtime("data") as runtime:
    session = runtime.create_session(budget=tercet.Budget(cost=1))
    status = session.wait(session.prompt("Hello").id).status
print(status, {"genai_prices", "pydantic_ai", "jsonschema"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("completed set()\n", "")


def test_a_budget_s_limit_that_the_server_refuses_is_lowered(tmp_path, monkeypatch):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from tercet.integrations.pydantic_ai import model

    async def main():
        chosen = model(OpenAIChatModel("m", provider=OpenAIProvider(base_url=provider.url, api_key="none")))
        async with tercet.open_runtime(tmp_path, [tercet.Agent(model=chosen)]) as runtime:
            assert (await ask(await runtime.create_session(budget=tercet.Budget(tokens=9000)))).text == "done"

    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0)
    with Provider(refuse(400, "max_tokens is too large: this model supports at most 4096")) as provider:
        asyncio.run(main())
    gc.collect()
    assert provider.requests[1].json["max_completion_tokens"] == 4096
