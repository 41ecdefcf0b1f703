"""Anthropic's Messages protocol."""

import re

from tercet.models.model import ModelRequest, ToolSpec, usual_output_limit
from tercet.models.prices import terms_in
from tercet.models.providers.dialect import Dialect
from tercet.models.providers.draft import Draft, DraftPart, Kind
from tercet.models.providers.endpoint import Endpoint
from tercet.models.providers.history import EncodedHistory, Prompt, Reply, Result
from tercet.models.providers.usage import cost_in
from tercet.models.providers.wire import as_arguments, as_count, as_index, as_object, as_objects, as_text
from tercet.schema.attachments import PDF, text_in
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, ImagePart, ReasoningPart, TextPart, ToolPart, Usage

_MIN_THINKING_TOKENS = 1024
_ADAPTIVE_THINKING_TOKENS = 47_616
"""With the usual limit it makes 64,000, which every model that thinks adaptively takes."""
_THINKS_BY_DEFAULT = re.compile(r"claude-(fable|mythos|[a-z]+-([5-9]|[1-9][0-9])\b)")
_CACHE = {"cache_control": {"type": "ephemeral"}}
# Some hosts of this protocol refuse a history with calls unless the request defines a tool.
_NO_TOOLS = (ToolSpec("unavailable", "No tool is available. Never call this.", {"type": "object", "properties": {}}),)
_BLOCKS: dict[str, Kind] = {
    "text": "text",
    "thinking": "reasoning",
    "redacted_thinking": "reasoning",
    "tool_use": "call",
}
_DELTAS: dict[str, tuple[Kind, str]] = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("reasoning", "thinking"),
    "signature_delta": ("reasoning", "signature"),
    "input_json_delta": ("call", "partial_json"),
}

_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class AnthropicMessages:
    history_field = "messages"
    call_id_pattern = re.compile(r"[A-Za-z0-9_-]{1,64}")

    def __init__(self, endpoint: Endpoint, context_window: int | None) -> None:
        self.headers = {"anthropic-version": "2023-06-01"} | ({"x-api-key": endpoint.key} if endpoint.key else {})
        thinking = as_count(as_object(endpoint.options.get("thinking")).get("budget_tokens"))
        self._can_force = not thinking
        default = "adaptive" if _THINKS_BY_DEFAULT.search(endpoint.model) else None
        if as_object(endpoint.options.get("thinking")).get("type", default) == "adaptive":
            thinking = min(_ADAPTIVE_THINKING_TOKENS, (context_window or 2**31) // 4)
        self.max_output_tokens: int | None = endpoint.max_output_tokens or usual_output_limit(context_window) + thinking

    def body(self, request: ModelRequest, history: EncodedHistory) -> JsonObject:
        body: JsonObject = {"max_tokens": self.max_output_tokens}
        if request.system.strip():
            body["system"] = [{"type": "text", "text": request.system, **_CACHE}]
        if tools := request.tools or (_NO_TOOLS if history.has_calls else ()):
            body["tools"] = [
                {"name": tool.name, "description": tool.description, "input_schema": tool.parameters} for tool in tools
            ]
            body["tools"][-1].update(_CACHE)
            if request.tool_choice == "none" or not request.tools:
                body["tool_choice"] = {"type": "none"}
            elif request.forced_tool and self._can_force and history.dialect.forces_tools:
                body["tool_choice"] = {"type": "tool", "name": request.forced_tool}
        return body

    def prompt(self, prompt: Prompt, dialect: Dialect) -> list[JsonObject]:
        content: list[JsonObject] = [
            {"type": "tool_result", "tool_use_id": result.call_id, "content": _content(result)}
            | ({"is_error": True} if result.failed else {})
            for result in prompt.results
        ]
        content += [_said(part) for said in prompt.said for part in said]
        # The cache is searched only 20 blocks back from a mark, so the prompt before the last keeps its mark too.
        if prompt.recent:
            content[-1].update(_CACHE)
        if prompt.reminder:
            content.append(_said(prompt.reminder))
        return [{"role": "user", "content": content}]

    def reply(self, reply: Reply, dialect: Dialect) -> list[JsonObject]:
        blocks = [block for part in reply if (block := _block(part))]
        # Text after a call is refused, unless the turn is signed, and then its order must not change.
        if all(block["type"] in ("text", "tool_use") for block in blocks):
            blocks.sort(key=lambda block: block["type"] == "tool_use")
        return [{"role": "assistant", "content": blocks}]

    def reader(self, draft: Draft) -> "AnthropicReader":
        return AnthropicReader(draft)


def fit_thinking(options: JsonObject, max_tokens: int) -> JsonObject:
    """A budget for thinking must be below the limit of output, of which it may then take half."""
    thinking = as_object(options.get("thinking"))
    if as_count(thinking.get("budget_tokens")) < max_tokens:
        return options
    half = max_tokens // 2
    return options | {"thinking": thinking | {"budget_tokens": half} if half >= _MIN_THINKING_TOKENS else None}


def _content(result: Result) -> str | list[JsonObject]:
    return [_said(part) for part in (result.text, *result.files)] if result.files else result.text


def _said(part: str | Attachment) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": part.data}
    if isinstance(part, ImagePart):
        return {"type": "image", "source": source}
    if part.media_type != PDF:
        source = {"type": "text", "media_type": "text/plain", "data": text_in(part)}
    return {"type": "document", "source": source} | ({"title": part.name[:500]} if part.name else {})


def _block(part: TextPart | ReasoningPart | ToolPart) -> JsonObject | None:
    if isinstance(part, TextPart):
        return _said(part.text)
    if isinstance(part, ToolPart):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
    opaque = part.opaque or {}
    if redacted := as_text(opaque.get("redacted")):
        return {"type": "redacted_thinking", "data": redacted}
    if signature := as_text(opaque.get("signature")):
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return None


class AnthropicReader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._blocks: dict[int | None, DraftPart | None] = {}
        self._inputs: dict[DraftPart, str] = {}
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._finish = "stop"

    def read(self, event: JsonObject) -> None:
        type, index = event.get("type"), as_index(event.get("index"))
        if type == "content_block_delta":
            self._delta(index, as_object(event.get("delta")))
        elif type == "content_block_start":
            self._blocks[index] = self._blocks[None] = self._start(as_object(event.get("content_block")))
        elif type == "content_block_stop":
            self._draft.think(False)
        elif type == "message_start":
            self._count(as_object(as_object(event.get("message")).get("usage")))
        elif type == "message_delta":
            self._stop(as_object(event.get("delta")))
            self._count(as_object(event.get("usage")))
        elif type == "message_stop":
            self._draft.finish, self._draft.ended = self._finish, True

    def read_whole(self, message: JsonObject) -> None:
        for content in as_objects(message.get("content")):
            self._start(content)
        self._count(as_object(message.get("usage")))
        self._stop(message)
        self._draft.finish = as_text(message.get("stop_reason"))

    def close(self) -> None:
        for block, arguments in self._inputs.items():
            if not block.pieces:
                block.pieces.append(arguments)

    def _stop(self, fields: JsonObject) -> None:
        self._finish = as_text(fields.get("stop_reason")) or self._finish
        details = as_object(fields.get("stop_details"))
        if why := ": ".join(filter(None, (as_text(details.get(name)) for name in ("category", "explanation")))):
            self._draft.write(self._draft.open("text"), f"\n[The provider refused this. {why}]")

    def _start(self, content: JsonObject) -> DraftPart | None:
        """`None` stands for a block that is the server's own business, such as its web search."""
        kind = _BLOCKS.get(as_text(content.get("type")))
        block = self._draft.open(kind or "text")
        self._draft.unseen(1)
        self._draft.think(kind == "reasoning")
        if kind is None:
            return None
        block.name = as_text(content.get("name"))
        kept = {"id": content.get("id"), "signature": content.get("signature"), "redacted": content.get("data")}
        block.opaque = {key: value for key, value in kept.items() if as_text(value)}
        if content.get("input"):
            self._inputs[block] = as_arguments(content["input"])
        self._draft.unseen(sum(map(len, [block.name, self._inputs.get(block, ""), *block.opaque.values()])))
        self._draft.write(block, as_text(content.get("text") or content.get("thinking")))
        return block

    def _delta(self, index: int | None, delta: JsonObject) -> None:
        if (known := _DELTAS.get(as_text(delta.get("type")))) is None:
            return
        kind, field = known
        text, block = as_text(delta.get(field)), self._blocks.get(index)
        if block is None and index in self._blocks:
            self._draft.unseen(len(text))
            return
        if block is None or block.kind != kind:
            block = self._blocks[index] = self._draft.open(kind)
        if field == "signature":
            self._draft.unseen(len(text))
            block.opaque["signature"] = block.opaque.get("signature", "") + text
        else:
            self._draft.write(block, text)

    def _count(self, usage: JsonObject) -> None:
        """The counts are running totals, and `input_tokens` leaves out what the cache read or wrote."""
        if usage:
            self._counts = {name: as_count(usage.get(name)) or count for name, count in self._counts.items()}
            fresh, output, read, written = self._counts.values()
            self._draft.usage = Usage(fresh + read + written, output, read, written)
            hourly = as_count(as_object(usage.get("cache_creation")).get("ephemeral_1h_input_tokens"))
            self._draft.hour_cache_tokens = hourly or self._draft.hour_cache_tokens
            self._draft.terms |= terms_in(usage)
            self._draft.cost = cost_in(usage)
