"""Users who send a prompt, read the answer as it streams, and send the next. One plain loop drives them all."""

import json
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from benchmarks.live.provider import STAMP, Provider, age_seconds, stamp

TOKEN = "capacity"
LATE_SECONDS = 0.25


class Crowd:
    def __init__(self) -> None:
        self.delays: list[float] = []
        self.whole = self.talking = 0
        self._selector = selectors.DefaultSelector()

    def watch(self, connection: socket.socket, receive: Callable[[], bool]) -> None:
        """Calls `receive` when there is something to read, until it returns false or fails."""
        self._selector.register(connection, selectors.EVENT_READ, receive)

    def run(self, provider: Provider, users: list["User"], spread_seconds: float, most_seconds: float) -> None:
        began, self.talking = time.monotonic(), len(users)
        starts = deque((began + spread_seconds * number / len(users), user) for number, user in enumerate(users))
        while self.talking and (now := time.monotonic()) < began + most_seconds:
            while starts and starts[0][0] <= now:
                starts.popleft()[1].ask()
            provider.send_due(now)
            for key, _ in self._selector.select(0.001):
                try:
                    is_open = key.data()
                except OSError:
                    is_open = False
                if not is_open:
                    self._selector.unregister(key.fileobj)
                    key.fileobj.close()


class User:
    def __init__(self, crowd: Crowd, port: int, front: str, name: str, turns: int, tokens: int) -> None:
        self._crowd, self._port, self._front, self._name = crowd, port, front, name
        self._turns, self._tokens = turns, tokens
        self._connection: socket.socket | None = None

    def ask(self) -> None:
        self._count, self._latest, self._rest = 0, b"", b""
        id, text = f"{self._name}-{self._turns}", f"{self._name} {stamp().decode()}"
        if self._front == "websocket":
            self._prompt(text)
        elif self._front == "ag-ui":
            self._post({"threadId": self._name, "runId": id, "messages": [{"id": id, "role": "user", "content": text}]})
        else:
            message = {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}
            self._post({"id": self._name, "messages": [message]})
        # The prompt comes back in some events, and its stamp is no token.
        self._latest = stamp()[1:-1]

    def _post(self, body: dict[str, Any]) -> None:
        data = json.dumps(body).encode()
        fields = f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        self._open(f"POST /{self._front}/default", fields, data)

    def _prompt(self, text: str) -> None:
        session = f"ses_{self._name.replace(' ', '-')}"
        self._frames = _frame("session.prompt", session_id=session, text=text)
        if self._connection:
            self._connection.sendall(self._frames)
            self._frames = b""
            return
        first = _frame("session.create", id=session) + _frame("session.subscribe", session_id=session)
        self._frames = first + self._frames
        fields = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13"
        self._open("GET /", f"{fields}\r\nSec-WebSocket-Key: {'A' * 22}==", b"")

    def _open(self, line: str, fields: str, body: bytes) -> None:
        self._connection = socket.create_connection(("127.0.0.1", self._port))
        head = f"{line} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\nAuthorization: Bearer {TOKEN}\r\n{fields}\r\n\r\n"
        self._connection.sendall(head.encode() + body)
        self._crowd.watch(self._connection, self._receive)

    def _receive(self) -> bool:
        data = self._connection.recv(2**16)
        text, self._rest = self._rest + data, data[-14:]
        # The event that ends a step repeats its text.
        if fresh := [each for each in STAMP.findall(text) if each > self._latest]:
            self._crowd.delays += map(age_seconds, fresh)
            self._count, self._latest = self._count + len(fresh), fresh[-1]
        if self._front == "websocket" and self._frames:
            self._connection.sendall(self._frames)
            self._frames = b""
        if not data or (self._front == "websocket" and self._count and b'"idle"' in text):
            self._crowd.whole += self._count == self._tokens
            self._turns -= 1
            if not self._turns or (not data and self._front == "websocket"):
                self._crowd.talking -= 1
                return False
            self.ask()
        return bool(data)


def _frame(method: str, **params: str) -> bytes:
    data = json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params}).encode().ljust(126)
    return b"\x81\xfe" + len(data).to_bytes(2) + bytes(4) + data
