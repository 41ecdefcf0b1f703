"""Requests in the Chat Completions protocol."""

import re

from tercet.models.model import ModelRequest
from tercet.models.providers.chat_stream import ChatReader
from tercet.models.providers.dialect import Dialect
from tercet.models.providers.draft import Draft
from tercet.models.providers.endpoint import Endpoint
from tercet.models.providers.history import EncodedHistory, Prompt, Reply, Said, cache_key, data_url
from tercet.models.providers.wire import as_object, as_objects, dumps
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, ImagePart, ReasoningPart, TextPart, ToolPart

# Google's documented stand-in, for a call that Gemini did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatCompletions:
    history_field = "messages"
    call_id_pattern = re.compile(r"[A-Za-z0-9_.:-]{1,128}")

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self.max_output_tokens = endpoint, endpoint.max_output_tokens
        self.headers = {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}

    def body(self, request: ModelRequest, history: EncodedHistory) -> JsonObject:
        endpoint = self._endpoint
        body: JsonObject = {
            "messages": [{"role": "system", "content": request.system}] if request.system.strip() else []
        }
        if history.dialect.stream_options:
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
                }
                for tool in request.tools
            ]
            if request.tool_choice == "none":
                body["tool_choice"] = "none"
            elif request.forced_tool and history.dialect.forces_tools:
                body["tool_choice"] = {"type": "function", "function": {"name": request.forced_tool}}
        if limit := request.max_output_tokens or endpoint.max_output_tokens:
            body[history.dialect.limit_field] = limit
        if endpoint.is_openai:
            body["prompt_cache_key"] = cache_key(request.session_id)
        elif endpoint.host == "openrouter.ai":
            body["session_id"] = cache_key(request.session_id)
            if endpoint.model.startswith("anthropic/"):
                body["cache_control"] = {"type": "ephemeral"}
        return body

    def prompt(self, prompt: Prompt, dialect: Dialect) -> list[JsonObject]:
        messages: list[JsonObject] = [
            {"role": "tool", "tool_call_id": result.call_id, "content": result.text} for result in prompt.results
        ]
        said = prompt.all_said
        # A tool's message can hold only text.
        if shown := [(f"The files of the call {each.call_id}:", *each.files) for each in prompt.results if each.files]:
            said = (*shown, *said)
        if dialect.strict_turns and said:
            said = (tuple(part for one in said for part in one),)
            if messages:
                messages += self.reply((TextPart("(I have the results.)"),), dialect)
        return messages + [{"role": "user", "content": _content(one)} for one in said]

    def reply(self, reply: Reply, dialect: Dialect) -> list[JsonObject]:
        text = "".join(part.text for part in reply if isinstance(part, TextPart))
        calls = [_call(part) for part in reply if isinstance(part, ToolPart)]
        message: JsonObject = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = calls
            if dialect.signature_on_every_call:
                calls[0].setdefault("extra_content", _NO_SIGNATURE)
        for part in reply:
            if isinstance(part, ReasoningPart) and part.opaque:
                field = part.opaque.get("field")
                if details := as_objects(part.opaque.get("reasoning_details")):
                    message["reasoning_details"] = details
                elif field in ("reasoning_content", "reasoning") and (calls or dialect.reasoning_on_every_turn):
                    message[field] = part.text
        if dialect.reasoning_on_every_turn:
            # Kimi takes an empty string for a missing one.
            message.setdefault("reasoning_content", " ")
        return [message]

    def reader(self, draft: Draft) -> ChatReader:
        return ChatReader(draft)


def _content(said: Said) -> str | list[JsonObject]:
    texts = [part for part in said if isinstance(part, str)]
    if len(texts) == len(said):
        return "\n\n".join(texts)
    return [_part(part) for part in said]


def _part(part: str | Attachment) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, ImagePart):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": data_url(part)}}


def _call(part: ToolPart) -> JsonObject:
    function = {"name": part.name, "arguments": dumps(part.arguments).decode()}
    call: JsonObject = {"id": part.id, "type": "function", "function": function}
    if extra := as_object((part.opaque or {}).get("extra_content")):
        call["extra_content"] = extra
    return call
