"""What real servers send and want. Each test names its source."""

import json

import pytest
import trio

from support.calling import Live, open_model, request
from support.provider import Gate, Response, call, delta, finish, refuse, say, sse
from tercet.actors.session.live import StallTimer
from tercet.models.model import ModelError, ToolSpec
from tercet.models.providers.failures import reported
from tercet.models.resolver import Models, ModelSettings
from tercet.models.schemas import Mended


def whole(value):
    return Response(200, [json.dumps(value, indent=2)], {"content-type": "application/json"})


def block(kind, **fields):
    return {"type": "content_block_start", "index": 0, "content_block": {"type": kind, **fields}}


def ending(**fields):
    return sse({"type": "message_delta", "delta": fields}, {"type": "message_stop"})


@pytest.mark.parametrize(
    ("protocol", "start", "seconds"),
    [
        ("anthropic", block("thinking"), 150),
        ("anthropic", block("text"), 10),
        ("responses", {"type": "response.output_item.added", "item": {"type": "reasoning", "id": "a"}}, 150),
    ],
)
async def test_open_reasoning_may_stay_silent_for_longer(protocol, start, seconds):
    """Anthropic's SDK: thinking with `display: omitted` has no deltas. OpenAI's: a reasoning item needs none."""
    timer = StallTimer(10)
    async with open_model(protocol, [sse(start), Gate()]) as (model, _), trio.open_nursery() as nursery:
        nursery.start_soon(timer.stream, model, request(live=timer))
        while not timer.has_heard:
            await trio.sleep(0.01)
        assert seconds - 5 < timer._scope.deadline - trio.current_time() < seconds + 1
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("name", "settings", "path"),
    [
        ("openai/x", {}, "/v1/responses"),
        ("openai/x", {"options": {"seed": 1}}, "/v1/chat/completions"),
        ("openai-chat/x", {}, "/v1/chat/completions"),
        ("openai/x", {"base_url": "http://127.0.0.1:1/v1/chat/completions/"}, "/v1/chat/completions"),
        ("anthropic/x", {"base_url": "http://127.0.0.1:1/v1/messages"}, "/v1/messages"),
        ("ollama/x", {"base_url": "http://127.0.0.1:1/api"}, "/v1/chat/completions"),
    ],
)
def test_the_protocol_and_the_path_follow_the_host(name, settings, path):
    """Nothing is sent. The options of each protocol are those of OpenAI's SDK."""
    assert Models(environ={"OPENAI_API_KEY": "k"}).adopt(ModelSettings(name, **settings))._url.path == path


def test_options_for_chat_completions_keep_their_meaning_in_responses():
    settings = ModelSettings("openai/x", options={"max_completion_tokens": 9, "reasoning_effort": "low"})
    options = Models(environ={"OPENAI_API_KEY": "k"}).adopt(settings)._endpoint.options
    assert options == {"max_output_tokens": 9, "reasoning": {"effort": "low"}}


async def test_a_404_shows_the_path_that_was_tried():
    async with open_model("chat", refuse(404)) as (model, _):
        with pytest.raises(ModelError, match="/v1/chat/completions: check the base URL"):
            await model.stream(request())


async def test_ollamas_window_is_learnt_and_an_answer_to_a_cut_request_is_not_used(caplog):
    """Ollama's docs/context-length.mdx, and `context_length` in its `GET /api/ps`."""
    loaded = whole({"models": [{"name": "other", "context_length": 9}, {"name": "x:latest", "context_length": 4096}]})
    async with open_model("ollama/x", say("a"), loaded) as (model, provider):
        with pytest.raises(ModelError, match="4,096"):
            await model.stream(request(system="word " * 5000))
        assert (model.context_window, provider.requests[1].path) == (4096, "/api/ps")
    async with open_model("ollama/x", say("a"), refuse(404)) as (model, provider):
        await model.stream(request())
        await model.stream(request())
        assert (len(provider.requests), caplog.text.count("--context-window")) == (3, 1)


@pytest.mark.parametrize(
    ("status", "error", "headers", "expected"),
    [
        (400, {"code": "tool_use_failed"}, {}, ("server", None, False)),  # Groq
        (429, {"details": [{"retryDelay": "7s"}]}, {}, ("rate_limit", 7, False)),  # google.rpc.RetryInfo
        (429, {"message": "Please try again in 1m3.5s."}, {}, ("rate_limit", 63.5, False)),
        (429, {"message": "Try again in 20ms"}, {}, ("rate_limit", 0.02, False)),
        (400, {}, {"x-should-retry": "true"}, ("server", None, False)),  # OpenAI's SDK, _base_client.py
        (500, {}, {"x-should-retry": "false"}, ("server", None, True)),
        (429, {"message": "Request too large for x on tokens per min"}, {}, ("context_overflow", None, False)),
        (403, {"message": "Your input was flagged"}, {}, ("invalid_request", None, False)),  # OpenRouter
        (None, {"code": "unsupported_parameter"}, {}, ("invalid_request", None, False)),
    ],
)
def test_a_providers_word_on_retrying_is_obeyed(status, error, headers, expected):
    failure = reported({"error": error}, status, headers)
    assert (failure.type, failure.retry_after_seconds, failure._is_lasting) == expected


async def test_anthropics_endings_are_told_apart():
    """Anthropic's SDK: types/stop_reason.py and types/refusal_stop_details.py."""
    details = {"type": "refusal", "category": "cyber", "explanation": "It may do harm."}
    script = [
        [ending(stop_reason="refusal", stop_details=details)],
        [ending(stop_reason="model_context_window_exceeded")],
    ]
    async with open_model("anthropic", *script, options={"thinking": {"type": "adaptive"}}) as (model, provider):
        answer = await model.stream(request())
        assert (answer.finish, "cyber: It may do harm." in answer.parts[0].text) == ("content_filter", True)
        with pytest.raises(ModelError) as raised:
            await model.stream(request())
        assert (raised.value.type, provider.requests[0].json["max_tokens"]) == ("context_overflow", 64_000)


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("content", "thought", "text"),
    [
        ("\n<think>a < b</think>\n\n42", "a < b", "42"),
        ("<think>cut </th", "cut </th", ""),
        ("<t> <think>", "", "<t> <think>"),
    ],
)
async def test_a_leading_think_block_is_reasoning_however_it_is_split(size, content, thought, text):
    chunks, live = [delta(content=content[at : at + size]) for at in range(0, len(content), size)], Live()
    async with open_model("chat", [*chunks, finish()]) as (model, _):
        await model.stream(request(live=live))
    assert ("".join(live.thoughts), "".join(live.texts)) == (thought, text)


@pytest.mark.parametrize("length", [5, 9000])
async def test_arguments_that_are_resent_from_their_start_are_one_call(length):
    text = json.dumps({"a": "x" * length})
    fragments = [{"name": "add", "arguments": text[:end]} for end in (*range(2, len(text), 4), len(text))]
    body = "".join(delta(tool_calls=[{"index": 0, "function": each}]) for each in fragments) + finish("tool_calls")
    async with open_model("chat", [body]) as (model, _):
        assert [each.arguments for each in (await model.stream(request())).parts] == [text]


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("chat", {"choices": [{"message": {"content": "x" * 99_999}, "finish_reason": "stop"}]}),
        ("anthropic", {"content": [{"type": "text", "text": "x" * 99_999}], "stop_reason": "end_turn"}),
        ("responses", {"status": "completed", "output": [{"type": "message", "content": [{"text": "x" * 99_999}]}]}),
    ],
)
async def test_an_answer_in_one_piece_is_read(protocol, body):
    async with open_model(protocol, whole(body)) as (model, _):
        assert [len(part.text) for part in (await model.stream(request())).parts] == [99_999]


async def test_names_that_providers_refuse_are_changed_and_changed_back():
    """Anthropic's error names its pattern for keys, `^[a-zA-Z0-9_.-]{1,64}$`."""
    schema = {"properties": {"$filter": {"properties": {"größe": {"type": "integer"}}}}, "required": ["$filter"]}
    [outer] = (mended := Mended(schema).schema)["required"]
    [inner] = mended["properties"][outer]["properties"]
    async with open_model("chat", call("find", **{outer: {inner: 1}})) as (model, provider):
        [made] = (await model.stream(request(tools=(ToolSpec("find", "", schema),)))).parts
    assert made.arguments == {"$filter": {"größe": 1}} and json.dumps(provider.requests[0].json).isascii()
    assert '"$filter":' not in json.dumps(provider.requests[0].json)


def test_schemas_are_mended_without_losing_a_property():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "list": {"type": "array"}}}
    pair = {"properties": {"pair": {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]}}}
    schema = {"oneOf": [{"$ref": "#/$defs/node"}, pair], "$defs": {"node": node}}
    for inlines in (False, True):
        mended = Mended(schema, inlines=inlines).schema
        assert (list(mended["properties"]), "oneOf" in mended) == (["next", "list", "pair"], False)
        assert (mended["properties"]["list"]["items"], "$ref" in str(mended)) == ({}, not inlines)
        assert mended["properties"]["pair"]["items"] == {"anyOf": [{"type": "string"}, {"type": "integer"}]}
