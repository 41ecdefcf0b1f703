"""The transcript: messages and their parts."""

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
    "length": ["length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"],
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
    """Token counts. `input_tokens` is all input: it includes the tokens read from and written to the cache."""

    input_tokens: int = field(default=0, metadata=ALWAYS)
    output_tokens: int = field(default=0, metadata=ALWAYS)
    cache_read_tokens: int = field(default=0, metadata=ALWAYS)
    cache_write_tokens: int = field(default=0, metadata=ALWAYS)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


@frozen
class Failure:
    """Why a step or a session failed."""

    type: str
    message: str


@frozen
class TextPart:
    """Text. On any part, `opaque` is provider data that goes back only to the model that made it."""

    text: str
    id: str | None = None
    opaque: JsonObject | None = None
    type: Literal["text"] = field(default="text", metadata=ALWAYS, repr=False)


@frozen
class ReasoningPart:
    """A model's reasoning, as far as its provider shows it."""

    text: str
    opaque: JsonObject | None = None
    type: Literal["reasoning"] = field(default="reasoning", metadata=ALWAYS, repr=False)


@frozen
class ImagePart:
    """A PNG, JPEG, GIF or WebP image, with `data` in base64."""

    media_type: str
    data: str = field(repr=False)
    type: Literal["image"] = field(default="image", metadata=ALWAYS, repr=False)


@frozen
class FilePart:
    """A PDF, or text in UTF-8, with `data` in base64. The model is told its `name`."""

    media_type: str
    data: str = field(repr=False)
    name: str = ""
    type: Literal["file"] = field(default="file", metadata=ALWAYS, repr=False)


Attachment: TypeAlias = ImagePart | FilePart


@frozen
class ToolPart:
    """A tool call and, once it has settled, the `output` or `error` that the model sees, with any `files`."""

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
    """One entry of a transcript. A user message has its input's id; an assistant message holds its calls' results."""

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

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return text_of(self.parts)


def attachments_of(message: Message) -> list[Attachment]:
    found: list[Attachment] = list(message.files)
    for part in message.parts:
        found += (part,) if isinstance(part, ImagePart) else part.files if isinstance(part, ToolPart) else ()
    return found


def kind_of_finish(finish: str) -> Literal["stop", "length", "content_filter", "unknown"]:
    """What a provider's word for the end of an answer means. Only after `stop` is the answer known to be whole."""
    word = finish.lower().partition(":")[0].strip()
    return next((kind for kind, words in _FINISHES.items() if word in words), "unknown")


def text_of(parts: tuple[Part, ...]) -> str:
    return "".join([part.text for part in parts if isinstance(part, TextPart)])
