"""How soon, and how often, a crashed actor is started again."""

from collections import deque

import trio
from attrs import frozen

from tercet.schema.arguments import check_integer
from tercet.schema.errors import InvalidParams, Unavailable


class TooManyRestarts(Unavailable):
    """A supervisor gave up. The last crash is this error's `__cause__`."""


@frozen(kw_only=True)
class RestartPolicy:
    """How soon, and how often, a supervisor starts a crashed actor again.

    Attributes:
        max_restarts: The most restarts in any `within_seconds`, or `None` for no limit.
        within_seconds: How long a restart counts for.
        first_delay_seconds: The delay before a restart. It doubles with each earlier one that still counts.
        max_delay_seconds: The longest delay.
    """

    max_restarts: int | None = 5
    within_seconds: float = 30
    first_delay_seconds: float = 0.05
    max_delay_seconds: float = 5

    def __attrs_post_init__(self) -> None:
        if self.max_restarts is not None:
            check_integer(self.max_restarts, "max_restarts", 0)
        for name in ("within_seconds", "first_delay_seconds", "max_delay_seconds"):
            check_seconds(getattr(self, name), name)


def check_seconds(value: object, field: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise InvalidParams(f"{field} must be a number of at least 0, not {value!r:.60}")
    return value


class RestartBudget:
    def __init__(self, policy: RestartPolicy) -> None:
        self._policy = policy
        self._recent: deque[float] = deque(maxlen=policy.max_restarts or 32)

    def spend(self, name: str, cause: BaseException | None) -> float:
        """Returns the delay before a restart of `name`, or raises `TooManyRestarts`."""
        policy, now = self._policy, trio.current_time()
        while self._recent and now - self._recent[0] > policy.within_seconds:
            self._recent.popleft()
        earlier = len(self._recent)
        if policy.max_restarts is not None and earlier >= policy.max_restarts:
            ended = f"crashed with {type(cause).__name__}: {cause}" if cause else "ended"
            raise TooManyRestarts(
                f"gave up after {earlier} restarts within {policy.within_seconds:g} s: {name} {ended}"
            ) from cause
        self._recent.append(now)
        return min(policy.first_delay_seconds * 2.0 ** min(earlier, 32), policy.max_delay_seconds)
