"""Prices and budgets. Money is a `Decimal` in whatever currency the prices are, and a decimal string in JSON."""

import decimal
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, TypeAlias

from attrs import field, frozen

from tercet.schema.errors import InvalidParams

if TYPE_CHECKING:
    from tercet.schema.messages import Usage

Amount: TypeAlias = Decimal | int | float | str
Period: TypeAlias = Literal["day", "month"]

EXACT = decimal.Context(prec=80, rounding=decimal.ROUND_DOWN)
"""The thread's own context is the host's, and may round."""
NOTHING = Decimal(0)
SMALLEST = Decimal("1e-24")
MAX_COUNT = 2**40


def read_amount(value: Amount, name: str = "an amount of money") -> Decimal:
    try:
        if not isinstance(value, bool) and 0 <= (amount := Decimal(str(value))) < 10**15:
            return EXACT.add(NOTHING, EXACT.normalize(EXACT.quantize(amount.copy_abs(), SMALLEST)))
    except decimal.InvalidOperation:
        pass
    raise InvalidParams(f"{name} must be a number of 0 or more, such as 2.50, not {value!r:.60}")


def write_amount(amount: Decimal) -> str:
    return f"{EXACT.normalize(amount):f}"


def _price(value: Amount) -> Decimal:
    return read_amount(value, "a price")


def _price_if_any(value: Amount | None) -> Decimal | None:
    return None if value is None else _price(value)


def _cost_if_any(value: Amount | None) -> Decimal | None:
    return None if value is None else read_amount(value, "a budget's cost")


@frozen
class Price:
    """What a million tokens cost, in any one currency. Give each as a number or a string; it becomes a `Decimal`.

    Attributes:
        input: For input tokens.
        output: For output tokens.
        cache_read: For input that is read from the provider's cache. By default it is as `input`.
        cache_write: For input that is written to that cache. By default it is as `input`.
    """

    input: Decimal = field(converter=_price)
    output: Decimal = field(converter=_price)
    cache_read: Decimal | None = field(default=None, converter=_price_if_any)
    cache_write: Decimal | None = field(default=None, converter=_price_if_any)

    def of(self, usage: "Usage") -> Decimal:
        """Returns the exact cost of some tokens.

        Args:
            usage: Their counts.
        """
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        with decimal.localcontext(EXACT):
            total = self.input * max(usage.input_tokens - read - written, 0) + self.output * usage.output_tokens
            total += read * (self.input if self.cache_read is None else self.cache_read)
            total += written * (self.input if self.cache_write is None else self.cache_write)
            return (total / 1_000_000).quantize(SMALLEST).normalize() + 0


@frozen(kw_only=True)
class Budget:
    """The most that a session, its subagents and its forks may ever use. What is left out is not limited.

    A request that would not fit is not sent, and the work fails with `budget_exhausted`. Raise the budget, and `resume`
    goes on.

    Attributes:
        cost: Money, in the currency of the prices. The model must have a `Price`.
        tokens: Input and output tokens together.
        steps: Requests to a model, summaries and failed ones included.
    """

    cost: Decimal | None = field(default=None, converter=_cost_if_any)
    tokens: int | None = None
    steps: int | None = None

    def __attrs_post_init__(self) -> None:
        for name, count in (("tokens", self.tokens), ("steps", self.steps)):
            if count is not None and (type(count) is not int or not 0 <= count <= MAX_COUNT):
                raise InvalidParams(f"a budget's {name} must be an integer from 0 to {MAX_COUNT:,}, not {count!r:.60}")


def check_budget(value: object) -> Budget | None:
    if not isinstance(value, Budget | None):
        raise InvalidParams(f"budget must be a tercet.Budget, such as Budget(cost=2), not {value!r:.60}")
    return value


@frozen
class Spend:
    """So much of each thing that a budget limits."""

    cost: Decimal = NOTHING
    tokens: int = 0
    steps: int = 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(EXACT.add(self.cost, other.cost), self.tokens + other.tokens, self.steps + other.steps)

    def __sub__(self, other: "Spend") -> "Spend":
        return Spend(EXACT.subtract(self.cost, other.cost), self.tokens - other.tokens, self.steps - other.steps)

    def at_least(self, other: "Spend") -> "Spend":
        return Spend(max(self.cost, other.cost), max(self.tokens, other.tokens), max(self.steps, other.steps))

    def __bool__(self) -> bool:
        return bool(self.cost or self.tokens or self.steps)


@frozen
class Reservation:
    """What a request may cost at most, if its input is as estimated. It is charged after a crash.

    `max_output_tokens` is set only if the budget lowers the model's usual limit. `input_tokens` and `input_cost` are
    the input's part of the whole.
    """

    cost: Decimal = NOTHING
    tokens: int = 0
    max_output_tokens: int | None = None
    input_tokens: int = 0
    input_cost: Decimal = NOTHING


@frozen
class Quote:
    """What a request would take: its estimated input, and its model's limit of output."""

    model: str
    input_tokens: int
    output_tokens: int
    price: Price | None
    may_wait: bool = True
    """For others to settle what they have reserved."""
