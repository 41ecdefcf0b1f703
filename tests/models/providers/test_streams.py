import json
import os
from pathlib import Path

import pytest

from support.calling import TOOL, Live, message, open_model, request
from support.provider import DROP, Gate, delta, finish, sse
from tercet.models.model import Call, ModelError
from tercet.models.providers.sse import EventParser
from tercet.schema.messages import ImagePart, ReasoningPart, TextPart, ToolPart, Usage

RECORDINGS = os.environ.get("TERCET_TEST_STREAMS")
EXPECTED = json.loads(Path(RECORDINGS, "expected.json").read_text()) if RECORDINGS else {}


async def read(protocol, *pieces, live=None):
    async with open_model(protocol, list(pieces)) as (model, _):
        return await model.stream(request(live=live))


def calls(answer):
    return [(part.name, json.loads(part.arguments)) for part in answer.parts if isinstance(part, Call)]


@pytest.mark.skipif(not RECORDINGS, reason="TERCET_TEST_STREAMS names no folder of provider recordings")
@pytest.mark.parametrize("name", list(EXPECTED) or [None])
async def test_a_recorded_stream_is_read_correctly(name):
    expected, live = EXPECTED[name], Live()
    reading = read(name.split("-")[0], Path(RECORDINGS, f"{name}.sse").read_bytes(), live=live)
    if "error" in expected:
        with pytest.raises(ModelError) as raised:
            await reading
        assert raised.value.type in ("quota", "invalid_request")
        return
    answer = await reading
    assert "".join(p.text for p in answer.parts if isinstance(p, TextPart)) == "".join(live.texts) == expected["text"]
    assert calls(answer) == [(call["name"], call["arguments"]) for call in expected["calls"]]
    assert answer.usage.input_tokens > 0 and answer.usage.output_tokens > 0


def fragment(index, id, name, arguments):
    return delta(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


ONE, TWO = '{"a": 1}', '{"a": 2}'
BOTH = [("f", {"a": 1}), ("f", {"a": 2})]
UNTIDY_CALLS = {
    "interleaved": ([(0, "x", "f", '{"a"'), (1, "y", "f", '{"a"'), (0, "", "", ":1}"), (1, "", "", ":2}")], BOTH),
    "interleaved by id": ([(None, "x", "f", ""), (None, "y", "f", TWO), (None, "x", None, ONE)], BOTH),
    "begun by id": ([(None, "x", "f", "{"), (None, "y", "f", TWO), (None, "x", None, ONE[1:])], BOTH),
    "a new index each time": ([(0, "x", "f", '{"a"'), (1, "x", None, ":1"), (2, None, None, "}")], BOTH[:1]),
    "a new index for each of two": ([(0, "x", "f", ""), (1, "", "", ONE), (2, "y", "f", ""), (3, "", "", TWO)], BOTH),
    "a late name after no arguments": ([(0, "x", "g", ""), (1, "", "", ONE), (1, "y", "f", "")], [("g", {}), BOTH[0]]),
    "a new id within an object": (
        [(None, "x", "f", '{"a":'), (None, "y", "f", " "), (None, "z", "f", ONE + "}")],
        [("f", {"a": {"a": 1}})],
    ),
    "one index for all": ([(0, "x", "f", ONE), (0, "y", "f", TWO)], BOTH),
    "one id for all": ([(0, "x", "f", ONE), (1, "x", "f", TWO)], BOTH),
    "one index and one id": ([(0, "x", "f", ONE), (0, "x", "f", ""), (0, "x", None, TWO)], BOTH),
    "no index and no id": ([(None, None, "f", ONE), (None, None, "f", '{"a"'), (None, None, None, ":2}")], BOTH),
    "indexes from one": ([(1, "", "f", ONE), (5, "", "f", TWO)], BOTH),
    "equal calls": ([(0, "x", "f", ONE), (0, "y", "f", ONE)], [BOTH[0]] * 2),
    "a new id each time": ([(0, "x", "f", '{"a"'), (0, "y", "f", ":1"), (0, "z", None, "}")], BOTH[:1]),
    "a repeated name": ([(0, "x", "f", '{"a":'), (0, "x", "f", "1}"), (0, "x", "f", "")], BOTH[:1]),
    "the whole call again": ([(0, "x", "f", '{"a":'), (0, "", "", " 1}"), (0, "x", "f", ONE)], BOTH[:1]),
    "the call again, respaced": ([(0, "x", "f", '{"a":1}'), (0, "x", "f", ONE)], BOTH[:1]),
    "a split name": ([(0, "x", "get_", ""), (0, None, "it", "{}")], [("get_it", {})]),
    "a late name": ([(0, "x", None, ONE), (0, None, "f", None)], BOTH[:1]),
    "empty arguments first": ([(0, "x", "f", "{}"), (0, None, None, ONE)], BOTH[:1]),
    "arguments as an object": ([(0, "x", "f", {"a": 1})], BOTH[:1]),
    "a nested object": ([(0, "x", "f", '{"a":'), (0, "", "", "{}"), (0, "", "", "}")], [("f", {"a": {}})]),
    "no arguments": ([(None, None, "f", None), (None, None, "g", "")], [("f", {}), ("g", {})]),
    "an empty fragment": ([(0, "x", "f", ONE), (1, "", "", "")], BOTH[:1]),
}


@pytest.mark.parametrize("name", UNTIDY_CALLS)
async def test_untidy_chat_calls_are_assembled(name):
    fragments, expected = UNTIDY_CALLS[name]
    answer = await read("chat", *(fragment(*fields) for fields in fragments), finish())
    assert (calls(answer), answer.finish) == (expected, "tool_calls")


async def test_a_call_cut_off_before_its_arguments_is_malformed_rather_than_empty():
    answer = await read("chat", fragment(0, "x", "f", ""), finish("length"))
    assert (answer.parts[0].arguments, answer.finish) == ("{", "length")


async def test_a_surrogate_pair_split_across_events_is_joined():
    live = Live()
    answer = await read("chat", delta(content="a\ud83d"), delta(content="\ude00b\ud83d"), finish(), live=live)
    assert (live.texts, answer.parts) == (["a", "😀b"], (TextPart("a😀b\ufffd"),))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_events_are_the_same_wherever_the_bytes_are_split(end):
    stream = "\ufeffdata: é\u2028\n\n: ping\n\nevent: two\ndata:a\ndata: b\nid: 1\n\ndata: last".replace(
        "\n", end
    ).encode()
    for size in range(1, len(stream)):
        parser = EventParser()
        events = [event for at in range(0, len(stream), size) for event in parser.feed(stream[at : at + size])]
        assert [*events, *parser.flush()] == [(b"", "é\u2028".encode()), (b"two", b"a\n b"), (b"", b"last")]


@pytest.mark.parametrize("ending", [[delta("stop")], [delta("stop"), DROP], [sse("[DONE]")], [finish(), Gate()]])
async def test_a_whole_chat_answer_is_kept_however_its_stream_ends(ending):
    assert (await read("chat", delta(content="hi"), *ending)).parts == (TextPart("hi"),)


def typed(type, **fields):
    return sse({"type": type, **fields})


def item(stage, index, **fields):
    return typed(f"response.output_item.{stage}", output_index=index, item=fields)


def block(index, content, *deltas):
    start = typed("content_block_start", index=index, content_block=content)
    return start + "".join(typed("content_block_delta", index=index, delta=delta) for delta in deltas)


TEXT = {
    "chat": delta(content="hi"),
    "responses": typed("response.output_text.delta", delta="hi"),
    "anthropic": block(0, {"type": "text"}, {"type": "text_delta", "text": "hi"}),
}
END = {"chat": finish(), "responses": typed("response.completed"), "anthropic": typed("message_stop")}


@pytest.mark.parametrize("protocol", TEXT)
@pytest.mark.parametrize("ending", [[], [DROP], ['data: {"cho']])
async def test_a_stream_that_ends_early_is_a_connection_error(protocol, ending):
    with pytest.raises(ModelError) as raised:
        await read(protocol, TEXT[protocol], *ending)
    assert raised.value.type == "connection"


@pytest.mark.parametrize("protocol", TEXT)
async def test_pings_and_empty_events_are_not_progress(protocol):
    live = Live()
    pings = [": ping\n\n", sse("ping", {}, None), typed("ping"), typed("response.in_progress"), delta(content="")]
    answer = await read(protocol, *pings, END[protocol], live=live)
    assert (live.reports, answer.parts) == (0, ())


@pytest.mark.parametrize("protocol", TEXT)
async def test_fields_of_the_wrong_type_are_passed_over(protocol):
    fields = ("choices", "usage", "delta", "item", "index", "output_index", "item_id", "content_block", "message")
    types = ("content_block_start", "content_block_delta", "message_start", "message_delta")
    types += ("response.output_item.added", "response.output_item.done", [])
    wrong = (None, 7, [7], {"type": [], "usage": 1}, [{"delta": {"content": 7, "tool_calls": [{"function": 7}, 7]}}])
    events = [typed(type, **dict.fromkeys(fields, value)) for type in types for value in wrong]
    assert (await read(protocol, "".join(events), TEXT[protocol], END[protocol])).parts == (TextPart("hi"),)


async def round_trip(protocol, stream):
    """The answer, and how the same model is then sent it."""
    async with open_model(protocol, stream, [END[protocol]]) as (model, provider):
        answer = await model.stream(request())
        parts = [
            ToolPart(f"call_{n}", part.name, json.loads(part.arguments), "succeeded", "ok", opaque=part.opaque)
            if isinstance(part, Call)
            else part
            for n, part in enumerate(answer.parts)
        ]
        await model.stream(request(message("user", "go"), message("assistant", *parts, model="m"), tools=(TOOL,)))
    sent = provider.requests[1].json
    return answer, (sent.get("messages") or sent["input"])[1:]


async def test_reasoning_content_and_thought_signatures_go_back_beside_their_calls():
    extra = {"google": {"thought_signature": "sig"}}
    made = {"id": "x", "type": "function", "function": {"name": "f", "arguments": "{}"}, "extra_content": extra}
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 7}
    stream = [delta(reasoning_content="h"), delta("tool_calls", reasoning_content="m", tool_calls=[made])]
    answer, sent = await round_trip("chat", [*stream, sse({"usage": usage}, "[DONE]")])
    assert sent[0] == {"role": "assistant", "content": "", "tool_calls": [made], "reasoning_content": "hm"}
    assert answer.usage == Usage(9, 2, 7)


@pytest.mark.parametrize(("later", "is_sent"), [("openai/x", True), ("openai/other", False)])
async def test_opaque_data_does_not_follow_an_alias_to_another_model(later, is_sent):
    stream = delta(reasoning_details=[{"type": "reasoning.encrypted", "data": "sealed"}])
    answer = await read("chat", stream, TEXT["chat"], finish())
    history = message("user", "go"), message("assistant", *answer.parts, seq=2, model="m")
    async with open_model(later, [TEXT["chat"], finish()]) as (model, provider):
        await model.stream(request(*history))
    assert ("sealed" in json.dumps(provider.requests[0].json)) is is_sent


async def test_reasoning_details_go_back_joined_and_only_if_signed():
    text = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    sealed = {"type": "reasoning.encrypted", "data": "abc"}
    details = [text | {"text": "h"}, text | {"text": "m"}, text | {"signature": "sig"}, sealed, text | {"text": "cut"}]
    stream = [delta(reasoning=detail.get("text"), reasoning_details=[detail]) for detail in details]
    answer, sent = await round_trip("chat", [*stream, TEXT["chat"], finish()])
    assert answer.parts[0].text == "hmcut"
    assert sent[0]["reasoning_details"] == [text | {"text": "hm", "signature": "sig"}, sealed]


async def test_anthropic_thinking_goes_back_only_if_signed():
    thought = {"type": "thinking_delta", "thinking": "hm"}
    counts = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300, "output_tokens": 1}
    stream = [
        typed("message_start", message={"usage": counts}),
        block(0, {"type": "thinking"}, thought, {"type": "signature_delta", "signature": "sig"}),
        block(1, {"type": "redacted_thinking", "data": "abc"}),
        block(2, {"type": "thinking"}, thought),
        block(3, {"type": "server_tool_use"}, {"type": "input_json_delta", "partial_json": ONE}),
        block(4, {"type": "tool_use", "id": "x", "name": "f"}, {"type": "input_json_delta", "partial_json": ONE}),
        block(4, {"type": "tool_use", "id": "y", "name": "f", "input": {"a": 2}}),
        typed("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 8, "input_tokens": None}),
        END["anthropic"],
    ]
    answer, sent = await round_trip("anthropic", stream)
    assert (answer.usage, answer.finish) == (Usage(321, 8, 20, 300), "tool_calls")
    assert sent[0]["content"] == [
        {"type": "thinking", "thinking": "hm", "signature": "sig"},
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "tool_use", "id": "x", "name": "f", "input": {"a": 1}},
        {"type": "tool_use", "id": "y", "name": "f", "input": {"a": 2}},
    ]


async def test_encrypted_reasoning_goes_back_with_the_item_that_followed_it():
    summary = [{"type": "summary_text", "text": "hm"}]
    reasoning = {"type": "reasoning", "id": "rs_1", "encrypted_content": "whole", "summary": summary}
    made = {"type": "function_call", "id": "fc_1", "call_id": "x", "name": "f", "arguments": '{"a":1}'}
    usage = {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 7}}
    stream = [item("added", 0, type="reasoning", encrypted_content="part"), item("done", 0, **reasoning)]
    stream += [item("done", 1, **made), typed("response.completed", response={"usage": usage, "output": [made]})]
    answer, sent = await round_trip("responses", stream)
    assert isinstance(answer.parts[0], ReasoningPart) and (answer.parts[0].text, answer.usage) == ("hm", Usage(9, 2, 7))
    assert sent == [reasoning, made, {"type": "function_call_output", "call_id": "x", "output": "ok"}]


def function(stage, index, id, arguments=""):
    return item(stage, index, type="function_call", id=id, name="f", arguments=arguments)


def arguments(index, id, text):
    return typed("response.function_call_arguments.delta", output_index=index, item_id=id, delta=text)


UNTIDY_ITEMS = {
    "interleaved": [
        function("added", 0, "x"),
        function("added", 1, "y"),
        arguments(1, "y", TWO),
        arguments(0, "x", ONE),
    ],
    "no index": [
        function("added", None, "x"),
        arguments(None, "?", ONE),
        function("added", None, "y"),
        arguments(None, "y", TWO),
    ],
    "one index": [function("added", 0, "x"), function("added", 0, "y"), arguments(0, "x", ONE), arguments(0, "y", TWO)],
    "changing ids": [
        function("added", 0, "p"),
        arguments(0, "q", ONE),
        function("done", 0, "r", ONE),
        function("done", 1, "s", TWO),
    ],
    "done alone, with one id": [function("done", 0, "x", ONE), function("done", 1, "x", TWO)],
    "done alone, with one index": [function("done", 0, "x", ONE), function("done", 0, "y", TWO)],
    "only in the final output": [],
}


@pytest.mark.parametrize("name", UNTIDY_ITEMS)
async def test_untidy_response_items_are_assembled(name):
    output = [] if UNTIDY_ITEMS[name] else [{"type": "function_call", "name": "f", "arguments": a} for a in (ONE, TWO)]
    assert (
        calls(await read("responses", *UNTIDY_ITEMS[name], typed("response.completed", response={"output": output})))
        == BOTH
    )


@pytest.mark.parametrize(
    ("protocol", "ending", "reason"),
    [
        ("chat", finish("content_filter"), "content_filter"),
        ("responses", typed("response.incomplete"), "length"),
        ("anthropic", typed("message_delta", delta={"stop_reason": "max_tokens"}) + END["anthropic"], "length"),
        ("anthropic", typed("message_delta", delta={"stop_reason": "refusal"}) + END["anthropic"], "content_filter"),
    ],
)
async def test_an_answer_that_was_cut_says_why(protocol, ending, reason):
    assert (await read(protocol, TEXT[protocol], ending)).finish == reason


URL = "data:image/png;base64,AAAA"
SHAPES = {
    "chat": ("/v1/chat/completions", "max_tokens", "none", {"type": "image_url", "image_url": {"url": URL}}),
    "responses": (
        "/v1/responses",
        "max_output_tokens",
        "none",
        {"type": "input_image", "image_url": URL, "detail": "auto"},
    ),
    "anthropic": (
        "/v1/messages",
        "max_tokens",
        {"type": "none"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    ),
}


@pytest.mark.parametrize("protocol", SHAPES)
async def test_a_request_carries_its_key_settings_images_and_tool_choice(protocol):
    settings = {"api_key_env": "KEY", "max_output_tokens": 99, "options": {"temperature": 0, "stream_options": None}}
    async with open_model(protocol, [END[protocol]], environ={"KEY": "secret\n"}, **settings) as (model, provider):
        shown = message("user", ImagePart("image/png", "AAAA"), "What is it?")
        await model.stream(request(shown, tools=(TOOL,), tool_choice="none"))
    [sent], (path, limit, choice, image) = provider.requests, SHAPES[protocol]
    assert (sent.path, sent.json[limit], sent.json["tool_choice"], sent.json["temperature"]) == (path, 99, choice, 0)
    assert (sent.json["model"], sent.json["stream"], "stream_options" in sent.json) == ("x", True, False)
    assert (sent.json.get("messages") or sent.json["input"])[0]["content"][0] == image
    assert sent.headers.get("x-api-key") == "secret" or sent.headers["authorization"] == "Bearer secret"
