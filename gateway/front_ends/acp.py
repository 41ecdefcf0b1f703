"""The Agent Client Protocol, version 1, as far as one session goes: its prompts, its updates and its approvals."""

import base64
import posixpath
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeAlias

import msgspec
import trio

from tercet.gateway.front_ends.answers import DENIED, TOO_LATE, decline_requests
from tercet.gateway.front_ends.chats import ONLY_ATTACHED, TITLE_CHARACTERS
from tercet.gateway.front_ends.following import UNDONE, CallEnd, Renderer, TurnFollower
from tercet.gateway.front_ends.pauses import Blocked, Pause, blocking_waits, is_question, question_of, race
from tercet.gateway.front_ends.turns import Turn, latest_turn, shown_messages
from tercet.schema import codec
from tercet.schema.api import Sessions
from tercet.schema.approvals import Preview
from tercet.schema.attachments import attachment
from tercet.schema.calls import has_failed
from tercet.schema.errors import Conflict, InvalidParams, NotFound, Unavailable
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, FilePart, ImagePart, Part, ToolPart
from tercet.schema.updates import DeltaKind
from tercet.schema.values import Event, Outcome, PermissionRequest, Wait

Call: TypeAlias = Callable[[str, JsonObject], Awaitable[Any]]

LIVE_CHARACTERS = 4000
SENT_AS_MESSAGE = "That question is no longer open, so this is sent as a new message."
_KINDS = {"read": "read", "write": "edit", "edit": "edit", "glob": "search", "grep": "search", "shell": "execute"}
_CHUNKS = {"text": "agent_message_chunk", "reasoning": "agent_thought_chunk"}
_STOPS = {"length": "max_tokens", "step_limit": "max_turn_requests"}


class Resource(msgspec.Struct, rename="camel"):
    uri: str
    text: str | None = None
    blob: str = ""
    mime_type: str | None = None


class Content(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    data: str = ""
    mime_type: str | None = None
    uri: str | None = None
    resource: Resource | None = None


class Editor(Renderer):
    """One session as an editor sees it. `notify` and `ask` send it a notification and a request."""

    def __init__(self, sessions: Sessions, session_id: str, directory: str, notify: Call, ask: Call) -> None:
        self._sessions, self.session, self._directory = sessions, sessions.session(session_id), directory
        self._notify, self._ask, self._has_written = notify, ask, False
        self._live: dict[str, str] = {}
        self._diffs: dict[str, list[JsonObject]] = {}
        self._question: Wait | None = None
        """The one that was put to the user last, and that their next prompt answers."""
        self._order, self._cancelled = trio.StrictFIFOLock(), trio.Event()

    async def replay(self) -> Turn | None:
        """Sends the history. Returns the turn that is still under way, which is left for `follow`."""
        status = (await self.session.get()).status
        turn = await latest_turn(self.session) if status in ("running", "waiting") else None
        async with aclosing(shown_messages(self.session)) as messages:
            async for message in messages:
                for part in message.parts if turn is None or message.seq <= turn.after else ():
                    await self._replay_part(message.role, part)
        waits = await blocking_waits(self._sessions, self.session.id) if status == "waiting" else []
        if turn and any(map(is_question, waits)) and not any(each.kind == "approval" for each in waits):
            # The user's next prompt is the answer, however soon it comes.
            await self.follow(turn)
            return None
        return turn

    async def prompt(self, blocks: Sequence[Content]) -> str:
        """Returns why the turn stopped. This and `cancel` take effect in the order in which they are called."""
        text, attached = _read(blocks)
        async with self._order:
            self._cancelled = cancelled = trio.Event()
            turn = await self._answer(text) or await self._send_prompt(text, attached)
        try:
            reason = await self.follow(turn)
        except Unavailable:
            if not cancelled.is_set():
                raise
        return "cancelled" if cancelled.is_set() else reason

    async def cancel(self) -> None:
        async with self._order:
            self._question = None
            self._cancelled.set()
            await self.session.interrupt()

    async def follow(self, turn: Turn) -> str:
        cancelled = self._cancelled
        follower = TurnFollower(self._sessions, self.session.id, turn, self, may_approve=True)
        while isinstance(end := await follower.run(), Pause):
            if cancelled.is_set():
                # Either the stop is still on its way, or this call outlasts it.
                async with self._order:
                    waiting = {each.call_id for each in await blocking_waits(self._sessions, self.session.id)}
                if not waiting & ({each.call_id for each in end.requests} | {each.call_id for each in end.questions}):
                    continue
                if not end.questions:
                    await self._approve(end.requests[0])
                    continue
            elif end.requests:
                await race(partial(self._approve, end.requests[0]), cancelled.wait)
                continue
            self._question = end.questions[0]
            await self.wrote("", "text", f"\n\n{question_of(self._question)}")
            return "end_turn"
        if isinstance(end, Blocked):
            await self.note("", end.message)
            return "cancelled" if end.is_stopping else "end_turn"
        return await self._stop_reason(turn, end)

    async def _answer(self, text: str) -> Turn | None:
        """Gives the turn that goes on, if the text is an answer that came in time."""
        question, self._question = self._question, None
        if question is None:
            return None
        seq, turn = (await self.session.get()).seq, await latest_turn(self.session)
        with suppress(Conflict, NotFound):
            await self._sessions.session(question.session_id).signal(
                question.name or "", text, call_id=question.call_id
            )
            return Turn(turn.input_id if turn else "", seq, True)
        await self.note("", SENT_AS_MESSAGE)
        return None

    async def _send_prompt(self, text: str, attached: Sequence[Attachment]) -> Turn:
        images = [each for each in attached if isinstance(each, ImagePart)]
        files = [each for each in attached if isinstance(each, FilePart)]
        receipt = await self.session.prompt(text, images=images, files=files)
        await decline_requests(self._sessions, receipt)
        if (await self.session.get()).title is None:
            await self.session.update(title=text.strip()[:TITLE_CHARACTERS])
        return Turn(receipt.id, receipt.admitted_seq)

    async def _stop_reason(self, turn: Turn, end: Outcome) -> str:
        if end.error is not None and end.error.type != "policy":
            raise Unavailable(end.error.message)
        if end.error is None and end.reason != "content_filter":
            return _STOPS.get(end.reason or "", "end_turn") if end.status == "completed" else "cancelled"
        if end.error is not None:
            await self.note("", end.error.message)
        # The protocol promises that a refused prompt, and all after it, is not sent again.
        with suppress(Conflict, NotFound):  # Another client has gone on with the session.
            await self.session.revert(before=turn.input_id)
        return "refusal"

    async def _replay_part(self, role: str, part: Part) -> None:
        if isinstance(part, ToolPart):
            await self._update("tool_call", self._describe(part.id, part.name, part.arguments))
            await self._end_call(part.id, part.output or part.error or "", part.status == "succeeded", part.files)
        else:
            kind = "user_message_chunk" if role == "user" else _CHUNKS.get(part.type, _CHUNKS["text"])
            await self._update(kind, {"content": _image(part) if isinstance(part, ImagePart) else _text(part.text)})

    async def step_began(self, id: str) -> None:
        self._has_written = False

    async def wrote(self, id: str, kind: DeltaKind, text: str) -> None:
        self._has_written |= kind == "text"
        await self._update(_CHUNKS[kind], {"content": _text(text)})

    async def step_undone(self, id: str) -> None:
        """The protocol cannot take text back."""
        if self._has_written:
            await self.wrote(id, "text", UNDONE)

    async def called(self, event: Event) -> None:
        await self._update(
            "tool_call", self._describe(event.data["call_id"], event.data["name"], event.data["arguments"])
        )

    async def progressed(self, call_id: str, text: str) -> None:
        self._live[call_id] = (self._live.get(call_id, "") + text)[-LIVE_CHARACTERS:]
        content = [{"type": "content", "content": _text(self._live[call_id])}]
        await self._update("tool_call_update", {"toolCallId": call_id, "status": "in_progress", "content": content})

    async def settled(self, event: Event, ending: CallEnd) -> None:
        data = event.data
        images = [codec.load(each, ImagePart) for each in data.get("files", ()) if each["type"] == "image"]
        await self._end_call(
            data["call_id"], data.get("output") or data.get("error", ""), ending == "succeeded", images
        )

    async def _end_call(self, id: str, text: str, has_succeeded: bool, files: Sequence[Attachment]) -> None:
        self._live.pop(id, None)
        shown = [_text(text), *(_image(each) for each in files if isinstance(each, ImagePart))]
        content = self._diffs.pop(id, []) * has_succeeded + [{"type": "content", "content": each} for each in shown]
        status = "completed" if has_succeeded and not has_failed(text) else "failed"
        await self._update("tool_call_update", {"toolCallId": id, "status": status, "content": content})

    async def _approve(self, request: PermissionRequest) -> None:
        try:
            preview = await self._sessions.preview_permission(request.id)
        except Conflict:  # Someone else has answered.
            return
        call = self._describe(request.call_id, request.tool, request.arguments, preview.old)
        if preview.replaces and preview.old is None:
            call["title"] += " (replaces the whole file)"
        if preview.problem:
            call["title"] += f" (would fail: {preview.problem:.300})"
        if request.session_id != self.session.id:
            await self._update("tool_call", call)
        options = [("once", "Allow", "allow_once"), ("reject", "Reject", "reject_once")]
        if covers := ", ".join(preview.family or preview.covers):
            options.insert(
                1, ("always", f"Always allow {request.tool if covers == '*' else covers:.200}", "allow_always")
            )
        offered = [{"optionId": id, "name": name, "kind": kind} for id, name, kind in options]
        asked = {"sessionId": self.session.id, "toolCall": call, "options": offered}
        choice = await self._ask("session/request_permission", asked)
        try:
            await self._reply(request.id, choice, preview)
        except Conflict:
            await self.note("", TOO_LATE)
        if request.session_id != self.session.id:
            await self._update("tool_call_update", {"toolCallId": request.call_id, "status": "completed"})

    async def _reply(self, id: str, choice: object, preview: Preview) -> None:
        match choice:
            case {"outcome": {"optionId": "once"}}:
                await self._sessions.reply_permission(id, "once")
            case {"outcome": {"optionId": "always"}} if preview.family or preview.covers:
                await self._sessions.reply_permission(id, "always", family=bool(preview.family))
            case {"outcome": {"outcome": "cancelled"}}:
                await self.session.interrupt()
            case _:
                await self._sessions.reply_permission(id, "reject", message=DENIED)

    def _describe(self, id: str, name: str, arguments: JsonObject, old: str | None = None) -> JsonObject:
        subject = next(
            (value for key in ("command", "pattern", "path") if isinstance(value := arguments.get(key), str)), ""
        )
        title = subject if name == "shell" else f"{name} {subject}"
        call: JsonObject = {"toolCallId": id, "title": title.strip() or name, "kind": _KINDS.get(name, "other")}
        if name in ("read", "write", "edit") and isinstance(path := arguments.get("path"), str):
            path, new = posixpath.join(self._directory, path), arguments.get("new", arguments.get("content"))
            call["locations"] = [{"path": path}]
            if isinstance(new, str) and isinstance(old := arguments.get("old", old), str | None):
                call["content"] = self._diffs[id] = [{"type": "diff", "path": path, "oldText": old, "newText": new}]
        return call | {"status": "pending", "rawInput": arguments}

    async def _update(self, kind: str, fields: JsonObject) -> None:
        await self._notify(
            "session/update", {"sessionId": self.session.id, "update": {"sessionUpdate": kind, **fields}}
        )


def _read(blocks: Sequence[Content]) -> tuple[str, list[Attachment]]:
    text, attached = "", list[Attachment]()
    for index, block in enumerate(blocks):
        if block.type in ("text", "resource_link"):
            text += " " * bool(text and not text[-1].isspace()) + (block.uri or block.text)
        elif block.type == "image":
            attached.append(ImagePart(block.mime_type or "", block.data))
        elif (given := block.resource) is None:
            raise InvalidParams(f"`$.prompt[{index}]` is of the type {block.type!r:.40}, which Tercet does not take")
        elif given.text is None:
            attached.append(attachment(given.mime_type or "", given.blob, given.uri[-200:]))
        else:
            attached.append(
                FilePart("text/plain", base64.b64encode((given.text or " ").encode()).decode(), given.uri[-200:])
            )
    return text if text.strip() or not attached else ONLY_ATTACHED, attached


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _image(part: ImagePart) -> JsonObject:
    return {"type": "image", "data": part.data, "mimeType": part.media_type}
