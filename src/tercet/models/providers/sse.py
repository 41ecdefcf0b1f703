"""Splits a body into server-sent events.

httpx2's reader would do for a tidy server. It refuses a mislabelled stream, and discards what is no event, which is
where gateways and llama.cpp put their errors.
"""

from collections.abc import Iterator

from tercet.models.model import ModelError

MAX_EVENT_BYTES = 16 * 2**20


class EventParser:
    """Yields each event's name and data. `stray` is the start of the text that belonged to no event."""

    def __init__(self) -> None:
        self.stray = bytearray()
        self._line = bytearray()
        self._after_cr = False
        self._name = b""
        self._data = bytearray()

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        for line in chunk.splitlines(keepends=True):
            if len(self._line) + len(self._data) + len(line) > MAX_EVENT_BYTES:
                raise ModelError("invalid_request", f"sent an event of more than {MAX_EVENT_BYTES >> 20} MiB")
            if not line.endswith((b"\n", b"\r")):
                self._line += line
                return
            if self._line:
                line = bytes(self._line) + line
                self._line.clear()
            if line := line.rstrip(b"\r\n"):
                self._field(line)
                continue
            name, data = self._name, bytes(self._data).strip()
            self._name = b""
            self._data.clear()
            if data:
                yield name, data

    def flush(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields a last event that lacks its blank line."""
        return self.feed(b"\n\n\n")

    def _field(self, line: bytes) -> None:
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name in (b"data", b"error"):
            self._data += value + b"\n"
            if name == b"error":
                self._name = name
        elif name == b"event":
            self._name = value.strip()
        elif name not in (b"", b"id", b"retry"):
            self.stray += (line + b"\n")[: MAX_EVENT_BYTES - len(self.stray)]
