"""A provider that calls a tool and then streams an answer, in which each token is the time at which it was sent."""

import json
import re
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import Any

TOKEN_SECONDS = 0.02
STAMP = re.compile(rb"#(\d{13})#")
WARM_UP = "warm up"
_BLANK = "#0000000000000#"
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_ARGUMENTS, _RESULT = '{"task": "it"}', b"it: done"


def stamp() -> bytes:
    """In microseconds. Every process reads the same monotonic clock."""
    return b"#%013d#" % (time.monotonic_ns() // 1000 % 10**13)


def age_seconds(digits: bytes) -> float:
    return (time.monotonic_ns() // 1000 % 10**13 - int(digits)) / 1e6


def _chunks(*events: Any) -> bytes:
    def chunk(event: Any) -> bytes:
        name = f"event: {event['type']}\n" if "type" in event else ""
        data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
        return b"%x\r\n%b\r\n" % (len(data), data)

    return b"".join(map(chunk, events))


def _chat(call_id: str) -> list[list[Any]]:
    def delta(finish: str | None = None, **fields: Any) -> dict[str, Any]:
        return head | {"choices": [{"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish}]}

    head = {"id": "chatcmpl-".ljust(38, "0"), "object": "chat.completion.chunk", "created": 0, "model": "paced"}
    end = [head | {"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": 5, "total_tokens": 55}}, "[DONE]"]
    call = {"index": 0, "id": call_id, "type": "function", "function": {"name": "perform", "arguments": _ARGUMENTS}}
    return [
        [delta(role="assistant", tool_calls=[call]), delta("tool_calls"), *end],
        [delta(role="assistant", content="")],
        [delta(content=_BLANK)],
        [delta("stop"), *end],
    ]


def _responses(call_id: str) -> list[list[Any]]:
    call = {"type": "function_call", "id": "fc_1", "call_id": call_id, "name": "perform", "arguments": _ARGUMENTS}
    item = {"item_id": "msg_".ljust(54, "0"), "output_index": 0, "content_index": 0, "sequence_number": 1}
    end = {"type": "response.completed", "response": {"usage": {"input_tokens": 50, "output_tokens": 5}}}
    return [
        [{"type": "response.output_item.done", "output_index": 0, "item": call}, end],
        [{"type": "response.output_item.added", "output_index": 0, "item": {"type": "message", "id": item["item_id"]}}],
        [{"type": "response.output_text.delta", **item, "delta": _BLANK, "logprobs": []}],
        [end],
    ]


def _anthropic(call_id: str) -> list[list[Any]]:
    def start(**block: Any) -> list[Any]:
        first = {"type": "message_start", "message": {"usage": {"input_tokens": 50}}}
        return [first, {"type": "content_block_start", "index": 0, "content_block": block}]

    def end(reason: str) -> list[Any]:
        last = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}}
        return [{"type": "content_block_stop", "index": 0}, last, {"type": "message_stop"}]

    return [
        start(type="tool_use", id=call_id, name="perform", input=json.loads(_ARGUMENTS)) + end("tool_use"),
        start(type="text", text=""),
        [{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": _BLANK}}],
        end("end_turn"),
    ]


PROTOCOLS = {"openai-chat": _chat, "openai-responses": _responses, "anthropic": _anthropic}
"""Each gives the events of a whole call, and of an answer's start, token and end."""


class Provider:
    def __init__(
        self, protocol: str, tokens: int, tls: ssl.SSLContext | None, watch: Callable[[socket.socket, Any], None]
    ) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.listener.getsockname()[1]}/v1"
        self.prompt_delays: list[float] = []
        self.streams: deque[tuple[float, int, socket.socket]] = deque()
        """When each one's next token is due, and how many it has left."""
        self._tokens, self._tls, self._watch = tokens, tls, watch
        self._call, self._start, self._token, self._end = (_chunks(*each) for each in PROTOCOLS[protocol](_BLANK))
        watch(self.listener, self._accept)

    def send_due(self, now: float) -> None:
        while self.streams and self.streams[0][0] <= now:
            due, left, connection = self.streams.popleft()
            try:
                connection.send(self._token.replace(_BLANK.encode(), stamp()) if left else self._end + b"0\r\n\r\n")
            except OSError:
                continue
            if left:
                self.streams.append((due + TOKEN_SECONDS, left - 1, connection))

    def _accept(self) -> bool:
        connection, received = self.listener.accept()[0], bytearray()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)

        def receive() -> bool:
            try:
                received.extend(data := connection.recv(2**16))
            except ssl.SSLWantReadError:
                return True
            head, found, body = received.partition(b"\r\n\r\n")
            if found and len(body) >= int(re.search(rb"(?i)content-length: *(\d+)", head)[1]):
                received.clear()
                self._answer(connection, json.loads(body))
            return bool(data)

        self._watch(connection, receive)
        return True

    def _answer(self, connection: socket.socket, request: dict[str, Any]) -> None:
        history = request.get("messages") or request["input"]
        if _RESULT in (last := json.dumps(history[-1]).encode()):
            connection.send(_HEAD + self._start)
            self.streams.append((time.monotonic(), 1 if WARM_UP in str(history[:2]) else self._tokens, connection))
        else:
            self.prompt_delays.append(age_seconds(STAMP.search(last)[1]))
            call_id = b"call_" + stamp()[4:-1]
            connection.send(_HEAD + self._call.replace(_BLANK.encode(), call_id) + b"0\r\n\r\n")
