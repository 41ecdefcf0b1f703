"""The rules of a budget. A request reserves the most that it can cost before it is sent, and a child is lent its share.

What is spent, reserved and lent never adds up to more than the limit. So a tree keeps to its root's budget with no lock
across sessions, and overshoots only by what a request takes beyond its estimate.
"""

import decimal
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from attrs import asdict

from tercet.actors.session.machine.state import NO_SPEND, Head
from tercet.schema.messages import Failure, Usage
from tercet.schema.money import EXACT, NOTHING, SMALLEST, Budget, Price, Quote, Reservation, Spend, write_amount

MIN_OUTPUT_TOKENS = 16
"""The least that every provider takes as a limit."""
NO_PRICE = (
    "The budget limits cost, and {} has no price: give it one with price=tercet.Price(...). "
    "Tercet's `prices` extra has those of well-known models, hosts and tiers"
)


def left(state: Head, of_agent: Budget | None) -> Budget | None:
    """What a session may still spend, or `None` for no limit. A child that has answered has given back its share."""
    own = state.budget or of_agent
    if own is None and state.share is None:
        return None
    used = state.total_spend + state.lent
    if state.reserved:
        used += Spend(state.reserved.cost, state.reserved.tokens)
    rest: dict[str, Any] = {}
    with decimal.localcontext(EXACT):
        for limit, is_closed in ((own, False), (state.share, state.has_reported)):
            for name, most in _limits(limit):
                room = 0 if is_closed else max(most - getattr(used, name), 0)
                rest[name] = min(room, rest.get(name, room))
    return Budget(**rest) if rest else None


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


def explained(refusal: Failure, rest: Budget, state: Head) -> Failure:
    if not state.unknown_tokens or rest.steps == 0 or refusal.type != "budget_exhausted":
        return refusal
    why = "A request that a crash cut off was charged all that it had reserved, which a lower max_output_tokens reduces"
    return Failure(refusal.type, f"{refusal.message}. {why}")


def share(state: Head, of_agent: Budget | None, call_id: str, children_to_start: int) -> Budget | None:
    """For a call's next child: an equal part, counting one for each other call that may yet start a child."""
    if (rest := left(state, of_agent)) is None:
        return None
    others = [call for call in state.calls if call.durable and call.id != call_id]
    takers = children_to_start + sum(not (call.wait and call.wait.kind == "child") for call in others)
    cost = None if rest.cost is None else EXACT.quantize(EXACT.divide(rest.cost, takers), SMALLEST)
    return Budget(cost=cost, tokens=rest.tokens and rest.tokens // takers, steps=rest.steps and rest.steps // takers)


def amount_of(share: Budget) -> Spend:
    return Spend(**dict(_limits(share)))


def least_of(one: Spend, other: Spend | None) -> Spend:
    other = other or NO_SPEND
    return Spend(min(one.cost, other.cost), min(one.tokens, other.tokens), min(one.steps, other.steps))


def _limits(budget: Budget | None) -> Iterator[tuple[str, Any]]:
    return ((name, most) for name, most in (asdict(budget) if budget else {}).items() if most is not None)


def _exhausted(why: str) -> Failure:
    return Failure("budget_exhausted", f"The budget is used up: {why}. Raise it, and resume the session")
