"""AG-UI, which CopilotKit speaks. A run is a turn, or the part of one between two interrupts."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import orjson

from tercet.gateway.front_ends.chats import DENIED, Chat, Said, Send, from_data_url, parse
from tercet.gateway.front_ends.turns import Ending, Pause, Teller, Turn, latest_turn, question_of, transcript
from tercet.schema.attachments import attachment
from tercet.schema.errors import InvalidParams
from tercet.schema.json import Json, JsonObject
from tercet.schema.messages import Attachment, FilePart, Message, ToolPart
from tercet.schema.values import DeltaKind, Event, Outcome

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


class Stream(Teller):
    """`_messages` are those that the client has, since only a snapshot of all of them can take one back."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._messages, self._is_stale = chat, list[JsonObject](), False
        self._turn: Turn | None = None
        self._open: dict[DeltaKind, JsonObject] = {}
        self._step, self._unsettled = "", set[str]()

    async def submit(self, body: Body) -> None:
        """Does what a request asks. Of its messages, only a last one of the user's, and tools' results, count."""
        self._run, self._messages = {"threadId": body.thread_id, "runId": body.run_id}, body.messages
        given = [parse(each, UiMessage, f"$.messages[{index}]") for index, each in enumerate(body.messages)]
        for index, each in enumerate(body.resume or ()):
            if each.interrupt_id.startswith("per_") and each.status == "resolved":
                each.payload = parse(each.payload, Decision, f"$.resume[{index}].payload")
        spoken = [each for each in given if each.role in ("user", "assistant", "tool")]
        turn = await latest_turn(self._chat.session) if await self._chat.exists() else None
        if turn is not None:
            await self._take_answers(body.resume or (), given)
        if spoken and spoken[-1].role == "user":
            is_at_work = turn is not None and (await self._chat.session.get()).status in ("running", "waiting")
            said = _said(spoken[-1], body, f"$.messages[{given.index(spoken[-1])}].content")
            self._turn = await self._chat.say(
                said, lambda *found: not (is_at_work or body.resume) and _is_redo(body, *found)
            )
        elif turn is not None:
            await self._go_on(turn, given)

    async def run(self, send: Send) -> None:
        self._send = send
        await send({"type": "RUN_STARTED", **self._run})
        if self._is_stale:
            await send({"type": "MESSAGES_SNAPSHOT", "messages": self._messages})
        end = await self._chat.tell(self._turn, self) if self._turn else Outcome("completed")
        if isinstance(end, Pause):
            await send({"type": "RUN_FINISHED", **self._run, "outcome": _interrupted_by(end)})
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
        self._open[kind]["content"] += text
        await self._send({"type": f"{family}_CONTENT", "messageId": self._open[kind]["id"], "delta": text})

    async def step_ended(self, id: str) -> None:
        while self._open:
            kind, message = self._open.popitem()
            for name in ("TEXT_MESSAGE_END",) if kind == "text" else ("REASONING_MESSAGE_END", "REASONING_END"):
                await self._send({"type": name, "messageId": message["id"]})

    async def step_undone(self, id: str) -> None:
        if self._open:
            await self.step_ended(id)
            self._messages = [each for each in self._messages if each["id"] not in (id, f"{id}.reasoning")]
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

    async def settled(self, event: Event, ending: Ending) -> None:
        if (id := event.data["call_id"]) in self._unsettled:
            self._messages.append(result := _result(id, event.data.get("output"), event.data.get("error")))
            fields = {"messageId": result["id"], "toolCallId": id, "content": result["content"], "role": "tool"}
            await self._send({"type": "TOOL_CALL_RESULT", **fields})

    def _message(self, id: str, role: str) -> JsonObject:
        if not (found := [each for each in self._messages[-300:] if each["id"] == id]):
            self._messages += (found := [{"id": id, "role": role, "content": ""}])
        return found[0]

    async def _take_answers(self, resume: Sequence[Resume], given: Sequence[UiMessage]) -> None:
        values: dict[str, Json] = {}
        for each in given:
            if each.role == "tool":
                values[each.tool_call_id] = each.content if each.error is None else f"Error: {each.error}"
        for entry in resume:
            if not entry.interrupt_id.startswith("per_"):
                values[entry.interrupt_id] = entry.payload if entry.status == "resolved" else DENIED
            elif entry.status == "resolved":
                await self._chat.approve(entry.interrupt_id, *msgspec.structs.astuple(entry.payload))
            else:
                await self._chat.approve(entry.interrupt_id, False, None)
        await self._chat.answer(values)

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
            self._messages = self._messages[: max(whole, default=-1) + 1]
        else:
            history = [each for each in await transcript(self._chat.session) if each.seq <= turn.after]
            self._messages = [shown for each in history for shown in _shown(each)]
        self._is_stale = len(self._messages) != len(given)


def _is_redo(body: Body, stored: Message, later: Sequence[Message]) -> bool:
    """The protocol cannot tell a retry from a wish for a new answer. No call is made again unless the page says so."""
    if (stored.metadata or {}).get("ag_ui_run") == body.run_id:
        return False
    is_asked_for = isinstance(body.forwarded_props, dict) and body.forwarded_props.get("regenerate") is True
    return is_asked_for or not any(isinstance(part, ToolPart) for each in later for part in each.parts)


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


def _said(message: UiMessage, body: Body, place: str) -> Said:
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
    if context := "\n\n".join(f"{each.description}:\n{each.value}" for each in body.context or ()):
        attached.append(FilePart("text/plain", base64.b64encode(context.encode()).decode(), "page-context.txt"))
    return Said(message.id, texts, attached, body.tools or (), {"ag_ui_run": body.run_id})


def _shown(message: Message) -> list[JsonObject]:
    calls = [part for part in message.parts if isinstance(part, ToolPart)]
    made = {"toolCalls": [_call(each.id, each.name, each.arguments) for each in calls]} if calls else {}
    results = [_result(each.id, each.output, each.error) for each in calls]
    return [{"id": message.id, "role": message.role, "content": message.text, **made}, *results]


def _call(id: str, name: str, arguments: JsonObject) -> JsonObject:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": orjson.dumps(arguments).decode()}}


def _result(call_id: str, output: str | None, error: str | None) -> JsonObject:
    return {"id": f"{call_id}.result", "role": "tool", "toolCallId": call_id, "content": output or error or ""}
