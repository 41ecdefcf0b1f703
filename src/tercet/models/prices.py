"""The prices and windows of well-known models, in US dollars, if the `prices` extra is installed."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeAlias

from tercet.schema.money import Price

KnownPrice: TypeAlias = Callable[[int], Price | None]
"""From the size of a request's input."""


def look_up(provider: str, model: str) -> tuple[KnownPrice | None, int | None]:
    """The price and the window. It reads only the package's own data."""
    try:
        from genai_prices.data_snapshot import get_snapshot

        _, found = get_snapshot().find_provider_model(model, None, provider, None)
    except (ImportError, LookupError):
        return None, None
    return partial(_price_now, found), found.context_window


def _price_now(model: Any, input_tokens: int) -> Price | None:
    def rate(name: str) -> Any:
        given = getattr(prices, f"{name}_mtok", None)
        reached = [tier.price for tier in getattr(given, "tiers", ()) if input_tokens > tier.start]
        return reached[-1] if reached else getattr(given, "base", given)

    prices = model.get_prices(datetime.now(UTC))
    if rate("input") is None or rate("output") is None:
        return None
    return Price(rate("input"), rate("output"), rate("cache_read"), rate("cache_write"))
