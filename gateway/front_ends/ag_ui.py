"""AG-UI, which CopilotKit speaks. A run is a turn, or the part of one between two interrupts."""

import base64
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Literal

import msgspec
import orjson
from attrs import evolve

from tercet.gateway.front_ends.answers import DENIED, TOO_LATE
from tercet.gateway.front_ends.chats import PAGE_CONTEXT, Chat, Offer, Send, UserMessage, from_data_url, parse
from tercet.gateway.front_ends.following import CallEnd, Renderer
from tercet.gateway.front_ends.pauses import Blocked, Pause, question_of
from tercet.gateway.front_ends.turns import Turn, latest_turn, shown_messages
from tercet.schema.attachments import attachment
from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, FilePart, Message, ToolPart
from tercet.schema.updates import DeltaKind
from tercet.schema.values import Event, Outcome

MAX_ANSWERS = 1000
HEADERS: dict[str, str] = {}
LAST_LINE = b""
_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}, "editedArgs": {"type": "object"}},
    "required": ["approved"],
}


class Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str = ""


class Content(msgspec.Struct):
    type: str
    text: str = ""
    source: Source | None = None


class Call(msgspec.Struct):
    id: str


class UiMessage(msgspec.Struct, rename="camel"):
    id: str
    role: str
    content: Any = None
    tool_calls: list[Call] | None = None
    tool_call_id: str = ""
    error: str | None = None


class Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class Decision(msgspec.Struct, rename="camel"):
    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None


class Context(msgspec.Struct):
    description: str
    value: Any


class Body(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] | None = None
    context: list[Context] | None = None
    forwarded_props: Any = None
    resume: list[Resume] | None = None


class Stream(Renderer):
    """`_messages` are those that the client has, since only a snapshot of all of them can take one back."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._messages, self._is_stale, self._is_late = chat, list[JsonObject](), False, False
        self._pieces: dict[DeltaKind, list[str]] = {}
        self._turn: Turn | None = None
        self._open: dict[DeltaKind, JsonObject] = {}
        self._step, self._unsettled = "", set[str]()

    async def submit(self, body: Body) -> None:
        """Does what a request asks. Of its messages, only those since the last answer count."""
        self._run, self._messages = {"threadId": body.thread_id, "runId": body.run_id}, body.messages
        given = [parse(each, UiMessage, f"$.messages[{index}]") for index, each in enumerate(body.messages)]
        for index, each in enumerate(body.resume or ()):
            if each.interrupt_id.startswith("per_") and each.status == "resolved":
                each.payload = parse(each.payload, Decision, f"$.resume[{index}].payload")
        start = max((index + 1 for index, each in enumerate(given) if each.role == "assistant"), default=0)
        results = [each for each in given[start:] if each.role == "tool" and each.id != _result_id(each.tool_call_id)]
        start = max((index + 1 for index, each in enumerate(given) if each.role in ("assistant", "tool")), default=0)
        new = [
            (each.id, partial(_said, each, f"$.messages[{index}].content"))
            for index, each in enumerate(given[start:], start)
            if each.role == "user"
        ]
        now = await self._chat.session.get() if await self._chat.exists() else None
        if now is not None:
            await self._take_answers(body.resume or (), results, is_new_turn=bool(new))
        if new:
            may_redo = not (body.resume or (now is not None and now.status in ("running", "waiting")))
            said = _with_page(new[-1][1](), body)
            self._turn = await self._chat.say(said, new[:-1], lambda *found: may_redo and _is_redo(body, *found))
        elif now is not None and (turn := await latest_turn(self._chat.session)):
            await self._go_on(turn, given)

    async def run(self, send: Send, offer: Offer) -> None:
        self._send, self._offer = send, offer
        await send({"type": "RUN_STARTED", **self._run})
        if self._is_stale:
            await send({"type": "MESSAGES_SNAPSHOT", "messages": self._messages})
        if self._is_late:
            await self.note(f"{self._run['runId']}.late", TOO_LATE)
        end = await self._chat.follow(self._turn, self) if self._turn else Outcome("completed")
        if isinstance(end, Pause):
            await send({"type": "RUN_FINISHED", **self._run, "outcome": _interrupted_by(end)})
        elif isinstance(end, Blocked):
            await send(self.failure("waiting", end.message))
        elif end.error is not None:
            await send(self.failure(end.error.type, end.error.message))
        else:
            outcome = {"type": "success" if end.status == "completed" else "cancelled"}
            result = {} if end.value is None else {"result": end.value}
            await send({"type": "RUN_FINISHED", **self._run, "outcome": outcome, **result})

    @staticmethod
    def failure(kind: str, message: str) -> JsonObject:
        return {"type": "RUN_ERROR", "message": message, "code": kind}

    async def step_began(self, id: str) -> None:
        self._step = id

    async def wrote(self, id: str, kind: DeltaKind, text: str) -> None:
        family, role = ("TEXT_MESSAGE", "assistant") if kind == "text" else ("REASONING_MESSAGE", "reasoning")
        if kind not in self._open:
            self._open[kind] = self._message(id if kind == "text" else f"{id}.reasoning", role)
            if kind == "reasoning":
                await self._send({"type": "REASONING_START", "messageId": self._open[kind]["id"]})
            await self._send({"type": f"{family}_START", "messageId": self._open[kind]["id"], "role": role})
        self._pieces.setdefault(kind, []).append(text)
        await self._send({"type": f"{family}_CONTENT", "messageId": self._open[kind]["id"], "delta": text})

    def wrote_more(self, kind: DeltaKind, text: str) -> bool:
        name = "TEXT_MESSAGE_CONTENT" if kind == "text" else "REASONING_MESSAGE_CONTENT"
        if kind in self._pieces and self._offer({"type": name, "messageId": self._open[kind]["id"], "delta": text}):
            self._pieces[kind].append(text)
            return True
        return False

    async def step_ended(self, id: str) -> None:
        while self._open:
            kind, message = self._open.popitem()
            message["content"] += "".join(self._pieces.pop(kind, ()))
            for name in ("TEXT_MESSAGE_END",) if kind == "text" else ("REASONING_MESSAGE_END", "REASONING_END"):
                await self._send({"type": name, "messageId": message["id"]})

    async def step_undone(self, id: str) -> None:
        if self._open:
            await self.step_ended(id)
            self._keep_only([each for each in self._messages if each["id"] not in (id, f"{id}.reasoning")])
            await self._send({"type": "MESSAGES_SNAPSHOT", "messages": self._messages})

    async def called(self, event: Event) -> None:
        data, call = event.data, {"toolCallId": event.data["call_id"]}
        made = _call(data["call_id"], data["name"], data["arguments"])
        self._message(self._step, "assistant").setdefault("toolCalls", []).append(made)
        self._unsettled.add(data["call_id"])
        await self._send(
            {"type": "TOOL_CALL_START", **call, "toolCallName": data["name"], "parentMessageId": self._step}
        )
        await self._send({"type": "TOOL_CALL_ARGS", **call, "delta": made["function"]["arguments"]})
        await self._send({"type": "TOOL_CALL_END", **call})

    async def settled(self, event: Event, ending: CallEnd) -> None:
        if (id := event.data["call_id"]) in self._unsettled:
            self._messages.append(result := _result(id, event.data.get("output"), event.data.get("error")))
            fields = {"messageId": result["id"], "toolCallId": id, "content": result["content"], "role": "tool"}
            await self._send({"type": "TOOL_CALL_RESULT", **fields})

    def _message(self, id: str, role: str) -> JsonObject:
        if not (found := [each for each in self._messages[-300:] if each["id"] == id]):
            self._messages += (found := [{"id": id, "role": role, "content": ""}])
        return found[0]

    def _keep_only(self, kept: list[JsonObject]) -> None:
        """A client keeps all its reasoning through a snapshot that has none, so then an empty one stays."""
        thoughts = [each for each in self._messages if each["role"] == "reasoning"]
        if thoughts and not any(each["role"] == "reasoning" for each in kept):
            kept = [*kept, thoughts[0] | {"content": ""}]
        self._messages = kept

    async def _take_answers(self, resume: Sequence[Resume], results: Sequence[UiMessage], *, is_new_turn: bool) -> None:
        if len(resume) + len(results) > MAX_ANSWERS:
            raise LimitExceeded(f"a run may bring at most {MAX_ANSWERS:,} answers and results")
        answers = self._chat.answers
        for each in results:
            counts = await answers.give(
                each.tool_call_id, each.content if each.error is None else f"Error: {each.error}"
            )
            # A page sends the results of a turn that failed again, with each new message.
            self._is_late |= not (counts or is_new_turn)
        for entry in resume:
            is_resolved = entry.status == "resolved"
            if not entry.interrupt_id.startswith("per_"):
                counts = await answers.give(entry.interrupt_id, entry.payload if is_resolved else DENIED)
            elif is_resolved:
                counts = await answers.approve(entry.interrupt_id, *msgspec.structs.astuple(entry.payload))
            else:
                counts = await answers.approve(entry.interrupt_id, False, None)
            self._is_late |= is_resolved and not counts

    async def _go_on(self, turn: Turn, given: Sequence[UiMessage]) -> None:
        """From what the client has: its last call, or else its last prompt. One that has nothing gets the history."""
        known = {call.id for each in given for call in each.tool_calls or ()}
        self._turn, self._unsettled = turn.after_calls(known), known - {each.tool_call_id for each in given}
        if given:
            whole = [
                index
                for index, each in enumerate(given)
                if each.role not in ("assistant", "reasoning") or each.tool_calls
            ]
            end = max(whole, default=-1) + 1
            self._is_stale = end < len(given)
            self._keep_only(self._messages[:end])
            return
        async with aclosing(shown_messages(self._chat.session)) as history:
            self._messages = [shown async for each in history if each.seq <= turn.after for shown in _shown(each)]
        self._is_stale = bool(self._messages)


def _is_redo(body: Body, turn: Turn, stored: Message) -> bool:
    """The protocol cannot tell a retry from a wish for a new answer. Calls are taken back only if the page says so."""
    if (stored.metadata or {}).get("ag_ui_run") == body.run_id:
        return False
    is_asked_for = isinstance(body.forwarded_props, dict) and body.forwarded_props.get("regenerate") is True
    return is_asked_for or not turn.calls


def _interrupted_by(pause: Pause) -> JsonObject:
    """A tool of the page's own is no interrupt: the page runs it, and starts a run with its result."""
    interrupts: list[JsonObject] = [
        {"id": each.id, "reason": "tool_call", "message": f"Allow {each.tool}?", "toolCallId": each.call_id}
        | {"responseSchema": _APPROVAL, "metadata": {"tool": each.tool, "arguments": each.arguments}}
        for each in pause.requests
    ]
    for wait in pause.questions:
        if wait.name != wait.call_id:
            asked = question_of(wait)
            interrupts.append(
                {"id": wait.call_id, "reason": "input_required", "message": asked, "toolCallId": wait.call_id}
            )
    if interrupts:
        return {"type": "interrupt", "interrupts": interrupts}
    return {"type": "success", "pendingToolCallIds": [wait.call_id for wait in pause.questions]}


def _said(message: UiMessage, place: str) -> UserMessage:
    given = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    texts, attached = list[str](), list[Attachment]()
    for index, part in enumerate(parse(given, list[Content], place)):
        if part.type == "text":
            texts.append(part.text)
        elif part.source is None:
            raise InvalidParams(f"the body is not valid: `{place}[{index}].source` is missing")
        elif part.source.type == "data":
            attached.append(attachment(part.source.mime_type.lower(), part.source.value, ""))
        else:
            attached.append(from_data_url(part.source.value, "", f"`{place}[{index}].source.value`"))
    return UserMessage(message.id, texts, attached)


def _with_page(said: UserMessage, body: Body) -> UserMessage:
    attached = list(said.attached)
    if context := "\n\n".join(f"{each.description}:\n{each.value}" for each in body.context or ()):
        attached.append(FilePart("text/plain", base64.b64encode(context.encode()).decode(), PAGE_CONTEXT))
    return evolve(said, attached=attached, tools=body.tools or (), metadata={"ag_ui_run": body.run_id})


def _shown(message: Message) -> list[JsonObject]:
    calls = [part for part in message.parts if isinstance(part, ToolPart)]
    made = {"toolCalls": [_call(each.id, each.name, each.arguments) for each in calls]} if calls else {}
    results = [_result(each.id, each.output, each.error) for each in calls]
    return [{"id": message.id, "role": message.role, "content": message.text, **made}, *results]


def _call(id: str, name: str, arguments: JsonObject) -> JsonObject:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": orjson.dumps(arguments).decode()}}


def _result_id(call_id: str) -> str:
    return f"{call_id}.result"


def _result(call_id: str, output: str | None, error: str | None) -> JsonObject:
    return {"id": _result_id(call_id), "role": "tool", "toolCallId": call_id, "content": output or error or ""}
