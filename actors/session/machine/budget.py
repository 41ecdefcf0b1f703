"""The rules of a budget. Before a request is sent, it reserves the most that it can cost against each account above it.

What is spent and reserved never adds up to more than an account's limit, so an account is overdrawn only by what a
request takes beyond its estimate. `storage/accounts.py` keeps the accounts.
"""

import decimal
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Protocol

from attrs import asdict, frozen

from tercet.actors.session.machine.state import NO_SPEND, Head
from tercet.schema.messages import Failure, Usage
from tercet.schema.money import EXACT, NOTHING, Budget, Period, Price, Quote, Reservation, Spend, write_amount

if TYPE_CHECKING:
    from tercet.actors.session.machine.commands import PartialOutput

MIN_OUTPUT_TOKENS = 16
"""The least that every provider takes as a limit."""
NO_PRICE = (
    "The budget limits cost, and {} has no price: give it one with price=tercet.Price(...). "
    "Tercet's `prices` extra has those of well-known models, hosts and tiers"
)
CRASH_WAS_CHARGED = (
    "A request that a crash cut off was charged all that it had reserved, which a lower max_output_tokens reduces"
)


@frozen
class Balance:
    """An account, as one session finds it. `reserved` is what others have reserved. Only an owner's has `per`."""

    account: str
    limit: Budget
    spent: Spend
    reserved: Spend = NO_SPEND
    per: Period | None = None


@frozen
class Crowded:
    """The request would have more room once others have settled what they have reserved on this account."""

    account: str


class Accounts(Protocol):
    def balances(self, state: Head) -> Sequence[Balance]:
        """Of the accounts that limit a session, as its change would leave them."""

    def used_so_far(self, state: Head) -> "PartialOutput | None":
        """Of its open request, if that is a child's or a summary, and this process is making it."""


def grant(balances: Sequence[Balance], quote: Quote, state: Head) -> Reservation | Crowded | Failure:
    """A request is neither refused nor shortened for what others have only reserved, unless it may not wait."""
    for balance in balances:
        if isinstance(refusal := reserve(left([balance]), quote), Failure):
            return _explained(refusal, balance, state)
    best = reserve(left(balances), quote)
    for balance in balances:
        if not balance.reserved or (now := reserve(left(balances, after=[balance]), quote)) == best:
            continue
        if quote.may_wait:
            return Crowded(balance.account)
        if isinstance(now, Failure):
            return Failure(now.type, "The budget is reserved by requests that have not ended: resume the session later")
    return reserve(left(balances, after=balances), quote)


def left(balances: Sequence[Balance], *, after: Sequence[Balance] = ()) -> Budget:
    """What all of the accounts have room for. For those of `after`, what is reserved counts as spent."""
    rest: dict[str, Any] = {}
    with decimal.localcontext(EXACT):
        for balance in balances:
            used = balance.spent + balance.reserved if balance in after else balance.spent
            for name, most in asdict(balance.limit).items():
                if most is not None:
                    room = max(most - getattr(used, name), 0)
                    rest[name] = min(room, rest.get(name, room))
    return Budget(**rest)


def reserve(rest: Budget, quote: Quote) -> Reservation | Failure:
    """Lowers the output to what `rest` has room for."""
    if rest.steps == 0:
        return _exhausted("no step is left")
    if rest.cost is not None and quote.price is None:
        return Failure("invalid_params", NO_PRICE.format(quote.model))
    given, asked, output = quote.price or Price(0, 0), quote.input_tokens, quote.output_tokens
    least = min(MIN_OUTPUT_TOKENS, output)
    # Any of the input may be written to the provider's cache, which can cost more.
    price = Price(max(given.input, given.cache_read or NOTHING, given.cache_write or NOTHING), given.output)
    if rest.tokens is not None and (output := min(output, rest.tokens - asked)) < least:
        return _exhausted(f"the next request needs about {asked + least:,} tokens, and {rest.tokens:,} are left")
    if rest.cost is not None:
        if (needed := price.of(Usage(asked, least))) > rest.cost:
            return _exhausted(
                f"the next request may cost {write_amount(needed)}, and {write_amount(rest.cost)} is left"
            )
        if each := price.of(Usage(0, 1)):
            output = min(output, int(EXACT.divide_int(EXACT.subtract(rest.cost, price.of(Usage(asked))), each)))
    lowered = output if output < quote.output_tokens else None
    return Reservation(price.of(Usage(asked, output)), asked + output, lowered, asked, given.of(Usage(asked)))


def charge_for_stop(state: Head) -> tuple[Usage | None, Decimal | None]:
    """For a request that is stopped with no word from the process that made it: the estimate of its input."""
    if not (state.reserved and state.reserved.input_tokens):
        return None, None
    tokens = state.reserved.input_tokens
    return Usage(tokens, estimated_tokens=tokens), state.reserved.input_cost or None


def _exhausted(why: str) -> Failure:
    return Failure("budget_exhausted", why)


def _explained(refusal: Failure, balance: Balance, state: Head) -> Failure:
    if refusal.type != "budget_exhausted":
        return refusal
    if balance.per:
        message = (
            f"The owner's budget for this {balance.per} is used up: {refusal.message}. "
            f"Resume the session once it is raised, or the next {balance.per} has begun in UTC"
        )
    elif balance.account == state.log_id:
        message = f"The budget is used up: {refusal.message}. Raise it, and resume the session"
    else:
        message = (
            f"The shared budget is used up: {refusal.message}. "
            "Raise it in the session that this one comes from, and resume"
        )
    is_blamed = state.unknown_tokens and left([balance]).steps != 0
    return Failure(refusal.type, f"{message}. {CRASH_WAS_CHARGED}" if is_blamed else message)
