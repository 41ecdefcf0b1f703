"""The usage ledger: a row for each owner, day and model, which the transaction that ends a request adds to.

Each node adds to rows of its own, so that no commit waits for another's. SQLite has no exact decimals, so a cost is
kept as four integers, which SQL can add.
"""

import functools
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from tercet.actors.storage.engines.database import Sql, SqlValue, insert, select_in
from tercet.schema.messages import Usage
from tercet.schema.money import EXACT, NOTHING, Spend
from tercet.schema.owners import DailyUsage

NO_OWNER = ""
COSTS = ("cost", "cost_e8", "cost_e16", "cost_e24")
"""The whole part, and then the decimal places, eight at a time."""
MAX_COST = Decimal(10**9)
"""Of one request. Sums of more could outgrow 64 bits."""
_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "estimated_tokens")
_COUNTS = ("steps", *_TOKENS, *COSTS)
_INSERT = f"INSERT INTO daily_usage (owner, day, model, node, {', '.join(_COUNTS)})"
_OR_ADD = "ON CONFLICT (owner, day, model, node) DO UPDATE SET " + ", ".join(
    f"{each} = daily_usage.{each} + excluded.{each}" for each in _COUNTS
)
_NO_COUNTS, _FREE = (0,) * len(_COUNTS), (0,) * len(COSTS)

Charged: TypeAlias = tuple[str | None, str, Usage, Decimal | None]
"""One request's owner, model, usage and cost."""
Place: TypeAlias = tuple[str, str, str]
"""A day, an owner and a model, in the order of the listing."""


def sums(columns: Iterable[str]) -> str:
    return ", ".join(f"sum({each})" for each in columns)


def split_cost(cost: Decimal) -> tuple[int, int, int, int]:
    whole, rest = divmod(int(EXACT.scaleb(min(cost, MAX_COST), 24)), 10**24)
    return whole, rest // 10**16, rest // 10**8 % 10**8, rest % 10**8


def join_cost(parts: Sequence[Any]) -> Decimal:
    """PostgreSQL gives a sum as a `Decimal`."""
    total = functools.reduce(lambda high, low: high * 10**8 + low, map(int, parts))
    return EXACT.add(NOTHING, EXACT.normalize(EXACT.scaleb(total, -24)))


def add(sql: Sql, charges: Iterable[Charged], day: str, node: str) -> None:
    rows: dict[tuple[str, str], list[int]] = {}
    for owner, model, used, cost in charges:
        tokens = used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens
        counts = [1, *tokens, used.estimated_tokens, *(split_cost(cost) if cost else _FREE)]
        key = owner or NO_OWNER, model
        rows[key] = [*map(int.__add__, rows[key], counts)] if key in rows else counts
    insert(sql, _INSERT, [(owner, day, model, node, *counts) for (owner, model), counts in rows.items()], _OR_ADD)


def spent_since(sql: Sql, owners: Sequence[str], day: str) -> dict[str, Spend]:
    """Of those owners who have used anything."""
    statement = (
        f"SELECT owner, sum(steps), sum(input_tokens + output_tokens), {sums(COSTS)} FROM daily_usage "
        "WHERE owner IN ({keys}) AND day >= ? GROUP BY owner"
    )
    rows = select_in(sql, statement, owners, day)
    return {owner: Spend(join_cost(cost), int(tokens), int(steps)) for owner, steps, tokens, *cost in rows}


def page(sql: Sql, owner: str | None, after: Place, until: str, limit: int) -> list[DailyUsage]:
    whose = "" if owner is None else "owner = ? AND day >= ? AND"
    order = "day, owner, model" if owner is None else "owner, day, model"
    statement = (
        f"SELECT day, owner, model, {sums(_COUNTS)} FROM daily_usage WHERE {whose} (day, owner, model) > (?, ?, ?) "
        f"AND day <= ? GROUP BY {order} ORDER BY {order} LIMIT ?"
    )
    values: tuple[SqlValue, ...] = () if owner is None else (owner, after[0])
    return [_row(*row) for row in sql.execute(statement, (*values, *after, until, limit))]


def owners_after(sql: Sql, after: str, limit: int) -> list[str]:
    """It skips from owner to owner in the index, however many rows each has."""
    following = "(SELECT min(owner) FROM daily_usage WHERE owner > {})"
    statement = (
        f"WITH RECURSIVE owners (name) AS (SELECT {following.format('?')} UNION ALL "
        f"SELECT {following.format('name')} FROM owners WHERE name IS NOT NULL) "
        "SELECT name FROM owners WHERE name IS NOT NULL LIMIT ?"
    )
    return [name for (name,) in sql.execute(statement, (after, limit))]


def disown(sql: Sql, owner: str) -> None:
    """Moves an owner's usage to no owner. Its rows stay apart from those that nodes are adding to."""
    rows: dict[tuple[str, str], list[int]] = {}
    statement = f"DELETE FROM daily_usage WHERE owner = ? RETURNING day, model, {', '.join(_COUNTS)}"
    for day, model, *counts in list(sql.execute(statement, (owner,))):
        rows[day, model] = [*map(int.__add__, rows.get((day, model), _NO_COUNTS), counts)]
    insert(sql, _INSERT, [(NO_OWNER, *key, "", *counts) for key, counts in sorted(rows.items())], _OR_ADD)


def _row(day: str, owner: str, model: str, steps: Any, *counts: Any) -> DailyUsage:
    used = Usage(**dict(zip(_TOKENS, map(int, counts), strict=False)))
    cost = join_cost(counts[len(_TOKENS) :])
    return DailyUsage(owner=owner or None, day=day, model=model, steps=int(steps), usage=used, cost=cost)
