"""An answer while it arrives."""

import re
from decimal import Decimal
from typing import Literal, TypeAlias

from attrs import define, field

from tercet.models.model import Answer, Call, LiveOutput, ModelError
from tercet.models.providers.wire import storable
from tercet.schema.json import JsonObject, valid_text
from tercet.schema.messages import ReasoningPart, TextPart, Usage, kind_of_finish

MAX_ANSWER_CHARACTERS = 8 * 2**20
MAX_BLOCKS = 2048
_OVERFLOW = re.compile(r"context.(window|length|size|limit)|model_length")
_FOR_CALLS = re.compile(r"tool|function")

Kind: TypeAlias = Literal["text", "reasoning", "call"]


@define(eq=False)
class DraftPart:
    """One part. `pieces` are its text, or a call's arguments; `held` is half a surrogate pair, awaiting the rest."""

    kind: Kind
    name: str = ""
    pieces: list[str] = field(factory=list)
    opaque: JsonObject = field(factory=dict)
    held: str = ""

    @property
    def text(self) -> str:
        return valid_text("".join(self.pieces) + self.held)


class Draft:
    """Collects blocks within the limits, and reports them to `live`.

    `finish` is set once the answer is whole, and `ended` once nothing more is to come.
    """

    def __init__(self, live: LiveOutput) -> None:
        self.blocks: list[DraftPart] = []
        self.finish: str | None = None
        self.ended = False
        self.usage: Usage | None = None
        self.cost: Decimal | None = None
        """The provider's own figure."""
        self.terms: dict[str, str] = {}
        self.hour_cache_tokens = 0
        self._live = live
        self.size = 0

    def open(self, kind: Kind) -> DraftPart:
        if len(self.blocks) >= MAX_BLOCKS:
            raise _too_large(f"{MAX_BLOCKS:,} parts")
        self.blocks.append(DraftPart(kind))
        return self.blocks[-1]

    def write(self, block: DraftPart, text: str) -> None:
        if not text:
            return
        self._count(len(text))
        text, block.held = block.held + text, ""
        if "\ud800" <= text[-1] <= "\udbff":
            text, block.held = text[:-1], text[-1]
        if text := valid_text(text):
            block.pieces.append(text)
        if block.kind == "call" or not text:
            self._live.progress()
        elif block.kind == "text":
            self._live.text(text)
        else:
            self._live.reasoning(text)

    def settle(self, block: DraftPart, whole: str) -> None:
        """Takes a block's whole text, of which all, some or none came in pieces."""
        whole, so_far = valid_text(whole), "".join(block.pieces)
        if not whole:
            return
        block.held = ""
        if whole.startswith(so_far):
            self.write(block, whole[len(so_far) :])
        else:
            self._count(len(whole))
            block.pieces = [whole]

    def unseen(self, size: int) -> None:
        """Accounts for output that is not shown, such as a name or a signature."""
        if size:
            self._count(size)
            self._live.progress()

    def think(self, is_thinking: bool) -> None:
        """Says that a block of reasoning is open, which may stay silent for long."""
        getattr(self._live, "_thinking", bool)(is_thinking)

    def answer(self, mark: JsonObject) -> Answer:
        """`mark` is added to all opaque data."""
        if _OVERFLOW.search(self.finish or ""):
            raise ModelError("context_overflow", f"ended its answer with {self.finish!r:.100}")
        parts: list[TextPart | ReasoningPart | Call] = []
        for block in self.blocks:
            text, opaque = block.text, storable(block.opaque | mark) if block.opaque else None
            if block.kind == "call":
                parts.append(Call(valid_text(block.name), text if text.strip() else self._no_arguments(block), opaque))
            elif block.kind == "text" and text:
                parts.append(TextPart(text, opaque=opaque))
            elif block.kind == "reasoning" and (text or opaque):
                parts.append(ReasoningPart(text, opaque))
        finish = self._finish
        if finish == "stop" and (_FOR_CALLS.match(self.finish or "") or any(isinstance(part, Call) for part in parts)):
            finish = "tool_calls"
        return Answer(tuple(parts), finish, self.usage)

    @property
    def _finish(self) -> str:
        """In Tercet's words or, if it is unknown, in the provider's."""
        given = self.finish or "stop"
        return given[:100] if (kind := kind_of_finish(given)) == "unknown" else kind

    def _no_arguments(self, call: DraftPart) -> str:
        """A call that was cut off before its arguments must not run as one that has none."""
        return "{" if self._finish != "stop" and call is self.blocks[-1] else "{}"

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > MAX_ANSWER_CHARACTERS:
            raise _too_large(f"{MAX_ANSWER_CHARACTERS:,} characters")


def _too_large(limit: str) -> ModelError:
    return ModelError("invalid_request", f"sent an answer of more than {limit}: set max_output_tokens")
