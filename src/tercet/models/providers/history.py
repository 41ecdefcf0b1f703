"""Makes any history sendable, and keeps its encoding from one request to the next.

A history becomes prompts and replies in strict turns, with a prompt first and last. A prompt is the results of the
reply before it, then whatever users and the system said. No turn is blank, and each call has one result. What was
sent once is sent the same way again, so that the provider's cache stays warm, and its signatures valid.
"""

import base64
import hashlib
import re
from typing import Protocol, TypeAlias

from attrs import evolve, frozen

from tercet.models.model import MAX_REQUEST_BYTES, Answer, too_large_to_send
from tercet.models.providers.dialect import Dialect
from tercet.models.providers.endpoint import Endpoint
from tercet.models.providers.wire import as_text, dumps
from tercet.schema.attachments import PDF, text_in
from tercet.schema.events import TOOL_INTERRUPTED
from tercet.schema.json import JsonObject
from tercet.schema.messages import (
    Attachment,
    FilePart,
    ImagePart,
    Message,
    ReasoningPart,
    TextPart,
    ToolPart,
    attachments_of,
)

_SEGMENT_BYTES = 64 * 2**10
BEGIN = "(The conversation begins.)"
CONTINUE = "Continue."
_NO_OUTPUT = "(no output)"
_NO_IMAGE = "(An image was left out here, because the model's provider refused it.)"
_NO_FILE = "(The file {!r} was left out here, because the model's provider refused it.)"

_STRICT_ID = re.compile(r"[A-Za-z0-9]{9}")

Said: TypeAlias = tuple[str | Attachment, ...]
Reply: TypeAlias = tuple[TextPart | ReasoningPart | ToolPart, ...]
"""Calls have their wire ids. Reasoning and `opaque` are present only for the model that made them."""


@frozen
class Result:
    call_id: str
    text: str
    failed: bool
    files: Said = ()


@frozen
class Prompt:
    """`reminder` comes last. `recent` marks the two prompts at which a cache should be kept."""

    results: tuple[Result, ...] = ()
    said: tuple[Said, ...] = ()
    reminder: str | None = None
    recent: bool = False

    @property
    def all_said(self) -> tuple[Said, ...]:
        return (*self.said, (self.reminder,)) if self.reminder else self.said


class TurnFormat(Protocol):
    """A protocol's messages for each kind of turn."""

    call_id_pattern: re.Pattern[str]

    def prompt(self, prompt: Prompt, dialect: Dialect) -> list[JsonObject]: ...

    def reply(self, reply: Reply, dialect: Dialect) -> list[JsonObject]: ...


class EncodedHistory:
    """One session's history as one model is sent it."""

    def __init__(self, endpoint: Endpoint, format: TurnFormat, dialect: Dialect) -> None:
        self.dialect = dialect
        self._endpoint = endpoint
        self._format = format
        self._clear()

    def _clear(self) -> None:
        self._messages: tuple[Message, ...] = ()
        self._segments: list[bytes] = []
        self._last: tuple[Prompt, Reply] | None = None
        self._results: tuple[Result, ...] = ()
        self._said: list[Said] = []
        self._call_ids: set[str] = set()
        self._size = 0

    @property
    def has_calls(self) -> bool:
        return bool(self._call_ids)

    def encode(self, messages: tuple[Message, ...], reminder: str | None) -> list[bytes]:
        """The items of a JSON array, in pieces. Only the messages that are new since the last call are encoded."""
        # Tuples compare their items by identity first, so this costs nanoseconds a message.
        if messages[: len(self._messages)] != self._messages:
            self._clear()
        new = messages[len(self._messages) :]
        if (size := self._size + sum(map(size_of, new))) > MAX_REQUEST_BYTES:
            raise too_large_to_send()
        self._size = size
        for message in new:
            self._add(message)
        self._messages = messages

        items = []
        if self._last is not None:
            items = self._exchange(evolve(self._last[0], recent=True), self._last[1])
        note = marked(reminder) if reminder and reminder.strip() else None
        items += self._format.prompt(evolve(self._prompt(), reminder=note, recent=True), self.dialect)
        return [*self._segments, dumps(items)[1:-1]]

    def _add(self, message: Message) -> None:
        if message.role != "assistant":
            if said := self._sayable(message):
                self._said.append(said)
        elif reply := self._sendable(message):
            if self._last is not None:
                self._keep(dumps(self._exchange(*self._last))[1:-1] + b",")
            reminder = reminder_of(message) if self._endpoint.made(message) else None
            self._last = (evolve(self._prompt(), reminder=reminder) if reminder else self._prompt(), reply)
            self._results = tuple(self._result(part, message.seq) for part in reply if isinstance(part, ToolPart))
            self._said = []

    def _prompt(self) -> Prompt:
        if self._results or self._said:
            return Prompt(self._results, tuple(self._said))
        return Prompt(said=((CONTINUE if self._last else BEGIN,),))

    def _exchange(self, prompt: Prompt, reply: Reply) -> list[JsonObject]:
        return self._format.prompt(prompt, self.dialect) + self._format.reply(reply, self.dialect)

    def _keep(self, encoded: bytes) -> None:
        if self._segments and len(self._segments[-1]) < _SEGMENT_BYTES:
            self._segments[-1] += encoded
        else:
            self._segments.append(encoded)

    def _sayable(self, message: Message) -> Said:
        if message.role == "system":
            return (marked(message.text),) if message.text.strip() else ()
        said: list[str | Attachment] = []
        for part in (*message.parts, *message.files):
            if isinstance(part, ImagePart | FilePart):
                said.append(self._shown(part, message.seq))
            elif isinstance(part, TextPart) and part.text.strip():
                said.append(part.text)
        return tuple(said)

    def _shown(self, part: Attachment, seq: int) -> str | Attachment:
        if isinstance(part, ImagePart):
            return part if seq > self.dialect.images_refused_through else _NO_IMAGE
        is_taken = seq > self.dialect.files_refused_through
        if part.media_type != PDF and not (is_taken and self._endpoint.protocol == "anthropic"):
            return as_prose(part)
        return part if is_taken else _NO_FILE.format(part.name)

    def _result(self, call: ToolPart, seq: int) -> Result:
        files = tuple([self._shown(each, seq) for each in call.files]) if call.files else ()
        text = result_text(call)
        if files and all(isinstance(each, str) for each in files):
            text, files = "\n\n".join([text, *map(str, files)]), ()
        return Result(call.id, text, call.status != "succeeded", files)

    def _sendable(self, message: Message) -> Reply:
        own = self._endpoint.made(message) and message.seq > self.dialect.reasoning_refused_through
        parts: list[TextPart | ReasoningPart | ToolPart] = []
        for part in message.parts:
            if isinstance(part, TextPart) and part.text.strip():
                parts.append(part if own else TextPart(part.text))
            elif isinstance(part, ReasoningPart) and own and part.opaque:
                parts.append(part)
            elif isinstance(part, ToolPart):
                opaque = part.opaque if own else None
                parts.append(evolve(part, id=self._wire_id(part.id, opaque), name=wire_name(part), opaque=opaque))
        # Providers refuse reasoning that led to nothing.
        while parts and isinstance(parts[-1], ReasoningPart):
            parts.pop()
        return tuple(parts)

    def _wire_id(self, call_id: str, opaque: JsonObject | None) -> str:
        """The provider's own id if it can serve, because its signatures may refer to it.

        Otherwise nine alphanumerics, which is all that Mistral takes and which everyone else takes too.
        """
        wire_id = as_text((opaque or {}).get("id"))
        pattern = _STRICT_ID if self.dialect.strict_turns else self._format.call_id_pattern
        while not pattern.fullmatch(wire_id) or wire_id in self._call_ids:
            digest = hashlib.blake2s(dumps([call_id, wire_id])).digest()
            wire_id = base64.b32encode(digest)[:9].decode()
        self._call_ids.add(wire_id)
        return wire_id


def size_of(message: Message) -> int:
    """About how many bytes it adds to a request."""
    size = sum([len(each.data) for each in attachments_of(message)])
    for part in message.parts:
        if isinstance(part, ToolPart):
            size += len(part.output or part.error or "") + len(dumps(part.arguments))
        elif not isinstance(part, ImagePart):
            size += len(part.text)
    return size


def with_reminder(answer: Answer, reminder: str, mark: JsonObject) -> Answer:
    """Keeps a reminder with the answer that it led to. Claude refuses thinking whose history has changed since."""
    parts = list(answer.parts)
    index = next((index for index, part in enumerate(parts) if not isinstance(part, ReasoningPart)), None)
    if index is not None and reminder.strip():
        parts[index] = evolve(parts[index], opaque=(parts[index].opaque or {}) | mark | {"reminder": reminder})
    return evolve(answer, parts=tuple(parts))


def reminder_of(answer: Message) -> str | None:
    """As it was sent."""
    for part in answer.parts:
        if not isinstance(part, ImagePart) and part.opaque and (reminder := as_text(part.opaque.get("reminder"))):
            return marked(reminder)
    return None


def cache_key(session_id: str) -> str:
    """Session ids may name a customer, and may be longer than providers allow."""
    return hashlib.blake2s(session_id.encode(), digest_size=16).hexdigest()


def data_url(part: Attachment) -> str:
    return f"data:{part.media_type};base64,{part.data}"


def as_prose(file: FilePart) -> str:
    """A text file, where a protocol has no form for one."""
    return f"<file name={dumps(file.name).decode()}>\n{text_in(file)}\n</file>"


def marked(text: str) -> str:
    """Many chat templates take a system message only at the start, so later ones go as a user's text."""
    return f"<system-message>\n{text}\n</system-message>"


def result_text(call: ToolPart) -> str:
    text = {"succeeded": call.output, "failed": call.error}.get(call.status, TOOL_INTERRUPTED)
    return text if text and text.strip() else _NO_OUTPUT


def wire_name(call: ToolPart) -> str:
    """A model may call a tool by any name, and providers refuse a history with an odd one."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"
