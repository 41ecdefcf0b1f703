import itertools
import json

import pytest
import trio

from support.calling import Live, message, open_model, request
from support.provider import DROP, Gate, Response, delta, refuse, say, sse
from tercet.models.model import ModelError
from tercet.models.providers.failures import reported
from tercet.models.resolver import Models
from tercet.schema.messages import ImagePart, ReasoningPart, TextPart, ToolPart


async def failure(model, asked=None):
    with pytest.raises(ModelError) as raised:
        await model.stream(asked or request())
    return raised.value


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (401, {"message": "bad key"}, "authentication"),
        (403, "forbidden", "authentication"),
        (404, {"message": "no such model"}, "invalid_request"),
        (408, {}, "server"),
        (529, {"type": "overloaded_error"}, "server"),
        (
            429,
            {"message": "Rate limit reached. See your billing page, or reduce the length of the messages"},
            "rate_limit",
        ),
        (429, {"message": "You exceeded your current quota. Please retry in 7s."}, "rate_limit"),
        (429, {"code": "insufficient_quota"}, "quota"),
        (402, {}, "quota"),
        (400, {"message": "Your credit balance is too low"}, "quota"),
        (400, {"code": "context_length_exceeded"}, "context_overflow"),
        (400, {"type": "exceed_context_size_error"}, "context_overflow"),
        (400, {"message": "prompt is too long: 9 tokens > 8 maximum"}, "context_overflow"),
        (400, {"message": "input length and `max_tokens` exceed context limit"}, "context_overflow"),
        (400, {"message": "The input token count (9) exceeds the maximum (8)"}, "context_overflow"),
        (400, {"message": "Provider error", "metadata": {"raw": "maximum context length is 8"}}, "context_overflow"),
        (413, {}, "context_overflow"),
        (None, {"type": "overloaded_error"}, "server"),
        (None, {"type": "rate_limit_error"}, "rate_limit"),
        (None, {"type": "invalid_request_error"}, "invalid_request"),
        (None, {"code": "429"}, "rate_limit"),
        (None, {"code": 502, "message": "invalid_upstream"}, "server"),
        (None, {"type": "invalid_request_error", "code": "context_length_exceeded"}, "context_overflow"),
    ],
)
def test_a_provider_s_error_is_classified(status, error, kind):
    assert reported({"error": error}, status).type == kind


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "2"}, 2),
        ({"Retry-After": "2", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": "Wed, 01 Jan 2031 00:00:30 GMT", "Date": "Wed, 01 Jan 2031 00:00:00 GMT"}, 30),
        ({"Retry-After": "Mon, 01 Jan 2001 00:00:00 GMT"}, 0),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": "soon"}, None),
    ],
)
async def test_the_wait_that_a_provider_asks_for_is_reported(headers, seconds):
    async with open_model("chat", refuse(429, headers=headers)) as (model, _):
        assert (await failure(model)).retry_after_seconds == seconds


BAD_REPLIES = {
    "an error event": (
        [delta(content="a"), sse({"error": {"code": 429, "message": "slow"}}), Gate()],
        "rate_limit",
        "slow",
    ),
    "a named error event": (["event: error\ndata: overloaded\n\n"], "server", "overloaded"),
    "an error field": (['error: {"type": "exceed_context_size_error"}\n\n'], "context_overflow", "exceed"),
    "a bare error after events": ([delta(content="a"), '{"error": "it broke"}'], "server", "it broke"),
    "a failed finish": ([delta("error")], "server", "error"),
    "a broken event": ([sse('{"choices": ['), *say("a")], "server", "not JSON"),
    "an error as JSON": (refuse(200, "no money", code="insufficient_quota"), "quota", "no money"),
    "a web page": (Response(200, ["<html>\x1b[2J\n</html>"]), "server", "check the base URL"),
    "nothing": ([sse("[DONE]")], "connection", "before the answer was complete"),
    "no response": (DROP, "connection", "broke the connection"),
    "a redirect": (Response(307, [], {"location": "/elsewhere"}), "invalid_request", "redirects"),
    "an endless error": (Response(502, itertools.repeat("x" * 50_000)), "server", "HTTP 502"),
    "an endless line": (itertools.repeat("data: " + "x" * 2**20), "invalid_request", "16 MiB"),
    "an endless answer": (itertools.repeat(delta(content="x" * 2**20)), "invalid_request", "characters"),
    "endless calls": ((delta(tool_calls=[{"index": n, "id": "x"}]) for n in range(3000)), "invalid_request", "parts"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", BAD_REPLIES)
async def test_a_bad_reply_is_one_request_and_one_short_line(name):
    reply, kind, words = BAD_REPLIES[name]
    async with open_model("chat", reply) as (model, provider):
        error = await failure(model)
    assert (error.type, len(provider.requests)) == (kind, 1)
    assert words in str(error) and str(error).isprintable() and len(str(error)) < 800


async def test_an_error_never_holds_the_key():
    key = "sk-test-0123456789abcdefghij"
    echo = refuse(401, f"Wrong key: {key}, also known as {key[:8]}****{key[-4:]}")
    async with open_model("chat", echo, environ={"OPENAI_API_KEY": key}, api_key_env="OPENAI_API_KEY") as (model, _):
        error = await failure(model)
    assert "Wrong key" in str(error) and "OPENAI_API_KEY" in str(error) and error.__context__ is None
    assert key[:8] not in str(error) and key[-4:] not in str(error)


async def test_a_401_says_that_no_key_was_sent_and_how_to_send_one():
    settings = {"environ": {"OPENAI_API_KEY": "usual"}, "headers": {"X-Token": "Bearer hush-hush-hush"}}
    async with open_model("chat", refuse(401, "Not hush-hush-hush"), **settings) as (model, provider):
        error = str(await failure(model))
    assert "no key was sent" in error and "--api-key-env" in error and "hush" not in error
    headers = provider.requests[0].headers
    assert ("authorization" in headers, headers["x-token"]) == (False, "Bearer hush-hush-hush")


async def test_a_server_that_is_down_is_named():
    with trio.socket.socket() as unheard:
        await unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        error = await failure(Models(base_url=f"http://{host}", environ={}).resolve("openai/x"))
    assert error.type == "connection" and f"{host} cannot be reached" in str(error)


HISTORY = (
    message("user", "look", ImagePart("image/png", "AAAA"), seq=1),
    message(
        "assistant",
        ReasoningPart("hm", {"signature": "SIG", "encrypted_content": "SIG", "item_id": "rs_1"}),
        ToolPart("call_1", "add", {}, "succeeded", "ok"),
        seq=2,
        model="m",
    ),
    message("user", "more", seq=3),
)


@pytest.mark.parametrize(
    ("protocol", "refusal", "words", "present"),
    [
        (
            "anthropic",
            "Invalid `signature` in `thinking` block. It is bound to a different conversation.",
            "SIG",
            False,
        ),
        ("responses", "The encrypted content could not be verified.", "SIG", False),
        ("chat", "This model does not support image input", "AAAA", False),
        ("chat", "Unknown field stream_options", "stream_options", False),
        ("chat", "Unexpected role 'user' after role 'tool'", "I have the results", True),
        ("chat", "Missing `reasoning_content` field in the assistant message", "reasoning_content", True),
        ("chat", "Function call is missing a thought_signature", "thought_signature", True),
    ],
)
async def test_a_refused_history_is_sent_differently_once(protocol, refusal, words, present):
    asked = request(*HISTORY)
    async with open_model(protocol, refuse(400, refusal), refuse(400, refusal)) as (model, provider):
        kinds = [(await failure(model, asked)).type for _ in range(2)]
    assert kinds == ["server", "invalid_request"]
    assert [words in json.dumps(sent.json) for sent in provider.requests] == [not present, present]


async def test_a_passing_fault_costs_no_image():
    asked = request(*HISTORY)
    async with open_model("chat", refuse(503, "The image service is restarting")) as (model, provider):
        await failure(model, asked)
        await model.stream(asked)
    assert provider.requests[0].json == provider.requests[1].json


@pytest.mark.filterwarnings("error")
async def test_a_cancelled_stream_leaves_the_model_usable():
    live, scope = Live(), trio.CancelScope()
    live.text = lambda text: scope.cancel()
    async with open_model("chat", [delta(content="a"), Gate()]) as (model, provider):
        with scope:
            await model.stream(request(live=live))
        assert (await model.stream(request())).parts == (TextPart("done"),)
    assert scope.cancelled_caught and provider.connections == 2
