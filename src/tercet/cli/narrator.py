"""Tells a session's log, and its live text, to a person."""

from collections.abc import Iterable, Iterator

import orjson

from tercet.actors.session.machine import answers
from tercet.cli.terminal import Span, Style, Writer, counted, one_line
from tercet.schema import codec, events
from tercet.schema.calls import has_failed
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Message, ReasoningPart, ToolPart, is_prompt, stands, text_of
from tercet.schema.updates import Delta
from tercet.schema.values import Event, PermissionRequest, WaitKind

FAILED_LINES = 6
_REPLIES = {"once": "approved{}", "always": "approved{}, from now on"}


def data_of(event: Event) -> events.EventData | None:
    """`None` for a type that only a newer server knows."""
    kind = events.EVENT_TYPES.get((event.type.removeprefix(events.PREFIX), 1))
    return None if kind is None else codec.load(event.data, kind)


def standing(logged: Iterable[Event]) -> list[Event]:
    """Without what was reverted. An admission stays, because its prompt may be promoted later."""
    kept: list[Event] = []
    for event in logged:
        if event.type == "session.reverted":
            cut = event.data["from_seq"]
            kept = [each for each in kept if each.seq < cut or each.type == "session.prompt.admitted"]
        kept.append(event)
    return kept


class Narrator:
    """The model's text goes to `answers` and all else to `notes`, which may be the same writer.

    With no `answers`, nothing streams and final answers are left to the caller. `dialogue` adds prompts and how the
    work ended. `full` adds reasoning, and shows arguments and outputs uncut.
    """

    def __init__(self, answers: Writer | None, notes: Writer, *, dialogue: bool = False, full: bool = False) -> None:
        self._answers, self._notes, self._dialogue, self._full = answers, notes, dialogue, full
        self._tools: dict[str, str] = {}
        self._inputs: dict[str, events.PromptAdmitted] = {}
        self._shown = self._thought = ""

    def tell(self, item: Event | Delta) -> None:
        if isinstance(item, Delta):
            self._stream(item)
            return
        data = data_of(item)
        self.remember(data)
        match data:
            case events.StepEnded() | events.StepFailed() | events.StepInterrupted():
                self._end_step(data)
            case events.AnswerAccepted():
                if self._answers is not None:
                    self.end_line()
                    self._answers.json(orjson.dumps(data.value).decode())
            case events.CallEnded(error=None) if self._answers is not None and not self._full:
                self.end_line()
                if isinstance(data.value, str):
                    self._answers.line(data.value)
                else:
                    self._answers.json(orjson.dumps(data.value).decode())
            case events.ToolParked(kind="child") if data.total > 1:
                self._note("yellow", "…", self._tool(data.call_id), f"runs {data.name} for {data.total:,} items")
            case events.ToolCalled(answers_with=str()) | events.ToolSucceeded(output=answers.ACCEPTED):
                pass
            case events.RetryScheduled():
                self._note("yellow", "↻", f"retry {data.attempt} in {data.delay_seconds:.1f} s", data.error.message)
            case events.StepDelayed(until=str()):
                self._note("yellow", "…", "waits for the model's rate limit", f"until {data.until}")
            case events.StepRecovered():
                self._note("yellow", "↻", "recovered after a crash", "")
            case events.ToolRetried():
                self._note("yellow", "↻", self._tool(data.call_id), "is idempotent, so it runs again after a crash")
            case events.CompactionFailed() if data.error.type != "interrupted":
                self._note("yellow", "!", "not compacted", data.error.message)
            case events.StatusChanged(status="waiting") if data.error is not None:
                self._note("yellow", "!", "waiting", data.error.message)
            case events.ContentWithheld():
                self._note("yellow", "!", "the model is not sent all of the history", data.reason)
            case events.CompactionEnded():
                self._note("dim", "≡", "compacted", "the model now sees a summary of the earlier messages")
            case events.ToolCalled():
                self._note("cyan", "→", data.name, "" if self._full else _summary(data.arguments))
                for line in exact_arguments(data.arguments) if self._full else ():
                    self._notes.line((f"    {line}", "dim"))
            case events.ToolSucceeded() if has_failed(data.output):
                status, output = data.output.rpartition("\n")[::-2]
                self._result("red", "✗", data.call_id, f"{status} {output}".strip(), FAILED_LINES)
            case events.ToolSucceeded() if self._tool(data.call_id) == "shell" and not self._full:
                # A command's verdict, such as `12 passed`, comes last.
                *earlier, last = data.output.strip().split("\n")
                suffix = f" (after {counted(len(earlier), 'line')})" if earlier else ""
                self._note("green", "✓", self._tools.pop(data.call_id), last, suffix)
            case events.ToolSucceeded():
                self._result("green", "✓", data.call_id, data.output)
            case events.ToolFailed():
                unknown = "; it may have taken effect" if data.unknown else ""
                self._result("red", "✗", data.call_id, (data.detail or data.error) + unknown)
            case events.PermissionReplied() if data.reply in _REPLIES:
                by = f" by {data.by}" if data.by else ""
                corrected = "" if data.arguments is None else f", as {_summary(data.arguments)}"
                self._note("green", "·", self._tool(data.call_id), _REPLIES[data.reply].format(by) + corrected)
            case events.ToolStepStarted():
                self._note("dim", "·", self._tool(data.call_id), f"step {data.name}")
            case events.StopRequested():
                self._note("yellow", "…", "stopping", "once the calls that cannot be cut off have ended")
            case events.ToolParked():
                self._note("yellow", "…", self._tool(data.call_id), describe_wait(data.kind, data.name, data.until))
            case _ if self._dialogue:
                self._tell_dialogue(data)

    @property
    def streams(self) -> bool:
        return self._answers is not None

    def remember(self, data: events.EventData | None) -> None:
        """Learns what later events refer to by id."""
        if isinstance(data, events.ToolCalled):
            self._tools[data.call_id] = data.name
        elif isinstance(data, events.PromptAdmitted) and self._dialogue:
            self._inputs[data.id] = data

    def end_line(self) -> None:
        for writer in (self._answers, self._notes):
            if writer is not None:
                writer.end_line()

    def _tell_dialogue(self, data: events.EventData | None) -> None:
        match data:
            case events.PromptPromoted() if (prompt := self._inputs.pop(data.id, None)) and not prompt.synthetic:
                self._notes.line()
                self._show_prompt(prompt.id, prompt.text)
                if prompt.images:
                    self._notes.line((f"  with {counted(len(prompt.images), 'image')}", "dim"))
                for file in prompt.files:
                    self._notes.line((f"  with {one_line(file.name or file.media_type, 200)}", "dim"))
                self._notes.line()
            case events.MessageCopied():
                self._show_copy(data.message)
            case events.Reverted():
                self._note("dim", "↶", "reverted", f"to before {data.before}")
            case events.PromptCancelled():
                self._inputs.pop(data.id, None)
            case events.StatusChanged(stopped="interrupted"):
                self._note("yellow", "■", "interrupted", "")
            case events.StatusChanged() if data.error is not None:
                self.end_line()
                self._notes.line(("✗ failed", "red"), "  ", one_line(data.error.message, 2000))
            case events.Updated() if data.model or data.agent:
                self._note("dim", "·", "now using", " and ".join(filter(None, (data.agent, data.model))))

    def _show_prompt(self, id: str, text: str) -> None:
        self._notes.line((id, "dim"))
        self._notes.line(("> ", "cyan"), (text.strip().replace("\n", "\n  "), "bold"))

    def _show_copy(self, message: Message) -> None:
        if is_prompt(message):
            self._notes.line()
            self._show_prompt(message.id, message.text)
            self._notes.line()
        elif message.role == "assistant":
            if message.text:
                self._notes.line(message.text)
            for call in (part for part in message.parts if isinstance(part, ToolPart)):
                self._note("cyan", "→", call.name, _summary(call.arguments))

    def _stream(self, delta: Delta) -> None:
        """After a dropped delta the rest waits for the step's end, which holds the whole text."""
        seen = len(self._shown if delta.kind == "text" else self._thought)
        if delta.offset > seen or not (text := delta.text[seen - delta.offset :]):
            return
        if delta.kind == "text":
            if not self._shown:
                self._notes.end_line()
            self._shown += text
            if self._answers is not None:
                self._answers.write(text)
        elif self._answers is not None and self._notes.is_terminal and not self._shown:
            self._thought += text
            self._notes.write((text, "dim"))

    def _end_step(self, data: events.StepEnded | events.StepFailed | events.StepInterrupted) -> None:
        shown, self._shown, self._thought = self._shown, "", ""
        lost = isinstance(data, events.StepInterrupted) and data.error.type == "unknown"
        text = "" if lost else text_of(data.parts)
        for part in data.parts if self._full else ():
            if isinstance(part, ReasoningPart) and part.text.strip():
                self._notes.line((part.text.strip(), "dim"))
        if self._answers is None:
            if isinstance(data, events.StepEnded) and not data.final and text.strip():
                self._notes.line(text.strip())
        elif text.strip():
            if not shown:
                self._notes.end_line()
            if text.startswith(shown):
                self._answers.write(text[len(shown) :])
            elif isinstance(data, events.StepEnded) and text.strip() != shown.strip():
                self._answers.line(text)
        self.end_line()
        if isinstance(data, events.StepEnded):
            if data.finish == "length":
                self._note("yellow", "!", "cut off", "the model reached its limit of output tokens")
            elif data.finish == "content_filter":
                self._note("yellow", "!", "filtered", "the provider's content filter stopped the answer")
            elif data.final and not text.strip():
                self._note("yellow", "!", "no answer", "the model ended its turn without any text")
        elif not stands(data.error.type) and self._answers is not None and (shown or text).strip():
            self._note("yellow", "!", "unfinished", "the text above is discarded")

    def _result(self, style: Style, mark: str, call_id: str, output: str, last_lines: int = 0) -> None:
        name, output = self._tools.pop(call_id, "tool"), output.strip()
        if self._full:
            self._note(style, mark, name, "")
            self._notes.line(("    " + output.replace("\n", "\n    "), "dim"))
            return
        first, _, rest = output.partition("\n")
        more = rest.count("\n") + 1
        self._note(style, mark, name, first, f" (+{counted(more, 'line')})" if rest else "")
        for line in rest.split("\n")[-last_lines:] if rest and last_lines else ():
            indent = " " * min(len(line) - len(line.lstrip()), 80)
            self._notes.line((f"    {indent}{one_line(line, 300)}", "dim"))

    def _tool(self, call_id: str) -> str:
        return self._tools.get(call_id, "tool")

    def _note(self, style: Style, mark: str, subject: str, detail: str, suffix: str = "") -> None:
        self.end_line()
        head = f"{mark} {one_line(subject, 80)}"
        room = max(self._notes.columns - len(head) - len(suffix) - 3, 40) if self._notes.is_terminal else 300
        tail: list[Span] = ["  ", (one_line(detail, room) + suffix, "dim")] if detail else []
        self._notes.line((head, style), *tail)


def describe_wait(kind: WaitKind, name: str | None, until: str | None) -> str:
    words = {
        "approval": "needs approval",
        "signal": f"waits for the signal {name!r}",
        "time": "sleeps",
        "child": f"waits for {name}, in a child",
        "unknown": "has an unknown outcome, which someone must settle",
        "code": "does not fit this version of its code",
    }
    return words[kind] + (f" until {until[:19]}Z" if until else "")


def show_request(writer: Writer, request: PermissionRequest) -> None:
    writer.line((f"? {one_line(request.tool, 200)} needs approval", "yellow"), (f"  {request.id}", "dim"))
    if request.repeats:
        writer.line(("  It repeats a call whose outcome is unknown, under the same idempotency key.", "yellow"))
    for line in exact_arguments(request.arguments):
        writer.line(f"    {line}")


def exact_arguments(arguments: JsonObject) -> Iterator[str]:
    """Each value as JSON, uncut, with nothing invisible. Text of several lines gets a quoted piece for each."""
    for name, value in arguments.items():
        label = name if name.isidentifier() and name.isascii() else _literal(name)
        if isinstance(value, str) and "\n" in value.rstrip("\n"):
            yield f"{label}:"
            *whole, last = value.split("\n")
            yield from ("  " + _literal(line + "\n") for line in whole)
            if last:
                yield "  " + _literal(last)
        else:
            yield f"{label}: {_literal(value)}"


def _literal(value: Json) -> str:
    return spelled_out(orjson.dumps(value).decode())


def spelled_out(text: str) -> str:
    """With nothing invisible but tabs."""
    return (
        text
        if text.isprintable()
        else "".join(each if each.isprintable() or each == "\t" else ascii(each)[1:-1] for each in text)
    )


def _summary(arguments: JsonObject) -> str:
    return " ".join(f"{name}={orjson.dumps(value).decode()[:300]}" for name, value in arguments.items())
