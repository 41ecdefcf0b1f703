"""A step's output while it streams. It is never stored, except as the partial text of a step that is cut short."""

import math
from collections.abc import Callable

import trio

from tercet.actors.session.charge import Charge
from tercet.actors.session.machine.commands import PartialOutput
from tercet.models.model import Answer, Model, ModelError, ModelRequest, ask
from tercet.schema.errors import sole_error
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure, ReasoningPart, TextPart
from tercet.schema.redaction import Redactor
from tercet.schema.updates import Delta, DeltaKind
from tercet.user_code import raise_if_ending

MAX_LIVE_CHARACTERS = 2**22
THINKING_FACTOR = 15


class StallTimer:
    """A `LiveOutput` that shows nothing, and fails a request whose model makes no progress."""

    thawed: trio.Event | None = None
    """While a stop that carries its charge so far is on its way to the store. No request is sent meanwhile."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._scope: trio.CancelScope | None = None
        self._move_at = 0.0
        self.has_heard = self._is_thinking = False

    async def stream(self, model: Model, request: ModelRequest) -> Answer:
        with trio.CancelScope(deadline=self._deadline(trio.current_time())) as self._scope:
            try:
                return await ask(model, request)
            except Exception:
                raise
            except BaseException as error:
                raise_if_ending(error)
                raise RuntimeError(f"{model.name} raised {error!r}") from error
        raise ModelError(
            "stall",
            f"{model.name} made no progress for {self._limit:g} s: if it is only slow, raise --stall-timeout "
            "(stall_timeout_seconds)",
        )

    def _thinking(self, is_thinking: bool) -> None:
        """A model may think in silence for longer."""
        if is_thinking != self._is_thinking:
            self._is_thinking, self._move_at = is_thinking, -math.inf
            self.progress()

    @property
    def _limit(self) -> float:
        return self._seconds * (THINKING_FACTOR if self._is_thinking else 1)

    def progress(self) -> None:
        self.has_heard = True
        if self._scope is not None and (now := trio.current_time()) > self._move_at:
            self._scope.deadline = self._deadline(now)

    def text(self, text: str) -> None:
        self.progress()

    def reasoning(self, text: str) -> None:
        self.progress()

    def _deadline(self, now: float) -> float:
        """Moving a deadline costs more than a token does, so it is set a little late and moved only now and then."""
        self._move_at = now + min(self._seconds / 100, 1)
        return self._move_at + self._limit


class LiveText:
    """The text of a step so far."""

    def __init__(self, message_id: str, started_seq: int) -> None:
        self.message_id, self.started_seq = message_id, started_seq
        self.chunks: dict[DeltaKind, list[str]] = {"reasoning": [], "text": []}


class TextCursor:
    """How much of a step's text one reader has had."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._live: LiveText | None = None
        self._taken: dict[DeltaKind, tuple[int, int]] = {}

    def advance(self, live: LiveText) -> list[Delta]:
        if live is not self._live:
            self._live, self._taken = live, {"reasoning": (0, 0), "text": (0, 0)}
        deltas = []
        for kind, (count, offset) in self._taken.items():
            if len(chunks := live.chunks[kind]) > count:
                deltas.append(Delta(self._session_id, live.message_id, kind, offset, text := "".join(chunks[count:])))
                self._taken[kind] = (len(chunks), offset + len(text))
        return deltas


class LiveStep(StallTimer, LiveText):
    def __init__(
        self, message_id: str, started_seq: int, stall_seconds: float, on_text: Callable[["LiveStep"], None]
    ) -> None:
        StallTimer.__init__(self, stall_seconds)
        LiveText.__init__(self, message_id, started_seq)
        self._half_pair: dict[DeltaKind, str] = {}
        self._withheld: list[tuple[DeltaKind, str]] | None = None
        self._room = MAX_LIVE_CHARACTERS
        self._on_text = on_text
        self.charge: Charge | None = None

    def text(self, text: str) -> None:
        self._add("text", text)

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def partial(self, may_yet_leave: bool = False) -> PartialOutput:
        parts = (ReasoningPart("".join(self.chunks["reasoning"])), TextPart("".join(self.chunks["text"])))
        usage, cost = (
            self.charge.total(MAX_LIVE_CHARACTERS - self._room, may_yet_leave) if self.charge else (None, None)
        )
        return PartialOutput(self.message_id, tuple([part for part in parts if part.text]), usage, cost)

    def freeze(self) -> PartialOutput:
        """The text so far. No more is shown until `thaw`, so that what an interrupt keeps is all that was seen."""
        self._withheld = self._withheld or []
        if self.thawed is None:
            self.thawed = trio.Event()
        return self.partial()

    def thaw(self) -> None:
        if self.thawed is not None:
            self.thawed.set()
            self.thawed = None
        withheld, self._withheld = self._withheld or [], None
        for kind, text in withheld:
            self._show(kind, text)

    def _add(self, kind: DeltaKind, text: str) -> None:
        if not text:
            return
        self.progress()
        if self._half_pair or not text.isascii():
            text = self._half_pair.pop(kind, "") + text
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half_pair[kind] = text[:-1], text[-1]
            text = valid_text(text)
        if text := text[: self._room]:
            self._room -= len(text)
            self._show(kind, text)

    def _show(self, kind: DeltaKind, text: str) -> None:
        if self._withheld is None:
            self.chunks[kind].append(text)
            self._on_text(self)
        else:
            self._withheld.append((kind, text))


def failure_of(error: BaseException, redactor: Redactor) -> Failure:
    error = sole_error(error)
    kind, message = (
        (error.type, str(error)) if isinstance(error, ModelError) else ("internal", f"{type(error).__name__}: {error}")
    )
    return Failure(kind, redactor.result(valid_text(message))[:4000])
