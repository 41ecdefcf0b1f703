"""A scripted model provider on loopback.

It runs on a thread of its own, so Trio tests, plain tests and subprocesses can all use it:

    with Provider(call("add", a=1, b=2), say("3")) as provider:
        ...  # use the model "openai/x" with the base URL provider.url
        assert provider.requests[1].json["messages"][-1]["role"] == "tool"

A reply is a `Response`, or the body of an event stream: a list of text, bytes, `Gate`s and `DROP`.
"""

import json
import threading
from contextlib import suppress
from functools import partial

import h11
import trio
from attrs import field, frozen

DROP = object()
"""Closes the connection. As a whole reply, it does so before any response."""


class Gate:
    """Holds each reply that reaches it, until it is opened or `opens_at` replies wait."""

    def __init__(self, opens_at=None):
        self.reached = threading.Event()
        self.waiting = 0
        self._opens_at = opens_at
        self._open = False

    def open(self):
        self._open = True

    async def _hold(self):
        self.waiting += 1
        self._open = self._open or self.waiting == self._opens_at
        self.reached.set()
        while not self._open:
            await trio.sleep(0.1 if self._opens_at else 0.005)


@frozen
class Response:
    status: int
    body: list
    headers: dict = field(factory=dict)


@frozen
class Request:
    """`connection` counts the provider's connections from 1."""

    path: str
    headers: dict
    json: dict
    connection: int


def sse(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)


def delta(finish=None, **fields):
    """One Chat Completions chunk."""
    return sse({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def finish(reason="stop", input_tokens=10, output_tokens=5):
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    return delta(reason) + sse({"choices": [], "usage": usage}, "[DONE]")


def say(text):
    return [delta(content=text) + finish()]


def call(name, /, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return [delta(tool_calls=[{"index": 0, "id": "call_0", "function": function}]) + finish("tool_calls")]


def refuse(status, message="refused", headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}})
    return Response(status, [body], {"content-type": "application/json", **(headers or {})})


class Provider:
    """Gives the replies of `script` in order, then `default(request)`. `url` is a base URL for any protocol."""

    def __init__(self, *script, default=lambda request: say("done"), tls=None):
        self.script = list(script)
        self.default = default
        self.requests = []
        self.connections = 0
        self._tls = tls
        self._ready = threading.Event()
        self._error = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._ready.wait()
        if self._error:
            raise self._error
        return self

    def __exit__(self, *_):
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._scope.cancel)
        self._thread.join()
        if self._error:
            raise self._error

    def _run(self):
        try:
            trio.run(self._serve)
        except BaseException as error:
            self._error = error
            self._ready.set()

    async def _serve(self):
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{listeners[0].socket.getsockname()[1]}/v1"
        if self._tls:
            listeners = list(map(partial(trio.SSLListener, ssl_context=self._tls, https_compatible=True), listeners))
        self._token = trio.lowlevel.current_trio_token()
        with trio.CancelScope() as self._scope:
            self._ready.set()
            await trio.serve_listeners(self._converse, listeners)

    async def _converse(self, stream):
        self.connections += 1
        number, http = self.connections, h11.Connection(h11.SERVER)
        with suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            while request := await _receive(stream, http, number):
                self.requests.append(request)
                reply = self.script.pop(0) if self.script else self.default(request)
                if reply is DROP or not await _send(stream, http, reply) or http.our_state is not h11.DONE:
                    return
                http.start_next_cycle()


async def _receive(stream, http, number):
    body = bytearray()
    while True:
        match event := http.next_event():
            case h11.NEED_DATA:
                http.receive_data(await stream.receive_some())
            case h11.Request():
                path, headers = event.target.decode(), {name.decode(): value.decode() for name, value in event.headers}
            case h11.Data():
                body += event.data
            case h11.EndOfMessage():
                return Request(path, headers, json.loads(body.decode() or "null"), number)
            case _:
                return None


async def _send(stream, http, reply):
    if not isinstance(reply, Response):
        reply = Response(200, reply, {"content-type": "text/event-stream"})
    await stream.send_all(http.send(h11.Response(status_code=reply.status, headers=list(reply.headers.items()))))
    for piece in reply.body:
        if piece is DROP:
            return False
        if isinstance(piece, Gate):
            await piece._hold()
        else:
            await stream.send_all(http.send(h11.Data(piece.encode() if isinstance(piece, str) else piece)))
    await stream.send_all(http.send(h11.EndOfMessage()))
    return True
