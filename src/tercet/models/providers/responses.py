"""OpenAI's Responses protocol, used without state on the server."""

import re

from tercet.models.model import ModelRequest
from tercet.models.prices import terms_in
from tercet.models.providers.dialect import Dialect
from tercet.models.providers.draft import Draft, DraftPart, Kind
from tercet.models.providers.endpoint import Endpoint
from tercet.models.providers.failures import reported
from tercet.models.providers.history import EncodedHistory, Prompt, Reply, Result, cache_key, data_url
from tercet.models.providers.usage import cost_in, tokens_in
from tercet.models.providers.wire import as_arguments, as_index, as_object, as_objects, as_text, dumps
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, ImagePart, ReasoningPart, TextPart, ToolPart

_ITEMS: dict[str, Kind] = {"message": "text", "reasoning": "reasoning", "function_call": "call"}
_DELTAS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "call",
}


class Responses:
    history_field = "input"
    call_id_pattern = re.compile(r"[A-Za-z0-9_-]{1,64}")

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self.max_output_tokens = endpoint, endpoint.max_output_tokens
        self.headers = {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}

    def body(self, request: ModelRequest, history: EncodedHistory) -> JsonObject:
        endpoint = self._endpoint
        body: JsonObject = {"store": False}
        # Models from before reasoning refuse to be asked for it.
        if not endpoint.model.removeprefix("ft:").startswith(("gpt-3", "gpt-4", "chatgpt-")):
            body["include"] = ["reasoning.encrypted_content"]
        if request.system.strip():
            body["instructions"] = request.system
        if request.tools:
            # Strict is the default here, and it refuses a schema with optional parameters.
            common = {"type": "function", "strict": False}
            body["tools"] = [
                common | {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
                for tool in request.tools
            ]
            if request.tool_choice == "none":
                body["tool_choice"] = "none"
            elif request.forced_tool and history.dialect.forces_tools:
                body["tool_choice"] = {"type": "function", "name": request.forced_tool}
        if limit := request.max_output_tokens or endpoint.max_output_tokens:
            body["max_output_tokens"] = limit
        if endpoint.is_openai:
            body["prompt_cache_key"] = cache_key(request.session_id)
        return body

    def prompt(self, prompt: Prompt, dialect: Dialect) -> list[JsonObject]:
        results: list[JsonObject] = [
            {"type": "function_call_output", "call_id": result.call_id, "output": _output(result)}
            for result in prompt.results
        ]
        return results + [{"role": "user", "content": [_input(part) for part in said]} for said in prompt.all_said]

    def reply(self, reply: Reply, dialect: Dialect) -> list[JsonObject]:
        items = [(item, as_text((part.opaque or {}).get("item_id"))) for part in reply if (item := _item(part))]
        # The server pairs reasoning with what follows it by their ids, and refuses half of a pair.
        paired = any(item["type"] == "reasoning" for item, _ in items)
        return [item | {"id": id} if paired and id else item for item, id in items]

    def reader(self, draft: Draft) -> "ResponsesReader":
        return ResponsesReader(draft)


def _output(result: Result) -> str | list[JsonObject]:
    return [_input(part) for part in (result.text, *result.files)] if result.files else result.text


def _input(part: str | Attachment) -> JsonObject:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, ImagePart):
        return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
    return {"type": "input_file", "filename": part.name or "document.pdf", "file_data": data_url(part)}


def _item(part: TextPart | ReasoningPart | ToolPart) -> JsonObject | None:
    opaque = part.opaque or {}
    if isinstance(part, ToolPart):
        arguments = dumps(part.arguments).decode()
        return {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": arguments}
    if isinstance(part, TextPart):
        content = [{"type": "output_text", "text": part.text, "annotations": []}]
        message = {"type": "message", "role": "assistant", "status": "completed", "content": content}
        return message | {"phase": phase} if (phase := as_text(opaque.get("phase"))) else message
    if encrypted := as_text(opaque.get("encrypted_content")):
        return {"type": "reasoning", "encrypted_content": encrypted, "summary": as_objects(opaque.get("summary"))}
    return None


class ResponsesReader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._blocks: dict[tuple[Kind, int | str], DraftPart] = {}
        self._latest: dict[Kind, DraftPart] = {}
        self._done: set[DraftPart] = set()

    def read(self, event: JsonObject) -> None:
        type = as_text(event.get("type"))
        if kind := _DELTAS.get(type):
            self._draft.write(self._block(kind, event), as_text(event.get("delta")))
        elif type == "response.function_call_arguments.done":
            self._draft.settle(self._block("call", event), as_arguments(event.get("arguments")))
        elif type == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._draft.write(self._block("reasoning", event), "\n\n")
        elif type in ("response.output_item.added", "response.output_item.done"):
            item = as_object(event.get("item"))
            if kind := _ITEMS.get(as_text(item.get("type"))):
                added = type.endswith("added")
                self._take(self._block(kind, event, added), item, done=not added)
                self._draft.think(added and kind == "reasoning")
        elif type in ("response.completed", "response.incomplete", "response.failed"):
            self._end(type, as_object(event.get("response")))

    def read_whole(self, response: JsonObject) -> None:
        if "output" in response and response.get("status") not in ("queued", "in_progress"):
            self._end("response.completed", response)

    def close(self) -> None:
        """Nothing is left to do: only a terminal event finishes the answer."""

    def _block(self, kind: Kind, event: JsonObject, added: bool = False) -> DraftPart:
        """Some servers give no index, some give every item the same one, and some change an item's id each time."""
        item, index = as_object(event.get("item")), as_index(event.get("output_index"))
        keys: list[int | str] = [
            id for id in map(as_text, (event.get("item_id"), item.get("id"), item.get("call_id"))) if id
        ]
        if index is not None:
            keys.append(index)
        if not added:
            known = [self._blocks[kind, key] for key in keys if (kind, key) in self._blocks]
            if unfinished := [block for block in known if block not in self._done]:
                return unfinished[0]
            if keys and len(known) == len(keys):
                return known[0]
            if index is None and (latest := self._latest.get(kind)) and latest not in self._done:
                return latest
        block = self._latest[kind] = self._draft.open(kind)
        self._blocks.update({(kind, key): block for key in keys})
        self._draft.unseen(1 + sum(len(str(key)) for key in keys))
        return block

    def _take(self, block: DraftPart, item: JsonObject, *, done: bool) -> None:
        if block.kind == "call":
            block.name = as_text(item.get("name")) or block.name
            kept = {"id": item.get("call_id")}
            text = as_arguments(item.get("arguments"))
        else:
            shown = as_objects(item.get("summary")) or as_objects(item.get("content"))
            kept = {"phase": item.get("phase")}
            between = "\n\n" if block.kind == "reasoning" else ""
            text = between.join(as_text(part.get("text") or part.get("refusal")) for part in shown)
            # The encrypted content of an item that has only begun is not the whole.
            if done and item.get("encrypted_content"):
                kept = {"encrypted_content": item["encrypted_content"], "summary": item.get("summary")}
        if block.kind != "reasoning" or "encrypted_content" in kept:
            kept["item_id"] = item.get("id")
        if news := {key: value for key, value in kept.items() if value and value != block.opaque.get(key)}:
            block.opaque.update(news)
            self._draft.unseen(len(dumps(news)) + len(block.name))
        if done:
            self._done.add(block)
            self._draft.settle(block, text)

    def _end(self, type: str, response: JsonObject) -> None:
        draft, usage = self._draft, as_object(response.get("usage"))
        draft.usage, draft.cost = tokens_in(usage, "input_tokens", "output_tokens"), cost_in(usage)
        draft.terms = terms_in(response)
        if type == "response.failed" or response.get("error") or response.get("status") in ("failed", "cancelled"):
            raise reported(response.get("error") or "the response failed")
        # The final output repeats the items in order, and some servers send an item nowhere else.
        streamed = {kind: iter([b for b in draft.blocks if b.kind == kind]) for kind in _ITEMS.values()}
        for item in as_objects(response.get("output")):
            if kind := _ITEMS.get(as_text(item.get("type"))):
                block = next(streamed[kind], None) or draft.open(kind)
                if block not in self._done or (kind == "reasoning" and not block.opaque):
                    self._take(block, item, done=True)
        draft.finish, draft.ended = "stop", True
        if type == "response.incomplete" or response.get("status") == "incomplete":
            reason = as_text(as_object(response.get("incomplete_details")).get("reason"))
            draft.finish = "length" if reason in ("", "max_output_tokens") else reason
