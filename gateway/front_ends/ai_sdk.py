"""The AI SDK's UI message stream, which `useChat` and assistant-ui read. A turn is one assistant message."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import msgspec

from tercet.gateway.front_ends.chats import Chat, Said, Send, from_data_url, parse
from tercet.gateway.front_ends.turns import Ending, Pause, Teller, Turn, latest_turn, transcript
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.errors import InvalidParams, NotFound
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, FilePart, ImagePart, Message, ToolPart
from tercet.schema.values import DeltaKind, Event

HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
LAST_LINE = b"data: [DONE]\n\n"
REPLAY_SECONDS = 600
"""A client whose connection broke may come back after its turn has ended."""
_FINISHES = {"length": "length", "content_filter": "content-filter"}


class Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str | None = None
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    approval: Approval | None = None
    output: Any = None
    error_text: str = ""


class UiMessage(msgspec.Struct):
    id: str
    role: Literal["user", "assistant"]
    parts: list[Part]


class Body(msgspec.Struct, rename="camel"):
    """`message` is what the SDK's guide has a page send, to spare it sending all."""

    id: str
    messages: list[Any] = []
    message: Any = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"


class Stream(Teller):
    def __init__(self, chat: Chat) -> None:
        self._chat, self._first = chat, list[JsonObject]()
        self._turn: Turn | None = None
        self._open: dict[DeltaKind, str] = {}
        self._calls, self._is_in_step = set[str](), False

    async def submit(self, body: Body) -> None:
        """Does what a request asks. Only its last message is read."""
        if body.message is None and not body.messages:
            raise InvalidParams("the body is not valid: `$.messages` is missing or empty")
        place = "$.message" if body.message is not None else f"$.messages[{len(body.messages) - 1}]"
        last = parse(body.messages[-1] if body.message is None else body.message, UiMessage, place)
        if last.role == "user":
            is_redo = body.trigger == "regenerate-message"
            self._turn = await self._chat.say(_said(last, place), lambda stored, later: is_redo)
            self._first = [{"type": "start", "messageId": _answer_id(self._turn.input_id)}]
        else:
            await self._go_on([part for part in last.parts if part.tool_call_id])

    async def resume(self) -> bool:
        """Returns whether there is a message to replay."""
        if not await self._chat.exists():
            return False
        now = await self._chat.session.get()
        is_recent = datetime.now(UTC) - datetime.fromisoformat(now.updated_at) < timedelta(seconds=REPLAY_SECONDS)
        self._turn = (
            await latest_turn(self._chat.session) if is_recent or now.status in ("running", "waiting") else None
        )
        self._first = [{"type": "start", "messageId": _answer_id(self._turn.input_id)}] if self._turn else []
        return self._turn is not None

    async def run(self, send: Send) -> None:
        self._send = send
        for chunk in self._first:
            await send(chunk)
        assert self._turn is not None
        end = await self._chat.tell(self._turn, self)
        if isinstance(end, Pause):
            await self._ask(end)
        await self._leave_step()
        if isinstance(end, Pause):
            await send({"type": "finish", "finishReason": "tool-calls"})
        elif end.error is not None:
            await send(self.failure(end.error.type, end.error.message))
        else:
            reason = _FINISHES.get(end.reason or "", "stop") if end.status == "completed" else "other"
            await send({"type": "finish", "finishReason": reason})

    @staticmethod
    def failure(kind: str, message: str) -> JsonObject:
        return {"type": "error", "errorText": message}

    async def step_began(self, id: str) -> None:
        await self._leave_step()
        self._is_in_step = True
        await self._send({"type": "start-step"})

    async def wrote(self, id: str, kind: DeltaKind, text: str) -> None:
        if kind == "text" and (thought := self._open.pop("reasoning", None)):
            await self._send({"type": "reasoning-end", "id": thought})
        if kind not in self._open:
            self._open[kind] = f"{id}.{kind}"
            await self._send({"type": f"{kind}-start", "id": self._open[kind]})
        await self._send({"type": f"{kind}-delta", "id": self._open[kind], "delta": text})

    async def step_ended(self, id: str) -> None:
        while self._open:
            kind, part_id = self._open.popitem()
            await self._send({"type": f"{kind}-end", "id": part_id})

    async def step_undone(self, id: str) -> None:
        self._open.clear()
        await self._send({"type": "reset-step"})

    async def called(self, event: Event) -> None:
        await self._show_call(event.data["call_id"], event.data["name"], event.data["arguments"], is_ours=True)

    async def settled(self, event: Event, ending: Ending) -> None:
        data, call = event.data, {"toolCallId": event.data["call_id"]}
        if data["call_id"] not in self._calls:
            return
        if ending == "rejected":
            await self._send({"type": "tool-output-denied", **call})
        elif ending == "failed":
            await self._send(
                {"type": "tool-output-error", **call, "errorText": data["error"], "providerExecuted": True}
            )
        else:
            await self._send(
                {"type": "tool-output-available", **call, "output": data["output"], "providerExecuted": True}
            )
        for file in data.get("files", ()):
            url = f"data:{file['media_type']};base64,{file['data']}"
            await self._send({"type": "file", "mediaType": file["media_type"], "url": url})

    async def _go_on(self, calls: Sequence[Part]) -> None:
        if (turn := await latest_turn(self._chat.session)) is None:
            raise NotFound("this chat has no turn to go on with: send a user's message")
        self._calls = {part.tool_call_id for part in calls}
        self._turn, self._first = turn.after_calls(self._calls), [{"type": "start"}]
        own = {event.data.get("call_id") for event in turn.events}
        for part in calls:
            if part.state == "approval-responded" and part.approval and part.approval.approved is not None:
                await self._chat.approve(part.approval.id, part.approval.approved, part.approval.reason)
                if part.tool_call_id not in own:  # A child's, whose result stays with the child.
                    kind = "tool-output-available" if part.approval.approved else "tool-output-denied"
                    self._first.append({"type": kind, "toolCallId": part.tool_call_id, "output": "Approved."})
        given = [part for part in calls if part.state in ("output-available", "output-error")]
        await self._chat.answer(
            {each.tool_call_id: f"Error: {each.error_text}" if each.error_text else each.output for each in given}
        )

    async def _ask(self, pause: Pause) -> None:
        for request in pause.requests:
            if request.call_id not in self._calls:
                await self._show_call(request.call_id, request.tool, request.arguments, is_ours=True)
            await self._send({"type": "tool-approval-request", "approvalId": request.id, "toolCallId": request.call_id})
        for wait in pause.questions:
            await self._show_call(wait.call_id, wait.tool, wait.arguments, is_ours=False)

    async def _show_call(self, id: str, name: str, arguments: JsonObject, *, is_ours: bool) -> None:
        """A page is asked for the output of a call that is not ours."""
        self._calls.add(id)
        call = {"toolCallId": id, "toolName": name, "input": arguments, "providerExecuted": is_ours}
        await self._send({"type": "tool-input-available", **call})

    async def _leave_step(self) -> None:
        if self._is_in_step:
            self._is_in_step = False
            await self._send({"type": "finish-step"})


async def messages_of(chat: Chat) -> list[JsonObject]:
    """The chat as `useChat` takes it. The answer under way is left for a resume to bring."""
    if not await chat.exists():
        return []
    is_at_work, found = (await chat.session.get()).status in ("running", "waiting"), list[JsonObject]()
    for message in await transcript(chat.session):
        if message.role == "user":
            found.append({"id": message.id, "role": "user", "parts": _parts(message)})
        else:
            if not found or found[-1]["role"] == "user":
                found.append(
                    {"id": _answer_id(found[-1]["id"] if found else message.id), "role": "assistant", "parts": []}
                )
            found[-1]["parts"] += [{"type": "step-start"}, *_parts(message)]
    return found[:-1] if is_at_work and found and found[-1]["role"] == "assistant" else found


def _parts(message: Message) -> list[JsonObject]:
    def file(each: Attachment) -> JsonObject:
        named = {"filename": each.name} if isinstance(each, FilePart) and each.name else {}
        return {
            "type": "file",
            "mediaType": each.media_type,
            "url": f"data:{each.media_type};base64,{each.data}",
            **named,
        }

    parts: list[JsonObject] = []
    for part in (*message.parts, *message.files):
        if isinstance(part, ImagePart | FilePart):
            parts.append(file(part))
        elif not isinstance(part, ToolPart):
            parts.append({"type": part.type, "text": part.text})
        elif part.name == FINAL_ANSWER:
            parts += [{"type": "text", "text": msgspec.json.encode(part.arguments).decode()}] * (
                part.status == "succeeded"
            )
        else:
            call = {
                "type": f"tool-{part.name}",
                "toolCallId": part.id,
                "input": part.arguments,
                "providerExecuted": True,
            }
            failed = {"state": "output-error", "errorText": part.error or ""}
            parts.append(
                call | ({"state": "output-available", "output": part.output} if part.status == "succeeded" else failed)
            )
            parts += map(file, part.files)
    return parts


def _said(message: UiMessage, place: str) -> Said:
    files = [
        from_data_url(part.url, part.filename or "", f"`{place}.parts[{index}].url`", part.media_type)
        for index, part in enumerate(message.parts)
        if part.type == "file"
    ]
    return Said(message.id, [part.text for part in message.parts if part.type == "text" and part.text], files)


def _answer_id(input_id: str) -> str:
    return f"{input_id}.answer"
