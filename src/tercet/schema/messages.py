"""The transcript: messages and their parts."""

import functools
from decimal import Decimal
from typing import Literal, TypeAlias

from attrs import field, frozen

from tercet.schema.codec import ALWAYS
from tercet.schema.json import JsonObject

PAUSED = "pause_turn"
"""The finish of an answer that the provider will carry on if it is asked again."""
_FINISHES: dict[Literal["stop", "length", "content_filter"], list[str]] = {
    "stop": [
        "stop",
        "tool_calls",
        "tool_call",
        "tool_use",
        "function_call",
        "end_turn",
        "stop_sequence",
        "eos",
        "eos_token",
        "complete",
        "completed",
        "end",
        "done",
        "finished",
        "normal",
        "stop_word",
    ],
    "length": [
        "length",
        "model_length",
        "max_tokens",
        "max_output_tokens",
        "model_context_window_exceeded",
        "reasoning_deadline_exceeded",
        "max_messages",
    ],
    "content_filter": [
        "content_filter",
        "refusal",
        "safety",
        "sensitive",
        "recitation",
        "prohibited_content",
        "guardrail_intervened",
        "content_filtered",
        "blocklist",
        "spii",
        "image_safety",
    ],
}


@frozen
class Usage:
    """How many tokens were used. Two can be added with `+`.

    Attributes:
        input_tokens: All input, including what was read from or written to the provider's cache.
        output_tokens: All output.
        cache_read_tokens: The input that was read from the cache.
        cache_write_tokens: The input that was written to the cache.
        estimated_tokens: How many of the input and output are Tercet's estimate, since no provider reported them.
    """

    input_tokens: int = field(default=0, metadata=ALWAYS)
    output_tokens: int = field(default=0, metadata=ALWAYS)
    cache_read_tokens: int = field(default=0, metadata=ALWAYS)
    cache_write_tokens: int = field(default=0, metadata=ALWAYS)
    estimated_tokens: int = field(default=0, kw_only=True)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            estimated_tokens=self.estimated_tokens + other.estimated_tokens,
        )


@frozen
class Failure:
    """Why a request to the model, or a session's work, failed.

    Attributes:
        type: A word for programs, such as `rate_limit` or `budget_exhausted`. Later releases may add more.
        message: The cause, for people. Its wording may change.
    """

    type: str
    message: str


@frozen
class TextPart:
    """Text in a message.

    Attributes:
        text: The text.
        id: Marks text that Tercet wrote itself, such as `compaction` for a summary.
        opaque: The provider's own data, which goes back only to the model that made it.
        type: Always `text`.
    """

    text: str
    id: str | None = None
    opaque: JsonObject | None = None
    type: Literal["text"] = field(default="text", metadata=ALWAYS, repr=False)


@frozen
class ReasoningPart:
    """A model's reasoning, as far as its provider shows it.

    Attributes:
        text: The reasoning.
        opaque: The provider's own data, such as a signature, which goes back only to the model that made it.
        type: Always `reasoning`.
    """

    text: str
    opaque: JsonObject | None = None
    type: Literal["reasoning"] = field(default="reasoning", metadata=ALWAYS, repr=False)


@frozen
class ImagePart:
    """An image in a prompt or in a tool's result.

    Attributes:
        media_type: `image/png`, `image/jpeg`, `image/gif` or `image/webp`.
        data: The image in plain base64, of up to 5 MiB.
        type: Always `image`.
    """

    media_type: str
    data: str = field(repr=False)
    type: Literal["image"] = field(default="image", metadata=ALWAYS, repr=False)


@frozen
class FilePart:
    """A PDF or a text file in a prompt or in a tool's result.

    Attributes:
        media_type: `application/pdf`, or a type of text such as `text/csv` or `application/json`.
        data: The file in plain base64, of up to 14 MiB. Text must be UTF-8.
        name: The file's name, which the model is told.
        type: Always `file`.
    """

    media_type: str
    data: str = field(repr=False)
    name: str = ""
    type: Literal["file"] = field(default="file", metadata=ALWAYS, repr=False)


Attachment: TypeAlias = ImagePart | FilePart


@frozen
class ToolPart:
    """A tool call in an assistant's message and, once it has ended, its result.

    Attributes:
        id: The call's id.
        name: The tool's name.
        arguments: What the model passed.
        status: `pending` until it starts, then `running`, then `succeeded` or `failed`.
        output: What the model is told of a success. A long one is cut, and `SessionHandle.output` has the whole.
        error: What the model is told of a failure.
        opaque: The provider's own data, which goes back only to the model that made it.
        type: Always `tool`.
        files: The images and files that the tool returned.
    """

    id: str
    name: str
    arguments: JsonObject
    status: Literal["pending", "running", "succeeded", "failed"]
    output: str | None = None
    error: str | None = None
    opaque: JsonObject | None = None
    type: Literal["tool"] = field(default="tool", metadata=ALWAYS, repr=False)
    files: tuple[Attachment, ...] = field(default=(), kw_only=True)


Part: TypeAlias = TextPart | ReasoningPart | ImagePart | ToolPart


@frozen
class Message:
    """One message of a conversation. An assistant's message holds its tool calls with their results.

    Attributes:
        id: The message's id. A user message has that of its prompt.
        seq: Its place in the session's log.
        role: Who it is from. Summaries and changes of context are `system`.
        parts: Its text, reasoning, images and tool calls, in order.
        synthetic: Whether Tercet wrote this user message itself, as it does to go on after a crash.
        finish: The model's word for why it stopped, such as `stop` or `tool_calls`.
        error: Why the request for this answer failed or was cut off.
        usage: The tokens of that request, if they are known.
        model: The name of the model that answered.
        metadata: What the prompt was sent with.
        scheduled: Whether the prompt came from a schedule, or was sent with `at`.
        cost: What the request cost, if the model has a price.
        files: The files that the prompt was sent with.
        created_at: When the prompt was saved or the answer ended, in RFC 3339.
    """

    id: str
    seq: int
    role: Literal["user", "assistant", "system"]
    parts: tuple[Part, ...]
    synthetic: bool = False
    finish: str | None = None
    error: Failure | None = None
    usage: Usage | None = None
    model: str | None = None
    metadata: JsonObject | None = field(default=None, hash=False)
    scheduled: bool = False
    cost: Decimal | None = None
    files: tuple[FilePart, ...] = ()
    created_at: str | None = field(default=None, eq=False)

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return text_of(self.parts)


def is_prompt(message: Message) -> bool:
    """Whether a user or the application sent it."""
    return message.role == "user" and not message.synthetic


def is_shown(message: Message) -> bool:
    """The one rule for a transcript that people read or search: it has the prompts, and the answers that stand."""
    return is_prompt(message) or (message.role == "assistant" and stands(message.error.type if message.error else None))


def stands(error_type: str | None) -> bool:
    """Whether a step's text is part of the conversation. The user has seen that of a step which they interrupted."""
    return error_type in (None, "interrupted")


def attachments_of(message: Message) -> list[Attachment]:
    found: list[Attachment] = list(message.files)
    for part in message.parts:
        found += (part,) if isinstance(part, ImagePart) else part.files if isinstance(part, ToolPart) else ()
    return found


@functools.lru_cache(64)
def kind_of_finish(finish: str) -> Literal["stop", "length", "content_filter", "unknown"]:
    """What a provider's word for the end of an answer means. Only after `stop` is the answer known to be whole."""
    word = finish.lower().partition(":")[0].strip()
    return next((kind for kind, words in _FINISHES.items() if word in words), "unknown")


def text_of(parts: tuple[Part, ...]) -> str:
    return "".join([part.text for part in parts if isinstance(part, TextPart)])
