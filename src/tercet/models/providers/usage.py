"""Usage as OpenAI's two protocols and their many servers report it."""

from decimal import Decimal

from tercet.models.providers.wire import as_count, as_object
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Usage

_TICKS_IN_A_DOLLAR = 10**10


def tokens_in(usage: JsonObject, input_name: str, output_name: str) -> Usage | None:
    """Gemini and xAI leave reasoning out of the output, and some gateways leave the cache out of the input."""
    given, output = as_count(usage.get(input_name)), as_count(usage.get(output_name))
    details = as_object(usage.get(f"{input_name}_details"))
    read = as_count(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens"))
    written = as_count(details.get("cache_write_tokens"))
    reasoning = as_count(as_object(usage.get(f"{output_name}_details")).get("reasoning_tokens"))
    unlisted = as_count(usage.get("total_tokens")) - given - output
    if unlisted > 0 and unlisted == read + written != reasoning:
        given += unlisted
    elif unlisted > 0:
        output += unlisted
    elif reasoning > output:
        output += reasoning
    return Usage(given, output, read, written) if given or output else None


def cost_in(usage: JsonObject) -> Decimal | None:
    """The provider's own figure, in dollars. With the user's own key, OpenRouter's `cost` is only its fee."""
    if (ticks := _amount(usage.get("cost_in_usd_ticks"), _TICKS_IN_A_DOLLAR)) is not None:
        return ticks
    cost = _amount(usage.get("cost"), 1)
    upstream = _amount(as_object(usage.get("cost_details")).get("upstream_inference_cost"), 1)
    return cost + upstream if cost is not None and upstream and usage.get("is_byok") else cost


def _amount(value: Json, per_dollar: int) -> Decimal | None:
    is_amount = type(value) in (int, float) and 0 <= value < 10**6 * per_dollar
    return Decimal(f"{value}") / per_dollar if is_amount else None
