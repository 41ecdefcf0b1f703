"""The AI SDK's UI message stream, which `useChat` and assistant-ui read. A turn is one assistant message."""

import itertools
import re
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Literal

import msgspec
import orjson

from tercet.gateway.front_ends.answers import TOO_LATE
from tercet.gateway.front_ends.chats import Chat, Earlier, Offer, Send, UserMessage, from_data_url, parse
from tercet.gateway.front_ends.following import UNDONE, CallEnd, Renderer
from tercet.gateway.front_ends.pauses import Blocked, Pause
from tercet.gateway.front_ends.turns import Turn, latest_turn, shown_messages
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.errors import InvalidParams, NotFound
from tercet.schema.ids import CallId, PermissionId
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, FilePart, ImagePart, Message, ToolPart
from tercet.schema.updates import DeltaKind
from tercet.schema.values import Event

HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
LAST_LINE = b"data: [DONE]\n\n"
REPLAY_SECONDS = 600
"""A client whose connection broke may come back after its turn has ended."""
_REJECTED = "Permission rejected"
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
    provider_executed: bool | None = None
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
    message_id: str | None = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"


class Stream(Renderer):
    def __init__(self, chat: Chat, *, can_reset: bool = True) -> None:
        self._chat, self._first, self._can_reset = chat, list[JsonObject](), can_reset
        self._turn: Turn | None = None
        self._open: dict[DeltaKind, str] = {}
        self._calls, self._is_in_step, self._is_late = set[str](), False, False

    async def submit(self, body: Body) -> None:
        """Does what a request asks. It reads the last message, and the user's others since the last answer."""
        if body.message is None and not body.messages:
            raise InvalidParams("the body is not valid: `$.messages` is missing or empty")
        place = "$.message" if body.message is not None else f"$.messages[{len(body.messages) - 1}]"
        last = parse(body.messages[-1] if body.message is None else body.message, UiMessage, place)
        if last.role == "user":
            is_redo = body.trigger == "regenerate-message"
            earlier = _unanswered(body.messages[:-1]) if body.message is None else []
            self._turn = await self._chat.say(_said(last, place), earlier, lambda turn, stored: is_redo)
            self._first = [{"type": "start", "messageId": _answer_id(self._turn.input_id)}]
        elif answered := _earlier_answered(body):
            await self._go_back([part for part in answered.parts if part.tool_call_id])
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

    async def run(self, send: Send, offer: Offer) -> None:
        self._send, self._offer = send, offer
        for chunk in self._first:
            await send(chunk)
        if self._is_late:
            await self.note("late", TOO_LATE)
        if self._turn is None:
            await send({"type": "finish", "finishReason": "stop"})
            return
        end = await self._chat.follow(self._turn, self)
        if isinstance(end, Pause):
            await self._ask(end)
        await self._leave_step()
        if isinstance(end, Pause):
            await send({"type": "finish", "finishReason": "tool-calls"})
        elif isinstance(end, Blocked):
            await send(self.failure("waiting", end.message))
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

    def wrote_more(self, kind: DeltaKind, text: str) -> bool:
        is_plain = kind in self._open and len(self._open) == 1
        return is_plain and self._offer({"type": f"{kind}-delta", "id": self._open[kind], "delta": text})

    async def step_ended(self, id: str) -> None:
        while self._open:
            kind, part_id = self._open.popitem()
            await self._send({"type": f"{kind}-end", "id": part_id})

    async def step_undone(self, id: str) -> None:
        if self._can_reset:
            self._open.clear()
            await self._send({"type": "reset-step"})
            return
        for kind in list(self._open):
            await self.wrote(id, kind, UNDONE)
        await self.step_ended(id)

    async def called(self, event: Event) -> None:
        await self._show_call(event.data["call_id"], event.data["name"], event.data["arguments"], is_ours=True)

    async def settled(self, event: Event, ending: CallEnd) -> None:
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
        for part in calls:
            if (counts := await self._answer(part)) is None:
                continue
            self._is_late |= not counts
            if part.tool_call_id not in turn.calls:
                self._first.append(_result_of_unseen_call(part, counts))

    async def _go_back(self, calls: Sequence[Part]) -> None:
        """For answers on an earlier message. The page adds the stream to that one, so no later turn belongs in it."""
        turn = await latest_turn(self._chat.session)
        if turn is None or any(part.tool_call_id in turn.calls for part in calls):
            await self._go_on(calls)
            return
        self._first = [{"type": "start"}]
        for part in calls:
            if part.state == "approval-responded" and (counts := await self._answer(part)) is not None:
                self._is_late |= not counts
                self._first.append(_result_of_unseen_call(part, counts))

    async def _answer(self, part: Part) -> bool | None:
        """Returns whether the user's answer counts, or `None` if the part holds none."""
        answers, approval = self._chat.answers, part.approval
        if part.state == "approval-responded" and approval and approval.approved is not None:
            return await answers.approve(approval.id, approval.approved, approval.reason)
        if part.state in ("output-available", "output-error") and not part.provider_executed:
            return await answers.give(
                part.tool_call_id, f"Error: {part.error_text}" if part.error_text else part.output
            )
        return None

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


def can_reset_steps(headers: Mapping[str, str]) -> bool:
    """Before version 7, the SDK fails on `reset-step`. Only some of those versions say which they are."""
    named = re.search(r"\bai-sdk/(\d+)", headers.get("user-agent", ""))
    return headers.get("x-ai-sdk-version", named[1] if named else "").partition(".")[0] not in ("5", "6")


async def messages_json(chat: Chat) -> AsyncGenerator[bytes, None]:
    """The chat as `useChat` takes it, a part at a time. The answer under way is left for a resume to bring."""
    yield b"["
    if await chat.exists():
        is_at_work = (await chat.session.get()).status in ("running", "waiting")
        turn = await latest_turn(chat.session)
        last_id = last_role = ""
        async with aclosing(shown_messages(chat.session)) as messages:
            async for message in messages:
                if turn is not None and message.seq > turn.after:
                    if is_at_work:
                        break
                    # A resume replaces the message of this id, so it must be its own even if its prompt is not shown.
                    last_id, last_role, turn = turn.input_id, last_role and "user", None
                parts = _parts(message)
                if (last_role, message.role) == ("assistant", "assistant"):
                    yield b","
                else:
                    id = message.id if message.role == "user" else _answer_id(last_id or message.id)
                    head = orjson.dumps({"id": id, "role": message.role})[:-1]
                    yield b'%b%b,"parts":[' % (b"]}," * bool(last_role), head)
                for index, part in enumerate(parts):
                    yield b"," * bool(index) + orjson.dumps(part)
                last_id, last_role = message.id, message.role
        yield b"]}" * bool(last_role)
    yield b"]"


def _parts(message: Message) -> Iterator[JsonObject]:
    if message.role == "assistant":
        yield {"type": "step-start"}
    for part in (*message.parts, *message.files):
        if isinstance(part, ImagePart | FilePart):
            yield _file_part(part)
        elif not isinstance(part, ToolPart):
            yield {"type": part.type, "text": part.text}
        elif part.name != FINAL_ANSWER:
            yield _tool_part(part)
            yield from map(_file_part, part.files)
        elif part.status == "succeeded":
            yield {"type": "text", "text": orjson.dumps(part.arguments).decode()}


def _file_part(file: Attachment) -> JsonObject:
    named = {"filename": file.name} if isinstance(file, FilePart) and file.name else {}
    return {"type": "file", "mediaType": file.media_type, "url": f"data:{file.media_type};base64,{file.data}", **named}


def _tool_part(part: ToolPart) -> JsonObject:
    call = {"type": f"tool-{part.name}", "toolCallId": part.id, "input": part.arguments, "providerExecuted": True}
    if part.status == "succeeded":
        return call | {"state": "output-available", "output": part.output}
    start, _, reason = (part.error or "").partition(": ")
    if start != _REJECTED:
        return call | {"state": "output-error", "errorText": part.error or ""}
    approval = {"id": PermissionId.prefix + part.id.removeprefix(CallId.prefix), "approved": False}
    return call | {"state": "output-denied", "approval": approval | ({"reason": reason} if reason else {})}


def _result_of_unseen_call(part: Part, counts: bool) -> JsonObject:
    """For a call whose real result is not in this stream: a subagent's, or one of an earlier turn."""
    call = {"toolCallId": part.tool_call_id, "providerExecuted": True}
    if not counts or part.error_text:
        return {"type": "tool-output-error", **call, "errorText": part.error_text if counts else TOO_LATE}
    if part.state != "approval-responded":
        return {"type": "tool-output-available", **call, "output": part.output}
    if part.approval and part.approval.approved:
        return {"type": "tool-output-available", **call, "output": "Approved."}
    return {"type": "tool-output-denied", "toolCallId": part.tool_call_id}


def _earlier_answered(body: Body) -> UiMessage | None:
    """The message in which the user has answered an approval, if that is not the last."""
    for index, each in enumerate(body.messages[:-1] if body.message_id else ()):
        if isinstance(each, dict) and (each.get("id"), each.get("role")) == (body.message_id, "assistant"):
            return parse(each, UiMessage, f"$.messages[{index}]")
    return None


def _unanswered(messages: Sequence[Any]) -> list[Earlier]:
    """The user's messages at the end, such as one whose request was lost."""

    def is_users(index: int) -> bool:
        return isinstance(messages[index], dict) and messages[index].get("role") == "user"

    indexes = reversed(list(itertools.takewhile(is_users, reversed(range(len(messages))))))
    found = [(parse(messages[index], UiMessage, place := f"$.messages[{index}]"), place) for index in indexes]
    return [(message.id, partial(_said, message, place)) for message, place in found]


def _said(message: UiMessage, place: str) -> UserMessage:
    files = [
        from_data_url(part.url, part.filename or "", f"`{place}.parts[{index}].url`", part.media_type)
        for index, part in enumerate(message.parts)
        if part.type == "file"
    ]
    return UserMessage(message.id, [part.text for part in message.parts if part.type == "text" and part.text], files)


def _answer_id(input_id: str) -> str:
    return f"{input_id}.answer"
