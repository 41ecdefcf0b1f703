"""What one request to a model is charged, at any moment of its life.

| The request | Is charged |
|---|---|
| was not sent, or was refused | nothing, unless its provider reported usage |
| was answered with usage | that |
| was stopped, broke off, or gave no usage | what was reported, and an estimate of the rest |

Only a crash leaves no charge in the log, and the fold then takes the whole reservation.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import partial

from attrs import evolve

from tercet.actors.session.machine.state import NO_USAGE
from tercet.models.model import Answer, Call, Meter, Model, price_of
from tercet.schema.messages import Usage
from tercet.schema.money import EXACT, NOTHING, Price, Reservation

CHARACTERS_PER_TOKEN = 4


class Charge:
    def __init__(self, model: Model, reserved: Reservation | None, estimate_input: Callable[[], int]) -> None:
        self.meter, self.may_be_billed = Meter(), False
        self._model, self._reserved, self._estimate_input = model, reserved, estimate_input
        self._answer: Answer | None = None

    def settle(self, answer: Answer) -> None:
        """Takes the model's own answer, whatever a hook then makes of it."""
        self._answer = answer

    def estimate_now(self) -> None:
        """After this, `total` only reads."""
        if self._reserved or getattr(self._model, "price", None):
            self._estimate_input = partial(int, self._estimate_input())

    def total(self, shown_characters: int, may_yet_leave: bool = False) -> tuple[Usage | None, Decimal | None]:
        """Without a budget or a price, nothing is estimated."""
        if self._answer and self._answer.usage is not None:
            usage = _sane(self._answer.usage)
            return usage, self._cost(usage, NO_USAGE)
        reported = self.meter.usage and _sane(self.meter.usage)
        if not (reported or self.may_be_billed or may_yet_leave):
            return NO_USAGE if self._reserved else None, None
        if not (self._reserved or getattr(self._model, "price", None)):
            return reported, self._cost(reported, NO_USAGE) if reported else None
        known = reported or NO_USAGE
        output = self._unreported_output(known.output_tokens, shown_characters)
        rest = Usage(0 if known.input_tokens else self._estimate_input(), output)
        usage = known + evolve(rest, estimated_tokens=rest.input_tokens + rest.output_tokens)
        return usage, self._cost(known, rest)

    def _unreported_output(self, reported_tokens: int, shown_characters: int) -> int:
        meter, parts = self.meter, self._answer.parts if self._answer else ()
        whole = sum(len(f"{part.name}{part.arguments}" if isinstance(part, Call) else part.text) for part in parts)
        if meter.characters:
            tokens = math.ceil((meter.characters - meter.reported_characters) / CHARACTERS_PER_TOKEN)
        else:
            # A user's model does not say how much of its output a report covers.
            tokens = max(math.ceil(max(whole, shown_characters) / CHARACTERS_PER_TOKEN) - reported_tokens, 0)
        return min(tokens, (self._reserved and self._reserved.max_output_tokens) or tokens)

    def _cost(self, reported: Usage, estimated: Usage) -> Decimal | None:
        """A price that the user gave comes first, since it may be in another currency."""
        given = getattr(self._model, "price", None)
        served = self.meter.cost if self.meter.usage == reported and not isinstance(given, Price) else None
        price = given and price_of(self._model, reported.input_tokens + estimated.input_tokens)
        if served is None:
            return (price.of(reported + estimated) or None) if price else None
        return EXACT.add(served, price.of(estimated) if price else NOTHING) or None


def _sane(usage: Usage) -> Usage:
    """Counts are summed for ever, and a sum that outgrew 64 bits could not be stored."""
    counts = (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)
    return Usage(*[count if type(count) is int and 0 <= count < 2**32 else 0 for count in counts])
