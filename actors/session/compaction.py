"""Compaction: how large a request is, and what to keep of it. `summary.py` folds the rest into a summary.

A summary takes a bounded number of requests, and a request that cannot be made to fit fails with the name of its
largest piece.
"""

import base64
import math
import re
from collections.abc import Sequence
from typing import Literal, TypeAlias

import orjson

from tercet.actors.session.history import History
from tercet.actors.session.machine.folds.history import leaves_unanswered
from tercet.models.model import ToolSpec
from tercet.schema.attachments import PDF, text_in
from tercet.schema.messages import (
    Attachment,
    FilePart,
    ImagePart,
    Message,
    TextPart,
    ToolPart,
    attachments_of,
    is_prompt,
)

Cause: TypeAlias = Literal["size", "overflow", "demand"]
"""Tercet's own estimate, the provider's refusal, or a caller."""

BYTES_PER_TOKEN = 4
IMAGE_TOKENS = 1500
PAGE_TOKENS = 2500
BYTES_PER_PAGE = 100_000
MAX_ANSWER_TOKENS = 32_000
MAX_KEPT_TOKENS = 20_000
MIN_SUMMARY_TOKENS = 256
MAX_SUMMARY_TOKENS = 8_000


def usable_tokens(window: int) -> int:
    """What a request may take, leaving room for the answer."""
    return window - min(window // 5, MAX_ANSWER_TOKENS)


def _summary_reserve(window: int | None) -> int:
    return min((window or 0) // 16, MAX_SUMMARY_TOKENS)


class Sizes:
    """Estimates for one request. Bytes give a first guess, and the provider's last count corrects it."""

    def __init__(
        self, history: History, system: str, tools: Sequence[ToolSpec], counted_after_seq: int, window: int | None
    ) -> None:
        known, guessed = history.tokens, history.guessed_tokens
        for message in history.messages[len(known) :]:
            guessed.append(_guessed_tokens(message))
            known.append(_tokens(render(message)) + guessed[-1])
        self._messages, self._first, self._task = history.messages, int(bool(history.summary)), history.task
        self.each, self._most_beside = known, window or max(sum(known), 1000)
        self.system = _tokens(system)
        self.tools = sum(_tokens(f"{tool.name}{tool.description}{tool.parameters}") for tool in tools)
        self.guess = self.total = self.system + self.tools + sum(known)
        self.sure = text = self.guess - sum(guessed)
        """The total without the images and PDFs that the provider has yet to count."""
        for index in range(len(known) - 1, -1, -1):
            message = history.messages[index]
            if message.seq <= counted_after_seq:
                break
            if message.usage and message.usage.input_tokens and not message.usage.estimated_tokens:
                uncounted = sum(guessed[index:])
                self.sure = max(text, message.usage.input_tokens + sum(known[index:]) - uncounted)
                self.total = self.sure + uncounted
                break

    def largest(self) -> str:
        pieces = [(self.system, "the instructions and context"), (self.tools, "the tool definitions")]
        pieces += [(size, f"{m.role} message {m.id}") for size, m in zip(self.each, self._messages, strict=True)]
        size, name = max(pieces)
        return (
            f"The largest piece is {name}, at about {size:,} tokens: shorten it, lower max_output_tokens, "
            "or use a model with a larger window"
        )

    @property
    def least(self) -> int:
        """What no compaction can remove."""
        return self.system + self.tools + sum(self.each[self._first_needed() :])

    def split(self, window: int | None, cause: Cause) -> int:
        """How many messages to summarise.

        The latest prompt stays if it has no answer, and so do results that the model has yet to read. For the cause
        `size`, so do other prompts with no answer, if they fit. The rest stay up to a third of the room and, for the
        other causes, up to half of the history.
        """
        room, count = self._room(window), self._first_needed()
        if cause == "size":
            count = self._reach_back(count, self._first_unanswered(), room - _summary_reserve(window))
        most = min(room / 3, MAX_KEPT_TOKENS, room if cause == "size" else sum(self.each) / 2)
        further = self._reach_back(count, self._first, most)
        # Behind a large summary, half of the history can be all of the rest.
        return count if cause == "overflow" and further == self._first else further

    def summary_tokens(self, window: int | None, count: int) -> int:
        """The limit for a summary of `count` messages. However much the model writes, the window must not stay full."""
        left = max(self._room(window) - sum(self.each[count:]), _summary_reserve(window))
        return int(max(min(sum(self.each[:count]) // 2, left, MAX_SUMMARY_TOKENS), MIN_SUMMARY_TOKENS))

    def is_worth_compacting(self, window: int | None, cause: Cause, count: int) -> bool:
        gain = sum(self.each[self._first : count])
        cannot_be_sent = cause == "overflow" or self.total > (window or math.inf)
        # With nothing new to fold in, only a request that cannot be sent is worth a shorter summary.
        if not gain and not (cannot_be_sent and sum(self.each[:count]) > 1.25 * self.summary_tokens(window, count)):
            return False
        return not (
            window and cause == "size" and (self.least > window or (not cannot_be_sent and gain < window // 10))
        )

    def bytes_for_results(self, window: int) -> int:
        """What unread results may take, beside a summary and the prompts being worked on."""
        prompts = sum(self.each[self._first_unanswered() :]) + _tokens(self.task(window, len(self.each)))
        tokens = (self._room(window) - _summary_reserve(window) - prompts) * self.guess / max(self.total, 1)
        return int(max(tokens, 0) * BYTES_PER_TOKEN)

    def task(self, window: int | None, count: int) -> str:
        """The prompts among the first `count` messages that are still being worked on, as far as there is room."""
        messages, texts = self._messages, [self._task]
        for index, message in enumerate(messages):
            if message.role == "assistant" and not (message.error or _goes_on(message)):
                texts = []
            elif is_prompt(message) and index < count:
                texts.append(message.text)
        left, kept = min(self._room(window), max(self.guess, MAX_SUMMARY_TOKENS)) / 4, list[str]()
        for text in reversed(texts):
            if text and _tokens(text) <= left:
                kept.insert(0, text)
                left -= _tokens(text)
        return "\n\n".join(kept)

    def _room(self, window: int | None) -> float:
        return usable_tokens(window) - self.system - self.tools if window else math.inf

    def _first_unanswered(self) -> int:
        index = len(self._messages)
        while index > self._first and self._messages[index - 1].role != "assistant":
            index -= 1
        return index

    def _first_needed(self) -> int:
        """The user's latest prompt if it has no answer, even behind a recovery's continue; else that continue."""
        messages = self._messages
        prompts = [index for index in range(self._first_unanswered(), len(messages)) if messages[index].role == "user"]
        latest = max(prompts, key=lambda index: (not messages[index].synthetic, index), default=len(messages))
        answer = self._first_unanswered() - 1
        is_unread = answer >= self._first and _goes_on(messages[answer])
        # A call's own arguments, or a huge prompt that failed, may be what does not fit.
        return answer if is_unread and 2 * self._beside_results(answer, latest) <= self._most_beside else latest

    def _beside_results(self, answer: int, latest: int) -> int:
        calls = [part for part in self._messages[answer].parts if isinstance(part, ToolPart)]
        return sum(self.each[answer:latest]) - sum(_tokens(call.output or call.error or "") for call in calls)

    def _reach_back(self, count: int, earliest: int, tokens: float) -> int:
        """Lowers `count` for as long as the messages from there on fit `tokens`, as the provider counts them."""
        left = tokens * self.guess / max(self.total, 1) - sum(self.each[count:])
        while count > earliest and self.each[count - 1] <= left:
            count -= 1
            left -= self.each[count]
        return count


def _goes_on(answer: Message) -> bool:
    return leaves_unanswered(answer) and answer.error is None


def tokens_of(message: Message) -> int:
    return _tokens(render(message)) + _guessed_tokens(message)


def _guessed_tokens(message: Message) -> int:
    return sum(map(_unrendered_tokens, attachments_of(message)))


def render(message: Message) -> str:
    lines = []
    for part in message.parts:
        if isinstance(part, TextPart):
            lines.append(part.text)
        elif isinstance(part, ImagePart):
            lines.append("[an image]")
        elif isinstance(part, ToolPart):
            arguments = orjson.dumps(part.arguments).decode()
            lines.append(f"[called {part.name} {arguments}, which {part.status}]\n{part.output or part.error or ''}")
    lines += [_render_file(each) for each in attachments_of(message) if isinstance(each, FilePart)]
    return f"{message.role}: " + "\n".join(lines)


def _tokens(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN + 8


def _render_file(file: FilePart) -> str:
    return f"[the file {file.name}]" + ("" if file.media_type == PDF else f"\n{text_in(file)}")


def _unrendered_tokens(part: Attachment) -> int:
    """A provider reads each page of a PDF as text and as an image. A compressed one hides its pages."""
    if isinstance(part, ImagePart):
        return IMAGE_TOKENS
    if part.media_type != PDF:
        return 0
    content = base64.b64decode(part.data)
    return PAGE_TOKENS * (len(re.findall(rb"/Type\s*/Page\b", content)) or len(content) // BYTES_PER_PAGE + 1)
