"""Serves owners' limits and the usage ledger."""

import contextlib
from datetime import date

import orjson
from attrs import frozen

from tercet.actors.storage import owners, usage
from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql
from tercet.runtime.core import Core
from tercet.runtime.listing import chosen_owner
from tercet.schema.arguments import MAX_PAGE, check_integer, check_name, check_owner
from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.money import Budget, Period
from tercet.schema.owners import DailyUsage, OwnerAccount, OwnerLimits
from tercet.schema.values import Listing


@frozen
class SetLimits(Operation[None]):
    owner: str
    limits: OwnerLimits | None

    def run(self, batch: Batch) -> None:
        batch.accounts.set_limits(self.owner, self.limits)


async def set_limits(
    core: Core, owner: str, budget: Budget | None, per: Period | None, prompts_per_minute: int | None
) -> None:
    limits = OwnerLimits(budget=budget, per="month" if per is None else per, prompts_per_minute=prompts_per_minute)
    is_given = (budget, per, prompts_per_minute) != (None, None, None)
    await core.store.write(SetLimits(check_owner(owner, "owner"), limits if is_given else None))


async def list_usage(
    core: Core, owner: str | None, since: str | None, until: str | None, cursor: str | None, limit: int
) -> Listing[DailyUsage]:
    check_integer(limit, "limit", 1, MAX_PAGE)
    first, last = _day(since, "since", date.min), _day(until, "until", date.max)
    if first > last:
        raise InvalidParams(f"since ({first}) must not be after until ({last})")
    after = max((first, "", ""), ("", "", "") if cursor is None else _read_cursor(cursor))
    rows = await core.store.scan(usage.page, chosen_owner(core, owner), after, last, limit + 1)
    end = rows[limit - 1] if len(rows) > limit else None
    return Listing.of(rows[:limit], orjson.dumps((end.day, end.owner or "", end.model)).decode() if end else None)


async def list_owners(core: Core, owner: str | None, cursor: str | None, limit: int) -> Listing[OwnerAccount]:
    check_integer(limit, "limit", 1, MAX_PAGE)
    after, only = "" if cursor is None else check_owner(cursor, "cursor"), chosen_owner(core, owner)
    placement = core.store.placement

    def read(sql: Sql) -> Listing[OwnerAccount]:
        names = owners.names_after(sql, after, limit + 1) if only is None else [only]
        found = owners.accounts(sql, names[:limit], placement.owner_limits, placement.now())
        return Listing.of(found, names[limit - 1] if len(names) > limit else None)

    return await core.store.scan(read)


def _day(text: str | None, name: str, default: date) -> str:
    try:
        return (default if text is None else date.fromisoformat(text)).isoformat()
    except (TypeError, ValueError):
        raise InvalidParams(f"{name} must be a day with no time, such as 2026-01-31, not {text!r:.60}") from None


def _read_cursor(cursor: str) -> usage.Place:
    with contextlib.suppress(TercetError, TypeError, ValueError):
        day, owner, model = orjson.loads(check_name(cursor, "cursor", 8192))
        check_name(day + owner + model, "cursor", 8192)
        return day, owner, model
    raise InvalidParams(f"cursor must be one that an earlier page gave, not {cursor!r:.60}")
