"""A call's live output."""

import threading
from collections.abc import Callable

from tercet.bridge.loops import Loop
from tercet.schema.json import valid_text

MAX_PROGRESS_CHARACTERS = 2**16


class LiveOutput:
    """Gathers a call's progress from any thread. If it comes faster than it can be passed on, the latest is kept."""

    def __init__(self, loop: Loop, show: Callable[[str], None]) -> None:
        self._loop, self._show, self._lock = loop, show, threading.Lock()
        self._text, self._is_closed = "", False

    def add(self, text: str) -> None:
        with self._lock:
            is_first, self._text = not self._text, (self._text + text)[-MAX_PROGRESS_CHARACTERS:]
        if is_first:
            self._loop.offer(self._pass_on)

    def close(self) -> None:
        self._pass_on()
        self._is_closed = True

    def _pass_on(self) -> None:
        with self._lock:
            text, self._text = self._text, ""
        if text and not self._is_closed:
            self._show(valid_text(text))
