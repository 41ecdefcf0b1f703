"""Several models that stand in for each other."""

import math
from collections.abc import Callable, Sequence

import trio

from tercet.models.model import Model
from tercet.schema.errors import InvalidParams

PASSED_OVER_SECONDS = 30
MAX_PASSED_OVER_SECONDS = 600
_OF_THE_REQUEST = ("invalid_request", "context_overflow")


class Fallback:
    """Models to try in order, when one fails. Give it wherever an agent or a runtime takes its model.

    Each attempt is a request of its own in the session's log. A model that failed is passed over for 30 seconds, or for
    as long as its provider asked, up to 10 minutes. After that it is tried first again. If all have met a rate limit,
    the session waits for the one that opens first.

    Args:
        *models: Model strings, `Model` objects or other fallbacks, the preferred one first.

    Raises:
        InvalidParams: There is no model, or an argument is not one.
    """

    def __init__(self, *models: "str | Model | Fallback") -> None:
        flat = [inner for each in models for inner in (each._models if isinstance(each, Fallback) else (each,))]
        if not flat:
            raise InvalidParams("a Fallback needs models: write Fallback(first, second)")
        for each in flat:
            check_model(each, "each model of a Fallback")
        self._models: tuple[str | Model, ...] = tuple(flat)

    def __repr__(self) -> str:
        return f"Fallback({', '.join(repr(getattr(each, 'name', each)) for each in self._models)})"


def check_model(model: object, field: str) -> None:
    if isinstance(model, Fallback) or (isinstance(model, str) and model.strip()):
        return
    if isinstance(model, type) or not callable(getattr(model, "stream", None)) or not hasattr(model, "name"):
        raise InvalidParams(
            f"{field} must be a string such as 'openai/NAME', or have `name` and `stream`, not {model!r:.80}"
        )


class Rotation:
    """A runtime's knowledge of which of a Fallback's models have failed lately."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self.passed_over_until = [-math.inf for _ in models]


class Attempts:
    """One session's way through a rotation, since its last answer."""

    def __init__(self, rotation: Rotation, closed_seconds: Callable[[Model], float]) -> None:
        self._rotation, self._closed_seconds = rotation, closed_seconds
        self.reset()

    def reset(self) -> None:
        self._failures = [0.0 for _ in self._rotation.models]
        self._not_before = [-math.inf for _ in self._failures]
        self._limited = [False for _ in self._failures]

    def next_model(self) -> Model:
        return self._rotation.models[self._next()]

    def fail(self, model: Model, kind: str, asked_seconds: float, *, is_passing: bool) -> tuple[float, float]:
        """Returns how often the next model has failed, infinitely if for good, and how long it asked to wait."""
        now = trio.current_time()
        for index, each in enumerate(self._rotation.models):
            if each is model:
                if kind == "rate_limit" and is_passing:
                    self._limited[index] = True
                else:
                    self._failures[index] += 1 if is_passing else math.inf
                self._not_before[index] = now + asked_seconds
                if kind not in _OF_THE_REQUEST:
                    seconds = min(max(PASSED_OVER_SECONDS, asked_seconds), MAX_PASSED_OVER_SECONDS)
                    self._rotation.passed_over_until[index] = now + seconds
        index = self._next()
        return self._failures[index], max(self._not_before[index] - now, 0)

    def failures_of(self, model: Model) -> float:
        """Rate limits do not count."""
        return next(count for each, count in zip(self._rotation.models, self._failures, strict=True) if each is model)

    def is_next_limited(self) -> bool:
        """Whether the next model has met a rate limit as well."""
        return self._limited[self._next()]

    def has_other(self, model: Model) -> bool:
        tried = zip(self._rotation.models, self._failures, strict=True)
        return any(each is not model and failures < math.inf for each, failures in tried)

    def rule_out(self, model: Model) -> None:
        """For a model that cannot take this request."""
        self.fail(model, "invalid_request", 0, is_passing=False)

    def stay_with(self, model: Model) -> None:
        """Gives the last model that failed another turn, with a request that is mended."""
        self._failures = [0.0 if each is model else math.inf for each in self._rotation.models]

    def _next(self) -> int:
        return min(range(len(self._failures)), key=self._rank)

    def _rank(self, index: int) -> tuple[float, ...]:
        failures, closed_seconds = self._failures[index], self._closed_seconds(self._rotation.models[index])
        is_passed_over = not failures and self._rotation.passed_over_until[index] > trio.current_time()
        return failures == math.inf, closed_seconds, failures, self._limited[index], is_passed_over
