"""The errors that Tercet raises on purpose. Each `type` is also the error's name on the wire."""

from typing import ClassVar, Literal


class TercetError(Exception):
    """The base of Tercet's errors. The message names the cause and, where there is one, the remedy.

    Attributes:
        type: The error's name on the wire, such as `not_found`.
    """

    type: ClassVar[str] = "unavailable"


class NotFound(TercetError):
    """There is no such session, prompt, call, request for approval, grant or schedule."""

    type = "not_found"


class Conflict(TercetError):
    """The request contradicts what is already stored, as when an id is in use for something else."""

    type = "conflict"


class Forbidden(TercetError):
    """A gateway's user asked for what only the operator may do."""

    type = "forbidden"


class InvalidParams(TercetError):
    """The caller passed a value that is wrong in itself."""

    type = "invalid_params"


class LimitExceeded(TercetError):
    """A size or count is over its limit."""

    type = "limit_exceeded"


class RateExceeded(LimitExceeded):
    """An owner has sent too many prompts. The same one may be taken after `seconds`."""

    seconds = 60


class Unavailable(TercetError):
    """Tercet cannot do this now. Nothing was acknowledged, and the same request may work later."""

    type = "unavailable"


class Damaged(Unavailable):
    """One session's stored data cannot be read."""


class EffectUnknown(Exception):
    """Raise it in a tool that cannot tell whether its effect happened. The model sees the message.

    The call is then unknown, as after a crash: the model's first repeat of it gets the same idempotency key.
    """


class WaitEnded(Exception):
    """Raised in a durable tool when its `wait_for` ends with no signal.

    Attributes:
        reason: `timeout` if its time ran out, or `prompt` if it was interruptible and a prompt came.
        name: The signal that it waited for.
    """

    def __init__(self, reason: Literal["timeout", "prompt"], name: str = "") -> None:
        super().__init__(reason, name)
        self.reason, self.name = reason, name

    def __str__(self) -> str:
        return f"The wait for {self.name!r} ended: {'it timed out' if self.reason == 'timeout' else 'a prompt came'}"


class Interrupted(BaseException):
    """Raised in a durable tool, by the step or the wait that it is in, when its session is stopped.

    Steps in the tool's `except` and `finally` blocks still run, for 30 seconds, so it can undo what it has done.
    """


class ToolInterrupted(EffectUnknown):
    """The server or workspace that ran a call went away."""


def sole_error(error: BaseException) -> BaseException:
    """The one exception inside nested exception groups, or `error` itself if there are several."""
    inner = error
    while isinstance(inner, BaseExceptionGroup):
        if len(inner.exceptions) != 1:
            return error
        inner = inner.exceptions[0]
    return inner


UNREADABLE = (InvalidParams, LookupError, ValueError, TypeError, AttributeError, ArithmeticError)
"""What the decoding of a damaged row may raise."""
