"""Splits a body into server-sent events.

A library's reader would do for a tidy server. It refuses a mislabelled stream, and discards what is no event, which is
where gateways and llama.cpp put their errors.
"""

import re
from collections.abc import Iterator

from tercet.models.model import ModelError

MAX_EVENT_BYTES = 16 * 2**20
_match_usual = re.compile(rb"(?:event: ([\w.]+)\n|)data: (\{.*\})").fullmatch


class EventParser:
    """Yields each event's name and data. `stray` is the start of the text that belonged to no event."""

    def __init__(self) -> None:
        self.stray = bytearray()
        self._rest = bytearray()
        self._after_cr = False

    def whole(self, chunk: bytes) -> bytes:
        """The text of the events that this chunk completes, without the last blank line."""
        if self._after_cr or b"\r" in chunk:
            chunk = chunk.removeprefix(b"\n" * self._after_cr)
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if rest := self._rest:
            rest += chunk
            if len(rest) > MAX_EVENT_BYTES:
                raise ModelError("invalid_request", f"sent an event of more than {MAX_EVENT_BYTES >> 20} MiB")
            if b"\n\n" not in rest[-len(chunk) - 1 :]:
                return b""
            chunk = bytes(rest)
            rest.clear()
        text, _, unfinished = chunk.rpartition(b"\n\n")
        rest += unfinished
        return text

    def events(self, text: bytes) -> Iterator[tuple[bytes, bytes]]:
        for block in text.split(b"\n\n"):
            if usual := _match_usual(block):
                yield usual.groups(b"")  # type: ignore[misc]
            elif (event := self._unusual(block))[1]:
                yield event

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self.events(self.whole(chunk))

    def flush(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields a last event that lacks its blank line."""
        return self.feed(b"\n\n\n")

    def _unusual(self, block: bytes) -> tuple[bytes, bytes]:
        name, data = b"", []
        for line in filter(None, block.split(b"\n")):
            field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if field in (b"data", b"error"):
                data.append(value)
                name = field if field == b"error" else name
            elif field == b"event":
                name = value.strip()
            elif field not in (b"", b"id", b"retry"):
                self.stray += (line + b"\n")[: MAX_EVENT_BYTES - len(self.stray)]
        return name, b"\n".join(data).strip()
