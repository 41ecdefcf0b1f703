"""What Tercet asks of a model, and what it gets back."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypeVar

from attrs import evolve, field, frozen

from tercet.bridge import host
from tercet.bridge.loops import Loop
from tercet.bridge.proxies import posting
from tercet.schema.json import JsonObject
from tercet.schema.messages import Message, ReasoningPart, TextPart, Usage
from tercet.schema.money import Price
from tercet.user_code import run_abandonable

if TYPE_CHECKING:
    from tercet.models.resolver import Models

T = TypeVar("T")
DEFAULT_OUTPUT_TOKENS = 16_384

ModelErrorType: TypeAlias = Literal[
    "rate_limit", "server", "connection", "stall", "authentication", "quota", "invalid_request", "context_overflow"
]


@frozen
class ToolSpec:
    """A tool as a model sees it. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: JsonObject


class LiveOutput(Protocol):
    """Takes a model's output as it arrives. Each call also restarts the stall timer."""

    def text(self, text: str) -> None: ...

    def reasoning(self, text: str) -> None: ...

    def progress(self) -> None:
        """Reports output that is not shown, such as a call's arguments."""


@frozen
class ModelRequest:
    """One step's request.

    `messages` is the projected history without failed steps, and every call in it has settled. `reminder` is text to
    send after it, for this request alone. With `tool_choice="none"` the model must not call `tools`, and with
    `forced_tool` it should call that one. A budget holds only if the model keeps to `max_output_tokens`.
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
    _home: "tuple[Loop, Models] | None" = field(default=None, kw_only=True, repr=False, eq=False, alias="_home")
    """Lets a provider that a user's model wraps run where the runtime's own do."""


@frozen
class Call:
    """A model's wish to run a tool. `arguments` is an object, or the model's own JSON text, however malformed."""

    name: str
    arguments: JsonObject | str = field(factory=dict)
    opaque: JsonObject | None = None


@frozen
class Answer:
    """A model's whole answer. `finish` is `stop`, `tool_calls`, `length` or `content_filter`.

    Its calls run only after the first two.
    """

    parts: tuple[TextPart | ReasoningPart | Call, ...]
    finish: str = "stop"
    usage: Usage | None = None


class ModelError(Exception):
    """A step failed. Tercet retries the types `rate_limit`, `server`, `connection` and `stall`."""

    _was_never_sent = _is_lasting = False

    def __init__(self, type: ModelErrorType, message: str, *, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        if not isinstance(type, str):
            raise TypeError(f"a ModelError's type must be a string such as 'server', not {type!r:.60}")
        self.type = type
        if not isinstance(retry_after_seconds, int | float | None):
            raise TypeError(f"retry_after_seconds must be a number, not {retry_after_seconds!r:.60}")
        self.retry_after_seconds = retry_after_seconds


class BuiltInModel:
    """Marks a model that runs on the actors' Trio, whatever loop the host has, and that obeys its cancellation."""


def ask(model: "Model", request: ModelRequest) -> Awaitable[Answer]:
    if isinstance(model, BuiltInModel):
        return model.stream(request)
    return run_users_model(model.name, request, partial(model.stream, for_host(request)))


def for_host(request: ModelRequest) -> ModelRequest:
    """The request, safe to use on the host's loop."""
    return evolve(request, live=posting(request.live)) if host.is_elsewhere() else request


def run_users_model(name: str, request: ModelRequest, function: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    return run_abandonable(f"the model {name}", request.session_id, function, on_host=True)


class Model(Protocol):
    """Anything that answers requests. It may also have a `context_window`, `max_output_tokens` and a `price`."""

    @property
    def name(self) -> str:
        """Stored with each message that this model makes."""

    async def stream(self, request: ModelRequest) -> Answer:
        """Makes one request, reports output to `request.live` as it comes, and returns the whole answer.

        Raises `ModelError` on failure. It is cancelled on an interrupt, on a stall and when a shutdown's grace ends.
        """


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


def offline_usage(request: ModelRequest, parts: object) -> Usage | None:
    """For a model that nobody bills. Under a budget, giving none would cost it its whole reservation."""
    if request.max_output_tokens is None:
        return None
    said = len(request.system) + sum(len(message.text) for message in request.messages)
    return Usage(said // 4, min(len(repr(parts)) // 4, request.max_output_tokens))
