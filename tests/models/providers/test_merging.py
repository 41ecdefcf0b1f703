"""A run of events means the same whether it is merged or read one by one."""

import json
import random

import pytest

from support.calling import Live
from tercet.models.model import ModelError
from tercet.models.providers import http_model
from tercet.models.providers.anthropic import AnthropicReader
from tercet.models.providers.chat_stream import ChatReader
from tercet.models.providers.draft import Draft
from tercet.models.providers.merging import MERGERS
from tercet.models.providers.responses import ResponsesReader
from tercet.models.providers.sse import EventParser

TEXTS = ["a", " b", "", "é😀", "\n\ndata: ", "<think>", "</th", "ink>", '"', "{}"]


def chat(draw, kind):
    fields = [("content",), ("reasoning",), ("reasoning_content",), ("reasoning", "reasoning_content")][kind]
    return {"choices": [{"index": 0, "delta": dict.fromkeys(fields, draw.choice(TEXTS)), "finish_reason": None}]}


def responses(draw, kind):
    name = ["output_text", "reasoning_text", "function_call_arguments", "output_text"][kind]
    return {"type": f"response.{name}.delta", "item_id": f"i{kind}", "output_index": kind, "delta": draw.choice(TEXTS)}


def anthropic(draw, kind):
    name, field = [("text", "text"), ("thinking", "thinking"), ("input_json", "partial_json"), ("text", "text")][kind]
    return {"type": "content_block_delta", "index": kind, "delta": {"type": f"{name}_delta", field: draw.choice(TEXTS)}}


ODD = [
    lambda event: event | {"error": {"message": "no"}},
    lambda event: event | {"usage": {"prompt_tokens": 3}},
    lambda event: event | {"choices": [{"delta": {"content": "\ud83d"}, "finish_reason": "length"}]},
    lambda event: event | {"choices": [{"delta": {"tool_calls": [{"function": {"name": "f"}}]}}]},
    lambda event: f"event: error\ndata: {json.dumps(event)}",
    lambda event: f"{json.dumps(event)}",
    lambda event: ": ping",
    lambda event: "data: [DONE]",
]


def written(event):
    if isinstance(event, str):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}"


def outcome(reader, runs, merge):
    draft, parser = Draft(Live()), EventParser()
    reading, merges = reader(draft), 0
    try:
        for text in runs:
            if draft.ended:
                break
            if merged := merge(text):
                reading.read(merged)
                merges += 1
            else:
                http_model._dispatch(parser.events(text), reading, draft)
        reading.close()
    except ModelError as error:
        return str(error), merges
    return (draft.answer({}), draft.ended, parser.stray), merges


@pytest.mark.parametrize(
    ("make", "reader"), [(chat, ChatReader), (responses, ResponsesReader), (anthropic, AnthropicReader)]
)
def test_merging_changes_no_answer(make, reader):
    draw, merges = random.Random(1), 0
    for _ in range(400):
        runs = []
        for _ in range(4):
            usual = draw.randrange(4)
            events = [make(draw, draw.choice([usual] * 9 + [0, 1])) for _ in range(draw.randint(1, 5))]
            events = [draw.choice(ODD)(each) if draw.random() < 0.05 else each for each in events]
            runs.append("\n\n".join(map(written, events)).encode())
        merged, count = outcome(reader, runs, MERGERS[make.__name__])
        assert merged == outcome(reader, runs, lambda text: None)[0], runs
        merges += count
    assert merges > 400
