"""What Tercet asks of a model, and what it gets back."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from attrs import define, evolve, field, frozen

from tercet.bridge.loops import Loop, other_loop
from tercet.bridge.proxies import posting
from tercet.schema.json import JsonObject
from tercet.schema.messages import Message, ReasoningPart, TextPart, Usage
from tercet.schema.money import Amount, Price, read_amount
from tercet.user_code import run_abandonable

T = TypeVar("T")
DEFAULT_OUTPUT_TOKENS = 16_384
MAX_REQUEST_BYTES = 64 * 2**20

ModelErrorType: TypeAlias = Literal[
    "rate_limit",
    "server",
    "connection",
    "stall",
    "authentication",
    "quota",
    "invalid_request",
    "context_overflow",
    "policy",
]


@frozen
class ToolSpec:
    """A tool as a model sees it.

    Attributes:
        name: What the model calls it.
        description: What it does.
        parameters: The JSON Schema of its arguments, which are an object.
    """

    name: str
    description: str
    parameters: JsonObject


class LiveOutput(Protocol):
    """Takes a model's output as it arrives. Each call also restarts the stall timer."""

    def text(self, text: str) -> None:
        """Show the next piece of the answer to subscribers."""

    def reasoning(self, text: str) -> None:
        """Show the next piece of the model's reasoning to subscribers."""

    def progress(self) -> None:
        """Report output that is not shown, such as a call's arguments."""


@define
class Meter:
    """What a request is known to have used so far. `characters` counts its output, shown or not."""

    usage: Usage | None = None
    cost: Decimal | None = None
    characters: int = 0
    reported_characters: int = 0
    """Those that `usage` covers."""


@frozen(slots=False)
class ModelRequest:
    """One request to a model: the conversation so far, and the tools on offer.

    Attributes:
        session_id: The session that asks.
        system: The system prompt: the agent's instructions and context.
        messages: The conversation, oldest first, without failed attempts. Every tool call in it has its result.
        tools: The tools on offer, each with a `name`, a `description` and `parameters`, a JSON Schema.
        live: Takes output as it arrives, through `text(piece)`, `reasoning(piece)` and, for output that is not shown,
            `progress()`. A model that calls none of them for the runtime's `stall_timeout_seconds` is cancelled and
            asked again.
        tool_choice: With `"none"`, the model must not call a tool.
        reminder: Text to send after the messages. Later requests do not have it.
        max_output_tokens: A limit of output that the model must keep to. It is set when the session's budget has no
            room for the model's usual one.
        forced_tool: The name of a tool that the model should be made to call, if its provider can do that.
    """

    session_id: str
    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    live: LiveOutput = field(repr=False)
    tool_choice: Literal["auto", "none"] = "auto"
    reminder: str | None = None
    _memo: dict[str, object] = field(factory=dict, repr=False, eq=False, alias="_memo")
    """Outlives the request, so that a provider can extend its encoding of a history whose messages are the same."""
    max_output_tokens: int | None = field(default=None, kw_only=True)
    forced_tool: str | None = field(default=None, kw_only=True)
    _home: "tuple[Loop, Callable[[Any], Model]] | None" = field(
        default=None, kw_only=True, repr=False, eq=False, alias="_home"
    )
    """The runtime's loop, and its way from settings to a model. A provider that a user's model wraps runs there."""
    _meter: Meter = field(factory=Meter, kw_only=True, repr=False, eq=False, alias="_meter")

    def report_usage(self, usage: Usage, cost: Amount | None = None) -> None:
        """Say what the request has used so far. It then counts even if the request fails or is stopped.

        Args:
            usage: The totals until now.
            cost: What the provider charges for them. It is used unless the model has a `Price`.
        """
        meter = self._meter
        meter.cost = None if cost is None else read_amount(cost, "cost")
        meter.usage, meter.reported_characters = usage, meter.characters

    def report_thinking(self, is_thinking: bool) -> None:
        """Say that the model has begun or ended thinking. While it thinks, it may be silent 15 times as long.

        Args:
            is_thinking: Whether it is thinking now.
        """
        getattr(self.live, "_thinking", bool)(is_thinking)


@frozen
class Call:
    """A model's request to run a tool.

    Attributes:
        name: The tool's name.
        arguments: A JSON object, or the JSON text that the model wrote. If that is malformed, the model is told so.
        opaque: The provider's own data, such as a signature. It is stored, and comes back on the call's `ToolPart`.
    """

    name: str
    arguments: JsonObject | str = field(factory=dict)
    opaque: JsonObject | None = None


@frozen
class Answer:
    """A model's whole answer to one request.

    Attributes:
        parts: Its text, reasoning and tool calls, in order.
        finish: Why it ended: `"stop"`, `"tool_calls"`, `"length"` or `"content_filter"`. Its calls are run only after
            the first two.
        usage: The tokens that it took, if they are known. Without them, a budget is charged an estimate.
    """

    parts: tuple[TextPart | ReasoningPart | Call, ...]
    finish: str = "stop"
    usage: Usage | None = None


class ModelError(Exception):
    """A request to a model failed. Raise it from `Model.stream`, and Tercet decides whether to try again.

    Args:
        type: What went wrong. After `"rate_limit"`, all requests to the model wait. `"server"`, `"connection"` and
            `"stall"` are retried. After `"context_overflow"` the history is summarised first. `"authentication"`,
            `"quota"` and `"invalid_request"` are not retried. `"policy"` is a provider's safety stop: it ends the work,
            even in a `Fallback`.
        message: The cause, for people. It is stored, so leave keys out of it.
        retry_after_seconds: How long the provider asked to be left alone.

    Attributes:
        type: As given.
        retry_after_seconds: As given.
    """

    _was_never_sent = _is_lasting = False

    def __init__(self, type: ModelErrorType, message: str, *, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        if not isinstance(type, str):
            raise TypeError(f"a ModelError's type must be a string such as 'server', not {type!r:.60}")
        self.type = type
        if not isinstance(retry_after_seconds, int | float | None):
            raise TypeError(f"retry_after_seconds must be a number, not {retry_after_seconds!r:.60}")
        self.retry_after_seconds = retry_after_seconds


@frozen
class Pace:
    """How a model's requests are spaced. Models with the same `line` wait together."""

    line: str
    max_concurrent: int | None = None
    requests_per_minute: float | None = None
    retry_seconds: float | None = None


class BuiltInModel:
    """Marks a model that runs on the actors' Trio, whatever loop the host has, and that obeys its cancellation."""

    _pace: Pace | None = None


def too_large_to_send() -> ModelError:
    return ModelError("context_overflow", f"was not sent a request of more than {MAX_REQUEST_BYTES >> 20} MiB")


def ask(model: "Model", request: ModelRequest) -> Awaitable[Answer]:
    if isinstance(model, BuiltInModel):
        return model.stream(request)
    return run_users_model(model.name, request, partial(model.stream, for_host(request)))


def for_host(request: ModelRequest) -> ModelRequest:
    """The request, safe to use on the host's loop."""
    return evolve(request, live=posting(request.live)) if other_loop() else request


def run_users_model(name: str, request: ModelRequest, function: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    return run_abandonable(f"the model {name}", request.session_id, function, on_host=True)


class Model(Protocol):
    """The interface of a language model. Any object with `name` and `stream` is one.

    It may also have `context_window` and `max_output_tokens`, in tokens, so that the history is summarised before it
    overflows, and `price`, a `Price`, so that its cost is counted. `max_concurrent`, `requests_per_minute` and
    `retry_seconds` are as in `ModelSettings`.
    """

    @property
    def name(self) -> str:
        """The model's name, which is stored with each message that it makes."""

    async def stream(self, request: ModelRequest) -> Answer:
        """Make one request, and report its output to `request.live` as it comes. Leave retries to Tercet.

        It is cancelled on an interrupt, when it stalls, and when a shutdown's grace period ends.

        Args:
            request: The conversation and the tools.

        Returns:
            The whole answer.

        Raises:
            ModelError: The request failed.
        """


def pace_of(model: Model) -> Pace:
    if isinstance(model, BuiltInModel) and model._pace:
        return model._pace
    most = getattr(model, "max_concurrent", None)
    rate = getattr(model, "requests_per_minute", None)
    seconds = getattr(model, "retry_seconds", None)
    return Pace(
        model.name,
        most if isinstance(most, int) and most > 0 else None,
        rate if isinstance(rate, int | float) and rate > 0 else None,
        seconds if isinstance(seconds, int | float) else None,
    )


def window_of(model: Model) -> int | None:
    window = getattr(model, "context_window", None)
    return window if isinstance(window, int) and window > 0 else None


def output_limit_of(model: Model) -> int:
    limit = getattr(model, "max_output_tokens", None)
    return limit if isinstance(limit, int) and limit > 0 else usual_output_limit(window_of(model))


def usual_output_limit(window: int | None) -> int:
    return min(DEFAULT_OUTPUT_TOKENS, window // 4 + 1) if window else DEFAULT_OUTPUT_TOKENS


def price_of(model: Model, input_tokens: int) -> Price | None:
    """A known price is a function, since it may depend on the size of the input and on the day."""
    price = getattr(model, "price", None)
    price = price(input_tokens) if callable(price) else price
    return price if isinstance(price, Price) else None


def origin_of(model: Model) -> tuple[str, str]:
    """Its provider, and its name there. They are read from `PROVIDER/NAME`, unless the model knows better."""
    provider, slash, name = model.name.partition("/")
    origin: tuple[str, str] = getattr(model, "_origin", (provider, name) if slash else ("", provider))
    return origin
