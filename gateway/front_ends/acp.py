"""The Agent Client Protocol, version 1, as far as one session goes: its prompts, its updates and its approvals."""

import base64
import posixpath
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec

from tercet.gateway.front_ends.chats import DENIED, ONLY_ATTACHED, OVERTAKEN, TITLE_CHARACTERS
from tercet.gateway.front_ends.turns import (
    Ending,
    Pause,
    Teller,
    Turn,
    TurnFollower,
    latest_turn,
    pause_of,
    question_of,
    transcript,
)
from tercet.schema import codec
from tercet.schema.api import Sessions
from tercet.schema.attachments import attachment
from tercet.schema.calls import has_failed
from tercet.schema.errors import Conflict, InvalidParams, Unavailable
from tercet.schema.json import JsonObject
from tercet.schema.messages import Attachment, FilePart, ImagePart, ToolPart
from tercet.schema.values import DeltaKind, Event, PermissionRequest

Call: TypeAlias = Callable[[str, JsonObject], Awaitable[Any]]

LIVE_CHARACTERS = 4000
UNDONE = "\n\n*(The text above was cut off, and is discarded.)*\n\n"
_KINDS = {"read": "read", "write": "edit", "edit": "edit", "glob": "search", "grep": "search", "shell": "execute"}
_CHUNKS = {"text": "agent_message_chunk", "reasoning": "agent_thought_chunk"}
_STOPS = {"length": "max_tokens", "content_filter": "refusal", "step_limit": "max_turn_requests"}


class Resource(msgspec.Struct, rename="camel"):
    uri: str
    text: str | None = None
    blob: str = ""
    mime_type: str | None = None


class Block(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    data: str = ""
    mime_type: str | None = None
    uri: str | None = None
    resource: Resource | None = None


class Editor(Teller):
    """One session as an editor sees it. `notify` and `ask` send it a notification and a request."""

    def __init__(self, sessions: Sessions, session_id: str, directory: str, notify: Call, ask: Call) -> None:
        self._sessions, self.session, self._directory = sessions, sessions.session(session_id), directory
        self._notify, self._ask, self._has_written = notify, ask, False
        self._live: dict[str, str] = {}
        self._diffs: dict[str, list[JsonObject]] = {}

    async def replay(self) -> Turn | None:
        """Tells the history. Returns the turn that is still under way, which is not told yet."""
        is_at_work = (await self.session.get()).status in ("running", "waiting")
        turn = await latest_turn(self.session) if is_at_work else None
        for message in await transcript(self.session):
            for part in message.parts if turn is None or message.seq <= turn.after else ():
                if isinstance(part, ToolPart):
                    await self._update("tool_call", self._describe(part.id, part.name, part.arguments))
                    await self._end_call(
                        part.id, part.output or part.error or "", part.status == "succeeded", part.files
                    )
                else:
                    kind = "user_message_chunk" if message.role == "user" else _CHUNKS.get(part.type, _CHUNKS["text"])
                    await self._update(
                        kind, {"content": _image(part) if isinstance(part, ImagePart) else _text(part.text)}
                    )
        return turn

    async def prompt(self, blocks: Sequence[Block]) -> str:
        """Returns why the turn stopped. While a tool waits for an answer, the prompt is that answer."""
        text, attached = _read(blocks)
        session, now = self.session, await self.session.get()
        pause = await pause_of(self._sessions, session.id, may_approve=True)
        if pause and pause.questions and (turn := await latest_turn(session)):
            await session.signal(pause.questions[0].name or "", text)
            return await self.tell(Turn(turn.input_id, now.seq, True))
        images = [each for each in attached if isinstance(each, ImagePart)]
        receipt = await session.prompt(
            text, images=images, files=[each for each in attached if isinstance(each, FilePart)]
        )
        for request in pause.requests if pause else ():
            with suppress(Conflict):
                await self._sessions.reply_permission(request.id, "reject", message=OVERTAKEN)
        if now.title is None:
            await session.update(title=text.strip()[:TITLE_CHARACTERS])
        return await self.tell(Turn(receipt.id, receipt.admitted_seq))

    async def tell(self, turn: Turn) -> str:
        follower = TurnFollower(self._sessions, self.session.id, turn, self, may_approve=True)
        while isinstance(end := await follower.run(), Pause):
            if not end.requests:
                await self.wrote("", "text", f"\n\n{question_of(end.questions[0])}")
                return "end_turn"
            with suppress(Conflict):  # Someone else has answered.
                await self._approve(end.requests[0])
        if end.error is not None:
            raise Unavailable(end.error.message)
        return _STOPS.get(end.reason or "", "end_turn") if end.status == "completed" else "cancelled"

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

    async def settled(self, event: Event, ending: Ending) -> None:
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
        preview = await self._sessions.preview_permission(request.id)
        call = self._describe(request.call_id, request.tool, request.arguments, preview.old)
        if preview.replaces and preview.old is None:
            call["title"] += " (replaces the whole file)"
        if request.session_id != self.session.id:
            await self._update("tool_call", call)
        options = [("once", "Allow", "allow_once"), ("reject", "Reject", "reject_once")]
        if covers := ", ".join(preview.family or preview.covers):
            options.insert(
                1, ("always", f"Always allow {request.tool if covers == '*' else covers:.200}", "allow_always")
            )
        offered = [{"optionId": id, "name": name, "kind": kind} for id, name, kind in options]
        asked = {"sessionId": self.session.id, "toolCall": call, "options": offered}
        match await self._ask("session/request_permission", asked):
            case {"outcome": {"optionId": "once"}}:
                await self._sessions.reply_permission(request.id, "once")
            case {"outcome": {"optionId": "always"}} if covers:
                await self._sessions.reply_permission(request.id, "always", family=bool(preview.family))
            case {"outcome": {"outcome": "cancelled"}}:
                await self.session.interrupt()
            case _:
                await self._sessions.reply_permission(request.id, "reject", message=DENIED)
        if request.session_id != self.session.id:
            await self._update("tool_call_update", {"toolCallId": request.call_id, "status": "completed"})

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


def _read(blocks: Sequence[Block]) -> tuple[str, list[Attachment]]:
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
