"""Owners' limits, and their rate of prompts. What an owner has spent is in the usage ledger alone."""

import hashlib
import math
from collections.abc import Mapping, Sequence

from tercet.actors.session.machine.state import NO_SPEND
from tercet.actors.storage import usage
from tercet.actors.storage.engines.database import Sql, or_update, select_in
from tercet.schema import codec, times
from tercet.schema.errors import RateExceeded
from tercet.schema.money import Spend
from tercet.schema.owners import OwnerAccount, OwnerLimits


def account_of(owner: str) -> str:
    """Other nodes are told this id, so it is one word, and is not the name."""
    return f"own_{hashlib.blake2b(owner.encode(), digest_size=16).hexdigest()}"


def own_limits(sql: Sql, owners: Sequence[str]) -> dict[str, OwnerLimits]:
    rows = select_in(sql, "SELECT owner, limits FROM owner_limit WHERE owner IN ({keys})", owners)
    return {owner: codec.decode(limits, OwnerLimits) for owner, limits in rows}


def set_limits(sql: Sql, owner: str, limits: OwnerLimits | None) -> None:
    if limits is None:
        sql.execute("DELETE FROM owner_limit WHERE owner = ?", (owner,))
    else:
        statement = f"INSERT INTO owner_limit (owner, limits) VALUES (?, ?) {or_update('owner', 'limits')}"
        sql.execute(statement, (owner, codec.encode(limits)))


def first_day(limits: OwnerLimits | None, now: str) -> str:
    return now[:10] if limits and limits.per == "day" else f"{now[:8]}01"


def spent(sql: Sql, limits: Mapping[str, OwnerLimits | None], now: str) -> dict[str, Spend]:
    """By owner, in the present period of each."""
    found = dict.fromkeys(limits, NO_SPEND)
    for day in sorted({first_day(each, now) for each in limits.values()}):
        found |= usage.spent_since(sql, [owner for owner, each in limits.items() if first_day(each, now) == day], day)
    return found


def count_prompt(sql: Sql, owner: str, most: int, event_id: str, now: str) -> None:
    """Raises `RateExceeded` if the last minute has had `most` already."""
    since = times.after(now, -60)
    statement = "SELECT count(*), min(time) FROM recent_prompt WHERE owner = ? AND time > ?"
    [(count, oldest)] = sql.execute(statement, (owner, since))
    if count >= most:
        raise _too_many(most, math.ceil(times.seconds_until(oldest, since)) if most else 60)
    sql.execute("DELETE FROM recent_prompt WHERE owner = ? AND time <= ?", (owner, since))
    statement = "INSERT INTO recent_prompt (owner, time, event_id) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    sql.execute(statement, (owner, now, event_id))


def _too_many(most: int, seconds: int) -> RateExceeded:
    remedy = f"try again in {seconds} s" if most else "ask for a higher one"
    error = RateExceeded(f"too many prompts: the limit is {most:,} a minute, so {remedy}")
    error.seconds = seconds
    return error


def names_after(sql: Sql, after: str, limit: int) -> list[str]:
    """The owners who have limits of their own, or usage."""
    limited = sql.execute("SELECT owner FROM owner_limit WHERE owner > ? ORDER BY owner LIMIT ?", (after, limit))
    return sorted({owner for (owner,) in limited} | {*usage.owners_after(sql, after, limit)})[:limit]


def accounts(sql: Sql, owners: Sequence[str], default: OwnerLimits | None, now: str) -> list[OwnerAccount]:
    own = own_limits(sql, owners)
    limits = {owner: own.get(owner, default) for owner in owners}
    used = spent(sql, limits, now)
    return [
        OwnerAccount(
            owner=owner, limits=each, is_default=owner not in own, since=first_day(each, now), spent=used[owner]
        )
        for owner, each in limits.items()
    ]


def forget(sql: Sql, owner: str) -> None:
    """Their usage stays, under no owner."""
    set_limits(sql, owner, None)
    sql.execute("DELETE FROM recent_prompt WHERE owner = ?", (owner,))
    usage.disown(sql, owner)
