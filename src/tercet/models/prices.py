"""The list prices and windows of well-known models, in US dollars, if the `prices` extra is installed.

A price belongs to a host and to a tier of service. Where either has none on the list, there is no price.
"""

import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypeAlias

from attrs import evolve

from tercet.schema.json import JsonObject
from tercet.schema.messages import Usage
from tercet.schema.money import EXACT, Price

Terms: TypeAlias = Mapping[str, object]
"""How a request is served: the fields in `TERMS`, of its options or of its answer."""

TERMS = ("service_tier", "speed", "inference_geo")
_STANDARD = ("auto", "default", "standard", "standard_only", "on_demand", "global", "not_available")
_ANTHROPIC_IN_THE_US = Decimal("1.1")
_PROTOCOLS_OF_MANY_HOSTS = ("openai", "anthropic")
logger = logging.getLogger("tercet.models")


class ListPrice:
    """One model's price at one host. Called with the size of an input, it gives the price of the next request."""

    def __init__(self, listed: Any, options: JsonObject, *, has_tiers: bool) -> None:
        self._listed, self._asked, self._has_tiers = listed, terms_in(options), has_tiers
        self._caches_for_an_hour = "'ttl': '1h'" in str(options.get("cache_control"))
        self._was_unpriced = False

    def __call__(self, input_tokens: int) -> Price | None:
        if self._was_unpriced:
            return None
        return self._price(self._asked, input_tokens, for_an_hour=self._caches_for_an_hour)

    def cost(self, usage: Usage, served: Terms, hour_cache_tokens: int) -> Decimal | None:
        """`hour_cache_tokens` are those of the cache's writes that it keeps for an hour."""
        terms = {**self._asked, **served}
        price = self._price(terms, usage.input_tokens, for_an_hour=False)
        if price is None and not self._was_unpriced:
            logger.warning("%s has no known price for %s: give it one with price=", self._listed.id, terms)
        self._was_unpriced = price is None
        if price is None or not (long := min(hour_cache_tokens, usage.cache_write_tokens)):
            return price.of(usage) if price else None
        hourly = self._price(terms, usage.input_tokens, for_an_hour=True) or price
        rest = evolve(usage, input_tokens=usage.input_tokens - long, cache_write_tokens=usage.cache_write_tokens - long)
        return EXACT.add(price.of(rest), hourly.of(Usage(long, cache_write_tokens=long)))

    def _price(self, terms: Terms, input_tokens: int, *, for_an_hour: bool) -> Price | None:
        def rate(name: str) -> Any:
            given = getattr(prices, f"{name}_mtok", None)
            reached = [tier.price for tier in getattr(given, "tiers", ()) if input_tokens > tier.start]
            found = reached[-1] if reached else getattr(given, "base", given)
            return found and EXACT.multiply(found, factor)

        special = {name: value for name, value in terms.items() if value not in _STANDARD}
        factor = _ANTHROPIC_IN_THE_US if special.pop("inference_geo", None) == "us" else 1
        now = datetime.now(UTC)
        variants = (self._listed.price_variants or ()) if self._has_tiers else ()
        listed = [each.when for each in variants if each.constraint is None or each.constraint.active(now)]
        if any({name: value} not in listed for name, value in special.items()):
            return None
        prices = self._listed.get_prices(now, special)
        if rate("input") is None or rate("output") is None:
            return None
        written = (for_an_hour and rate("cache_write_1h")) or rate("cache_write")
        return Price(rate("input"), rate("output"), rate("cache_read"), written)


def terms_in(fields: Mapping[str, object]) -> dict[str, str]:
    return {name: value.lower() for name in TERMS if (value := fields.get(name)) and isinstance(value, str)}


def look_up(
    provider: str, model: str, url: str, options: JsonObject, *, is_local: bool
) -> tuple[ListPrice | None, int | None]:
    """The price and the window. It reads only the package's own data.

    An address on this machine that serves a provider's closed model can only be a proxy of that provider.
    """
    try:
        from genai_prices.data_snapshot import get_snapshot
    except ImportError:
        return None, None
    snapshot = get_snapshot()
    host = next((each.id for each in snapshot.providers if re.match(each.api_pattern, url)), None)
    try:
        seller, found = snapshot.find_provider_model(model, None, host or provider, None)
    except LookupError:
        return None, None
    is_proxy = is_local and "gpt-oss" not in model
    if host is None and provider in _PROTOCOLS_OF_MANY_HOSTS and not is_proxy:
        return None, found.context_window
    # A host that resells another's model has that one's standard price on the list, and not its tiers.
    return ListPrice(found, options, has_tiers=any(found is each for each in seller.models)), found.context_window
