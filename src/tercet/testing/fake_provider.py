"""A provider on loopback that plays a scene in any of the three protocols, well enough for the official SDKs."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal, TypeAlias

from attrs import frozen

from tercet.schema.json import JsonObject

Protocol: TypeAlias = Literal["chat", "responses", "anthropic"]
Stream: TypeAlias = Iterator[JsonObject | str | float]
"""Events, and pauses in seconds."""

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 1000, 600, 70
TOOL = "purge"


@frozen(kw_only=True)
class Scene:
    """What the provider does with one request. With a `status`, it refuses with `code` and `text`.

    `ending` is how the stream goes on after `text`, or after the `arguments` of a call.
    """

    text: str = ""
    arguments: str | None = None
    ending: Literal["stop", "length", "cut", "broken", "error"] = "stop"
    silent_seconds: float = 0
    status: int = 200
    code: str = ""


@contextlib.contextmanager
def open_provider(protocol: Protocol, scene_for: Callable[[str], Scene]) -> Iterator[str]:
    """Gives its base URL. `scene_for` takes the body of a request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            scene = scene_for(self.rfile.read(int(self.headers["content-length"])).decode())
            with contextlib.suppress(OSError):
                _play(self, protocol, scene)

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{'' if protocol == 'anthropic' else '/v1'}"
        finally:
            server.shutdown()


def _play(handler: BaseHTTPRequestHandler, protocol: Protocol, scene: Scene) -> None:
    handler.send_response(scene.status)
    handler.send_header("content-type", "text/event-stream" if scene.status == 200 else "application/json")
    if scene.ending == "broken":
        handler.send_header("content-length", "1000000")
    handler.end_headers()
    if scene.status != 200:
        handler.wfile.write(json.dumps({"type": "error", "error": _error(scene)}).encode())
        return
    for event in _STREAMS[protocol](scene):
        if isinstance(event, str):
            handler.wfile.write(f"data: {event}\n\n".encode())
        elif isinstance(event, dict):
            name = f"event: {event['type']}\n" if "type" in event else ""
            handler.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        else:
            time.sleep(event)


def _error(scene: Scene) -> JsonObject:
    return {"type": scene.code, "code": scene.code, "message": scene.text or "It failed."}


def _chat(scene: Scene) -> Stream:
    def chunk(delta: JsonObject, finish: str | None = None) -> JsonObject:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    head: JsonObject = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    yield chunk({"role": "assistant", "content": scene.text})
    if scene.arguments is not None:
        function = {"name": TOOL, "arguments": scene.arguments}
        yield chunk({"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": function}]})
    if scene.ending == "error":
        yield {"error": _error(scene)}
    elif scene.ending in ("stop", "length"):
        yield chunk({}, "tool_calls" if scene.ending == "stop" and scene.arguments else scene.ending)
        usage = {"prompt_tokens": INPUT_TOKENS, "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}
        usage |= {"completion_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
        yield head | {"choices": [], "usage": usage}
        yield "[DONE]"


def _responses(scene: Scene) -> Stream:
    response: JsonObject = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
    yield {"type": "response.created", "response": response | {"status": "in_progress"}}
    if scene.silent_seconds:
        thought = {"output_index": 0, "item": {"type": "reasoning", "id": "rs_1", "summary": []}}
        yield from ({"type": "response.output_item.added", **thought}, scene.silent_seconds)
        yield {"type": "response.output_item.done", **thought}
    place: JsonObject = {"output_index": int(bool(scene.silent_seconds)), "item_id": "item_1"}
    if scene.arguments is None:
        item = {"type": "message", "id": "item_1", "role": "assistant", "status": "in_progress", "content": []}
        yield {"type": "response.output_item.added", "item": item, **place}
        yield {"type": "response.output_text.delta", "content_index": 0, "delta": scene.text, **place}
    else:
        item = {"type": "function_call", "id": "item_1", "call_id": "call_1", "name": TOOL, "arguments": ""}
        yield {"type": "response.output_item.added", "item": item, **place}
        yield {"type": "response.function_call_arguments.delta", "delta": scene.arguments, **place}
    response["usage"] = {
        "input_tokens": INPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    if scene.ending == "stop":
        yield {"type": "response.completed", "response": response | {"status": "completed"}}
    elif scene.ending == "length":
        details = {"status": "incomplete", "incomplete_details": {"reason": scene.code or "max_output_tokens"}}
        yield {"type": "response.incomplete", "response": response | details}
    elif scene.ending == "error":
        yield {"type": "response.failed", "response": response | {"status": "failed", "error": _error(scene)}}


def _anthropic(scene: Scene) -> Stream:
    def block(step: str, **fields: object) -> JsonObject:
        return {"type": f"content_block_{step}", "index": index, **fields}

    usage = {"input_tokens": INPUT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    index = 0
    if scene.silent_seconds:
        yield block("start", content_block={"type": "thinking", "thinking": "", "signature": ""})
        yield from (scene.silent_seconds, block("delta", delta={"type": "signature_delta", "signature": "s"}))
        yield block("stop")
        index = 1
    if scene.arguments is None:
        yield block("start", content_block={"type": "text", "text": ""})
        yield block("delta", delta={"type": "text_delta", "text": scene.text})
    else:
        yield block("start", content_block={"type": "tool_use", "id": "call_1", "name": TOOL, "input": {}})
        yield block("delta", delta={"type": "input_json_delta", "partial_json": scene.arguments})
    if scene.ending == "error":
        yield {"type": "error", "error": _error(scene)}
    elif scene.ending in ("stop", "length"):
        reason = "max_tokens" if scene.ending == "length" else "tool_use" if scene.arguments else "end_turn"
        yield block("stop")
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": OUTPUT_TOKENS}}
        yield {"type": "message_stop"}


_STREAMS: dict[Protocol, Callable[[Scene], Stream]] = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}
