"""What a request is charged, and what a budget or a reminder does to it, through a runtime and the real protocols."""

import json
from decimal import Decimal

import pytest

import tercet
from support.agents import ask
from support.calling import message, open_model, request
from support.files import encoded
from support.provider import Gate, Provider, call, delta, refuse, say, sse
from tercet import Budget, Price, Usage
from tercet.models.model import ModelError, origin_of
from tercet.models.resolver import Models, ModelSettings

MILLION = {"prompt_tokens": 100_000, "completion_tokens": 100_000}


def chat(usage, **fields):
    return [delta("stop", content="ok"), sse({"choices": [], "usage": usage, **fields}, "[DONE]")]


def claude_start(**usage):
    text = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Once upon"}}
    return sse({"type": "message_start", "message": {"usage": {"output_tokens": 1, **usage}}}, text)


def claude(stop_reason="end_turn", **usage):
    end = {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 1000}}
    return [claude_start(**usage), sse(end, {"type": "message_stop"})]


def agent_at(provider, name, settings=None, **fields):
    return [tercet.Agent(model=tercet.model(name, base_url=provider.url, **(settings or {})), **fields)]


HOUR = {"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}
OWN_KEY = {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 19}}
COSTS = [
    ("openai/gpt-5", {}, chat(MILLION, service_tier="default"), "1.125"),
    ("openai/gpt-5", {}, chat(MILLION, service_tier="priority"), "2.25"),
    ("openai/gpt-5", {"options": {"service_tier": "flex"}}, chat(MILLION), "0.5625"),
    ("openai/gpt-5", {"options": {"service_tier": "priority"}}, chat(MILLION, service_tier="default"), "1.125"),
    ("openai/gpt-5", {}, chat(MILLION, service_tier="unheard-of"), "0"),
    ("openai/gpt-oss-120b", {}, chat(MILLION), "0"),
    ("openrouter/a/b", {}, chat(MILLION | {"cost": 0.95}), "0.95"),
    ("openrouter/a/b", {"price": Price(10, 10)}, chat(MILLION | {"cost": 0.95}), "2"),
    ("openrouter/a/b", {}, chat(MILLION | OWN_KEY), "20"),
    ("openrouter/a/b", {}, [sse({"error": {"code": 402}, "usage": MILLION | {"cost": 0.5}})], "0.5"),
    ("openai/grok", {}, chat(MILLION | {"cost_in_usd_ticks": 400_000_000}), "0.04"),
    ("openai/x", {"price": Price(0, 1)}, chat(MILLION | {"total_tokens": 1_100_000}), "1"),
    ("anthropic/claude-opus-5-6", {}, claude(input_tokens=1000), "0.024"),
    ("anthropic/claude-opus-5-6", {}, claude(input_tokens=1000, speed="fast"), "0.048"),
    ("anthropic/claude-opus-5-6", {}, claude(input_tokens=1000, inference_geo="us"), "0.0264"),
    ("anthropic/claude-opus-5-6", {}, claude(**HOUR), "0.028"),
    ("anthropic/claude-opus-5-6", {}, claude("model_context_window_exceeded", input_tokens=1000), "0.024"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "settings", "reply", "cost"), COSTS, ids=range(len(COSTS)))
async def test_the_cost_is_of_what_was_served(host, name, settings, reply, cost):
    with Provider(reply) as provider:
        async with host.open(agent_at(provider, name, settings)) as session:
            await ask(session)
            assert ((await session.get()).cost, len(provider.requests)) == (Decimal(cost), 1)


async def test_a_budget_stops_once_a_tier_with_no_price_has_been_served(host):
    with Provider(chat(MILLION, service_tier="unheard-of")) as provider:
        async with host.open(agent_at(provider, "openai/gpt-5", budget=Budget(cost=9))) as session:
            await ask(session)
            assert "has no price" in (await ask(session)).error.message


@pytest.mark.parametrize(
    ("name", "url", "output_price", "provider"),
    [
        ("openai/openai/gpt-oss-120b", "https://api.groq.com/openai/v1", Decimal("0.71"), "groq"),
        ("openai/gpt-5", "https://reseller.invalid/v1", None, "openai"),
        ("openai/gpt-5", "https://api.groq.com/openai/v1", None, "groq"),
    ],
)
def test_a_price_and_a_provider_s_name_belong_to_a_host(name, url, output_price, provider):
    """No request is made."""
    model = Models(aliases={"alias": ModelSettings(name, url)}, environ={}).resolve("alias")
    assert (model.price and model.price(1).output, origin_of(model)) == (
        output_price,
        (provider, name.partition("/")[2]),
    )


@pytest.mark.parametrize("budget", [None, Budget(cost=1000)])
@pytest.mark.parametrize(
    ("name", "start", "input_tokens"),
    [
        ("anthropic/x", claude_start(input_tokens=52_000), range(52_000, 52_001)),
        ("openai/x", delta(content="Once upon"), range(1, 99)),
    ],
)
async def test_a_stopped_stream_is_charged_what_was_reported_or_an_estimate(host, budget, name, start, input_tokens):
    with Provider([start, Gate()]) as provider:
        async with host.open(agent_at(provider, name, {"price": Price(1000, 1000)}, budget=budget)) as session:
            async with session.subscribe() as updates:
                await session.prompt("a long story")
                while not isinstance(await anext(updates), tercet.Delta):
                    pass
            await session.interrupt()
            view = await session.get()
    assert view.usage.input_tokens in input_tokens and 0 < view.usage.output_tokens < 9
    assert view.cost == Price(1000, 1000).of(view.usage)


@pytest.mark.parametrize("name", ["openai/x", "openai-responses/x", "anthropic/claude-opus-5-6"])
async def test_a_budget_with_room_changes_no_request(tmp_path, name):
    with Provider(default=lambda _: refuse(401)) as provider:
        async with tercet.open_runtime(tmp_path, agent_at(provider, name, {"price": Price(1, 1)})) as runtime:
            for budget in (None, Budget(cost=50)):
                await ask(await runtime.create_session(budget=budget))
    assert provider.requests[0].json == provider.requests[1].json


@pytest.mark.parametrize(
    ("complaint", "sent"),
    [
        ("max_tokens is too large: 9000. gpt-4-1106 supports at most 4096 completion tokens", {"max_tokens": 4096}),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", {"max_tokens": 8192}),
        ("'max_tokens' is not supported. Use 'max_completion_tokens' instead.", {"max_completion_tokens": 9000}),
        ("The maximum context length is 8192 tokens. You requested 9000 in the completion", {"max_tokens": 1125}),
    ],
)
async def test_a_lowered_limit_that_the_server_refuses_is_mended(complaint, sent):
    asked = request(max_output_tokens=9000)
    async with open_model("chat", refuse(400, complaint)) as (model, provider):
        with pytest.raises(ModelError, match="the next request avoids this"):
            await model.stream(asked)
        await model.stream(asked)
    assert {name: value for name, value in provider.requests[1].json.items() if name.startswith("max_")} == sent


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("claude-opus-5-6", {}, 64_000),
        ("us.anthropic.claude-fable-5-2", {}, 64_000),
        ("claude-sonnet-5", {"thinking": {"type": "disabled"}}, 16_384),
        ("claude-sonnet-4-20250514", {}, 16_384),
    ],
)
async def test_a_claude_that_thinks_by_default_has_room_to(name, options, limit):
    async with open_model(f"anthropic/{name}", claude(), options=options) as (model, provider):
        await model.stream(request())
    assert provider.requests[0].json["max_tokens"] == limit


async def test_a_reminder_stays_in_the_history_also_after_a_restart(host):
    def look() -> str:
        return "seen"

    with Provider(call("look"), say("So far.")) as provider:
        for _ in range(2):
            async with host.open(agent_at(provider, "openai/x", tools=[look], max_steps=2)) as session:
                await ask(session)
    reminded, later = [each.json["messages"] for each in provider.requests[1:]]
    assert "step limit" in json.dumps(reminded[-1]) and later[: len(reminded)] == reminded


async def test_the_provider_decides_whether_a_long_pdf_fits(host):
    pdf = tercet.FilePart("application/pdf", encoded(b"%PDF-1.4\n" + b"<</Type /Page>>\n" * 450 + b"%%EOF"), "a.pdf")
    with Provider(default=lambda _: chat(MILLION | {"completion_tokens": 1})) as provider:
        agents = agent_at(provider, "openai/x", {"context_window": 400_000}, budget=Budget(tokens=600_000))
        async with host.open(agents) as session:
            assert [(await ask(session, files=files)).status for files in ([pdf], [])] == ["completed"] * 2
    assert ["a.pdf" in json.dumps(each.json) for each in provider.requests] == [True, True]


async def test_a_request_past_the_bound_is_neither_built_nor_sent():
    image = tercet.ImagePart("image/png", "A" * 2**22)
    async with open_model("chat") as (model, provider):
        with pytest.raises(ModelError, match="more than 64 MiB") as raised:
            await model.stream(request(*[message("user", image, seq=seq) for seq in range(500)]))
    assert (raised.value.type, provider.requests) == ("context_overflow", [])


@pytest.mark.parametrize(
    ("usage", "counted"),
    [
        ({"total_tokens": 4200}, Usage(100, 4100)),
        ({"completion_tokens_details": {"reasoning_tokens": 4000}}, Usage(100, 4100)),
        ({"total_tokens": 200, "completion_tokens_details": {"reasoning_tokens": 90}}, Usage(100, 100)),
        ({"total_tokens": 700, "prompt_tokens_details": {"cached_tokens": 500}}, Usage(600, 100, 500)),
    ],
)
async def test_tokens_that_are_only_in_the_total_are_counted_once(usage, counted):
    async with open_model("chat", chat({"prompt_tokens": 100, "completion_tokens": 100} | usage)) as (model, _):
        assert (await model.stream(request())).usage == counted
