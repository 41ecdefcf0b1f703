"""Each parser of ours gives a value or a clear error for any input. The tests' timeout bounds their time."""

import contextlib
import json
import random

import pytest

from support.calling import Live
from tercet.models.model import ModelError
from tercet.models.providers import anthropic, chat_stream, http_model, responses
from tercet.models.providers.draft import Draft
from tercet.models.providers.failures import reported
from tercet.models.providers.sse import EventParser
from tercet.models.schemas import Mended
from tercet.schema.json import check_json
from tercet.tools.arguments import coerced, read_arguments
from tercet.tools.commands import command_resources
from tercet.tools.terminal import as_shown
from tercet.tools.tool import ToolError

ROUNDS = 1500
SCHEMA = [
    "type",
    "properties",
    "items",
    "prefixItems",
    "required",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "$defs",
    "additionalProperties",
    "a",
    "é",
]
SCHEMA += ["object", "array", "integer", "string", "null", "#", "#/$defs/a", "#/properties/a/0", "1", "[1]", "true"]
STREAM = [
    "type",
    "index",
    "delta",
    "choices",
    "content",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "id",
    "item",
    "output_index",
    "response",
    "output",
]
STREAM += [
    "usage",
    "message",
    "text",
    "finish_reason",
    "stop_reason",
    "content_block",
    "thinking",
    "tool_use",
    "reasoning_details",
    "error",
]
STREAM += [
    "content_block_start",
    "content_block_delta",
    "message_delta",
    "message_stop",
    "text_delta",
    "input_json_delta",
]
STREAM += [
    "response.output_item.added",
    "response.output_item.done",
    "response.completed",
    "function_call",
    "reasoning",
]
STREAM += ["response.output_text.delta", "<think>", "</th", "{", "{}", "\ud83d", "stop"]


def value(draw, words, depth=4):
    match draw.randrange(8 if depth else 3):
        case 0:
            return draw.choice((None, True, 0, 1, -1, 1.5, 2.0, ""))
        case 1 | 2:
            return draw.choice(words)
        case 3 | 4:
            return [value(draw, words, depth - 1) for _ in range(draw.randrange(3))]
    return record(draw, words, depth - 1)


def record(draw, words, depth=4):
    return {key: value(draw, words, depth) for key in draw.choices(words, k=draw.randrange(7))}


def mangled(draw, text):
    at = draw.randrange(len(text) + 1)
    return draw.choice((text, text, text[:at], text[:at] + draw.choice('"\\{\r\n\0') + text[at:]))


@pytest.mark.parametrize("reader", [chat_stream.ChatReader, responses.ResponsesReader, anthropic.AnthropicReader])
def test_event_streams(reader):
    draw, answers = random.Random(1), 0
    for _ in range(ROUNDS // 5):
        draft, parser = Draft(Live()), EventParser()
        events = [record(draw, STREAM, 2) | {"type": draw.choice(STREAM), "error": None} for _ in range(6)]
        events += [
            {"choices": [{"delta": {"tool_calls": [record(draw, STREAM[:10], 2)], "content": draw.choice(STREAM)}}]}
        ]
        body, reading = (
            mangled(draw, "".join(f"data: {json.dumps(each)}\n\n" for each in events)).encode(),
            reader(draft),
        )
        with contextlib.suppress(ModelError):
            for at in range(0, len(body), size := draw.randint(20, 900)):
                http_model._dispatch(parser.feed(body[at : at + size]), reading, draft)
            reading.read_whole(events[0])
            reading.close()
            answers += bool(draft.answer({}).finish)
        assert reported(events[0], draw.choice((None, 400, 429))).type
    assert answers


def test_tool_arguments():
    draw, taken = random.Random(2), 0
    for _ in range(ROUNDS):
        with contextlib.suppress(ToolError):
            arguments = read_arguments(mangled(draw, json.dumps(record(draw, SCHEMA[-13:], 2))))
            schema = {"type": "object", "properties": dict.fromkeys(arguments, record(draw, SCHEMA, 2))}
            check_json(coerced(arguments, schema | record(draw, SCHEMA, 2)), "arguments")
            taken += 1
    assert taken


def test_schema_mending():
    draw = random.Random(3)
    for _ in range(ROUNDS):
        given = record(draw, SCHEMA, 3)
        before, mended = json.dumps(given), Mended(given, inlines=draw.random() < 0.5).schema
        assert (mended["type"], type(mended["properties"]), json.dumps(given)) == ("object", dict, before)
    bomb = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 9} for n in range(40)}
    assert len(str(Mended({"properties": {"a": bomb["d0"]}, "$defs": bomb}, inlines=True).schema)) < 10**6


def test_shell_syntax_and_terminal_output():
    draw = random.Random(4)
    words = [
        *"\"'`$()<>|&;\\#\n\t\r\b -=",
        "<<",
        "<<'E'",
        "\nE\n",
        "\"$(cat <<'E'\n",
        ')"',
        "git",
        "sh",
        "\x1b",
        "[",
        "2A",
    ]
    texts = ["".join(draw.choices(words, k=draw.randrange(20))) for _ in range(ROUNDS)]
    for text in [*texts, *(word * (20_000 // len(word)) for word in words)]:
        assert command_resources(f"a {text}") and "\x1b" not in as_shown(text)
