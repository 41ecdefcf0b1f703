"""A Chat Completions provider on loopback that plays the turn: a call, and then an answer in 200 deltas.

It sleeps between deltas, as a real one does, so that a reader cannot take them in one piece. It uses only the standard
library, so that peers can start it too.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.workload import ANSWER, expect

PAUSE_SECONDS = 0.001


class Provider(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        expect(len(messages) > 4 * int(sys.argv[1]), "a request lacks its history")
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        if is_prompt := messages[-1]["role"] == "user":
            function = {"name": "perform", "arguments": json.dumps({"task": messages[-1]["content"]})}
            call = {"index": 0, "id": f"call_{len(messages)}", "type": "function", "function": function}
            self._delta({"role": "assistant", "tool_calls": [call]})
        for character in "" if is_prompt else ANSWER:
            self._delta({"role": "assistant", "content": character})
            time.sleep(PAUSE_SECONDS)
        self._delta({}, "tool_calls" if is_prompt else "stop")
        self._event("[DONE]", b"0\r\n\r\n")

    def _delta(self, delta: object, finish: str | None = None) -> None:
        chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 0, "model": "paced"}
        self._event(json.dumps(chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}))

    def _event(self, data: str, tail: bytes = b"") -> None:
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n%s" % (len(event), event, tail))


@contextmanager
def answering(history: int) -> Iterator[str]:
    """Gives its URL. It refuses a request with fewer earlier turns than `history`."""
    command = [sys.executable, "-m", "benchmarks.probes.answering", str(history)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()
