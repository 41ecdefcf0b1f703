"""What an owner may use, and what each has used."""

# mypy: disable-error-code="empty-body"

from datetime import date
from decimal import Decimal
from typing import TypeAlias

from attrs import field, frozen

from tercet.schema.api import Sender
from tercet.schema.arguments import check_choice, check_integer
from tercet.schema.codec import ALWAYS
from tercet.schema.errors import InvalidParams
from tercet.schema.messages import Usage
from tercet.schema.money import Budget, Period, Spend, check_budget
from tercet.schema.values import Listing
from tercet.schema.verbs import verb

Day: TypeAlias = date | str
MAX_PROMPTS_PER_MINUTE = 100_000


@frozen(kw_only=True)
class OwnerLimits:
    """The most that all sessions of one owner may use together. What is left out is not limited.

    Attributes:
        budget: For each period. An input whose next request would not fit fails with `budget_exhausted`.
        per: The period, `day` or `month`. It begins at midnight in UTC.
        prompts_per_minute: How many new prompts are taken in any 60 seconds. More are refused with `LimitExceeded`.
    """

    budget: Budget | None = None
    per: Period = field(default="month", metadata=ALWAYS)
    prompts_per_minute: int | None = None

    def __attrs_post_init__(self) -> None:
        check_budget(self.budget)
        check_choice(self.per, "per", Period)
        if self.prompts_per_minute is not None:
            check_integer(self.prompts_per_minute, "prompts_per_minute", 0, MAX_PROMPTS_PER_MINUTE)


def check_limits(value: object, name: str) -> OwnerLimits | None:
    if not isinstance(value, OwnerLimits | None):
        raise InvalidParams(f"{name} must be a tercet.OwnerLimits, not {value!r:.60}")
    return value


@frozen(kw_only=True)
class DailyUsage:
    """What one owner's sessions have used of one model on one day.

    Attributes:
        owner: `None` for sessions that have no owner, and for owners who were erased.
        day: The day in UTC on which the requests ended, such as `2026-01-31`.
        model: The model's name.
        steps: Requests, summaries and failed ones included.
        usage: Their tokens.
        cost: Their cost, in the currency of the prices.
    """

    owner: str | None = None
    day: str
    model: str
    steps: int
    usage: Usage
    cost: Decimal


@frozen(kw_only=True)
class OwnerAccount:
    """An owner's limits, and how near they are. With `is_default`, the limits are those of every owner."""

    owner: str
    limits: OwnerLimits | None
    is_default: bool
    since: str
    """The first day of the present period."""
    spent: Spend


class Owners(Sender):
    """The verbs behind `Metering`."""

    def __init__(self, sessions: Sender) -> None:
        self._transport = sessions._transport

    @verb("owner.set_limits", "write", repeatable=True)
    async def set_limits(
        self, owner: str, budget: Budget | None = None, per: Period | None = None, prompts_per_minute: int | None = None
    ) -> None:
        """Replaces an owner's limits whole. With `owner` alone, they get the limits of every owner again."""

    @verb("usage.list", "read", result_field="usage")
    async def list_usage(
        self,
        owner: str | None = None,
        since: str | None = None,
        until: str | None = None,
        cursor: str | None = None,
        limit: int = 1000,
    ) -> Listing[DailyUsage]:
        """Returns what was used, by day, owner and model. `since` and `until` are days, and both are included."""

    @verb("owner.list", "read", result_field="owners")
    async def list_owners(
        self, owner: str | None = None, cursor: str | None = None, limit: int = 100
    ) -> Listing[OwnerAccount]:
        """Returns the owners who have limits or usage, by name, with what each has spent in the present period."""


class Metering(Sender):
    async def set_limits(self, owner: str, limits: OwnerLimits | None) -> None:
        """Gives one owner limits of their own, on every node. What they have spent in this period still counts.

        Args:
            owner: The `owner` of their sessions.
            limits: They replace the runtime's `owner_limits` whole. With `None`, those hold again.
        """
        given = check_limits(limits, "limits")
        await Owners(self).set_limits(owner, *((given.budget, given.per, given.prompts_per_minute) if given else ()))

    async def usage(
        self,
        *,
        owner: str | None = None,
        since: Day | None = None,
        until: Day | None = None,
        cursor: str | None = None,
        limit: int = 1000,
    ) -> Listing[DailyUsage]:
        """Returns what was used, by day, owner and model. It stays when sessions are deleted.

        Args:
            owner: Only this owner's.
            since: The first day, in UTC, as a `date` or as `2026-01-31`.
            until: The last day, which is included.
            cursor: The `cursor` of the page before.
            limit: The most to return, up to 1,000.

        Returns:
            A tuple of rows, oldest first, whose attribute `cursor` is set if more follow.
        """
        first, last = (day.isoformat() if isinstance(day, date) else day for day in (since, until))
        return await Owners(self).list_usage(owner, first, last, cursor, limit)
