"""Makes one event of a run of events that carry only text, which is what a tick nearly always brings.

One strict decoding of them all costs less than reading one of them with every tolerance. Each function gives `None` for
a run that has anything else in it, whose events are then read one by one.
"""

import re
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Literal, TypeVar

import msgspec

from tercet.schema.json import JsonObject

T = TypeVar("T")


class _Plain(msgspec.Struct, kw_only=True, gc=False):
    error: None = None


class _ChatDelta(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    tool_calls: tuple[()] | None = None
    reasoning_details: tuple[()] | None = None


class _Choice(_Plain):
    delta: _ChatDelta
    finish_reason: None = None
    message: None = None


class _ChatChunk(_Plain):
    choices: tuple[_Choice]
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    service_tier: str | None = None
    type: None = None
    usage: None = None
    x_groq: None = None


class _ResponsesDelta(_Plain):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.reasoning_summary_text.delta",
        "response.function_call_arguments.delta",
    ]
    item_id: str
    output_index: int
    delta: str


class _BlockDelta(msgspec.Struct, gc=False):
    type: Literal["text_delta", "thinking_delta", "input_json_delta"]
    text: str = ""
    thinking: str = ""
    partial_json: str = ""


class _AnthropicDelta(_Plain):
    type: Literal["content_block_delta"]
    index: int
    delta: _BlockDelta


def _decoder(kind: type[T]) -> Callable[[bytes], list[T]]:
    decode_array = msgspec.json.Decoder(list[kind]).decode  # type: ignore[valid-type]

    def decode(events: bytes) -> list[T]:
        # Any other line break could make JSON of what is no event.
        if b"\n" in (items := _between_events(b",", b"\n\n" + events)):
            return []
        try:
            return decode_array(b"[%b]" % items[1:])
        except (ValueError, RecursionError):
            return []

    return decode


_between_events = re.compile(rb"\n\n(?:event: [\w.]+delta\n)?data: ").sub
_chat, _responses, _anthropic = _decoder(_ChatChunk), _decoder(_ResponsesDelta), _decoder(_AnthropicDelta)
_delta, _content, _thought = attrgetter("delta"), attrgetter("content"), attrgetter("reasoning", "reasoning_content")
_item, _block = attrgetter("type", "item_id", "output_index"), attrgetter("index", "delta.type")
_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def merge_chat(events: bytes) -> JsonObject | None:
    if not (run := _chat(events)):
        return None
    deltas = [each.choices[0].delta for each in run]
    delta = {"content": _joined(map(_content, deltas))}
    if any(map(any, thoughts := list(map(_thought, deltas)))):
        if delta["content"] or len({(not one, not other) for one, other in thoughts}) > 1:
            return None
        delta["reasoning"], delta["reasoning_content"] = map(_joined, zip(*thoughts, strict=True))
    merged: JsonObject = {"choices": [{"delta": delta}]}
    return merged | {"service_tier": tier} if (tier := run[-1].service_tier) else merged


def merge_responses(events: bytes) -> JsonObject | None:
    if len(items := set(map(_item, run := _responses(events)))) != 1:
        return None
    [(type, id, index)] = items
    return {"type": type, "item_id": id, "output_index": index, "delta": "".join(map(_delta, run))}


def merge_anthropic(events: bytes) -> JsonObject | None:
    if len(blocks := set(map(_block, run := _anthropic(events)))) != 1:
        return None
    [(index, type)] = blocks
    text = "".join([getattr(each.delta, _FIELDS[type]) for each in run])
    return {"type": "content_block_delta", "index": index, "delta": {"type": type, _FIELDS[type]: text}}


def _joined(texts: Iterable[str | None]) -> str:
    return "".join(filter(None, texts))


MERGERS = {"chat": merge_chat, "responses": merge_responses, "anthropic": merge_anthropic}
