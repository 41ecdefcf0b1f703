"""A runtime's counters. They are plain numbers, so that counting costs next to nothing and needs no global registry."""

from collections import Counter
from decimal import Decimal

from attrs import define, field

from tercet.schema.messages import Usage
from tercet.schema.money import EXACT, NOTHING


@define
class Statistics:
    batch_sizes: Counter[int] = field(factory=Counter)
    """Commits, by the number of requests in them."""
    event_counts: Counter[str] = field(factory=Counter)
    """Committed events, by tag."""
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: Decimal = NOTHING

    def count_usage(self, usage: Usage, cost: Decimal | None) -> None:
        self.input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens
        self.cache_read_tokens += usage.cache_read_tokens
        self.cache_write_tokens += usage.cache_write_tokens
        self.cost = EXACT.add(self.cost, cost or NOTHING)
