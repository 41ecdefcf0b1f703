"""Reads a history that another program saved, as Chat Completions messages."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

import trio
from attrs import define, field

from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.messages import IMPORTED_PART
from tercet.actors.storage.staging import Builder, Taken
from tercet.runtime.core import Core
from tercet.schema import events
from tercet.schema.attachments import attachment, check_file, check_files, check_image, check_images
from tercet.schema.errors import InvalidParams, LimitExceeded, TercetError
from tercet.schema.ids import CallId, MessageId
from tercet.schema.json import Json, JsonObject, check_text, valid_text
from tercet.schema.messages import Attachment, FilePart, ImagePart, Message, Part, TextPart, ToolPart
from tercet.schema.redaction import Redactor
from tercet.schema.values import Session
from tercet.tools import output
from tercet.tools.arguments import read_arguments
from tercet.tools.failures import ToolError

MAX_MESSAGES = 100_000
MAX_CALLS = 4000
MAX_TEXT_BYTES = 32 * 2**20
NO_RESULT = "No result of this call was recorded, so its outcome is unknown."
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "step-start")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


@define
class _Call:
    name: str
    arguments: JsonObject
    result: list[str | Attachment] | None = None


@define
class _Turn:
    role: str
    content: list[str | Attachment]
    calls: list[_Call] = field(factory=list)


async def create_with(core: Core, id: str, created: events.Created, history: Sequence[JsonObject]) -> Session | None:
    """Gives `None` if a session has the id."""

    def fold() -> None:
        change = Change(builder.state, core.store.placement.now())
        change.emit(created)
        emit_history(change, history, core.redactor)
        builder.add(change)

    builder = Builder(core.store, id)
    await trio.to_thread.run_sync(fold, abandon_on_cancel=True)
    try:
        return (await builder.finish()).view()
    except Taken:
        return None


def emit_history(change: Change, history: Sequence[JsonObject], redactor: Redactor) -> None:
    """Raises `InvalidParams`, which names the index of a message that cannot be taken."""
    if not isinstance(history, list | tuple):
        raise InvalidParams(f"history must be a list of messages, not {type(history).__name__}")
    if len(history) > MAX_MESSAGES:
        raise LimitExceeded(f"history has {len(history):,} messages, and the limit is {MAX_MESSAGES:,}")
    turns, open_calls = list[_Turn](), dict[str, list[_Call]]()
    for index, given in enumerate(history):
        try:
            turns += _read(given, open_calls, redactor)
        except (InvalidParams, LimitExceeded) as error:
            raise type(error)(f"history[{index}]: {error}") from None
    for turn in turns:
        _emit(change, turn, redactor)


def _read(given: Json, open_calls: dict[str, list[_Call]], redactor: Redactor) -> list[_Turn]:
    if not isinstance(given, dict):
        raise InvalidParams(f"a message must be an object, not {type(given).__name__}")
    if (role := str(given.get("role")).strip().lower()) not in _ROLES:
        raise InvalidParams(
            f"role must be one of {', '.join(_ROLES)}, not {given.get('role')!r:.60}: "
            "convert another program's own format to Chat Completions messages first"
        )
    spoken = given["audio"].get("transcript") if isinstance(given.get("audio"), dict) else None
    said = (*(given.get(name) for name in ("content", "refusal", "parts", "text")), spoken)
    content = _content(next((each for each in said if each not in (None, "")), None), role)
    if role in ("tool", "function"):
        key = str(given.get("tool_call_id") or given.get("name") or given.get("tool_name") or "")
        key = key or next((each for each, calls in open_calls.items() if calls), "")
        if not open_calls.get(key):
            raise InvalidParams(f"no earlier call {key!r:.80} is waiting for this result")
        open_calls[key].pop(0).result = content
        return []
    turn = _Turn(
        role, [redactor.text(each) if isinstance(each, str) else _redacted(each, redactor) for each in content]
    )
    if role == "assistant":
        made = given.get("tool_calls") or ([{"function": old}] if (old := given.get("function_call")) else [])
        if not isinstance(made, list) or len(made) > MAX_CALLS:
            raise InvalidParams(f"tool_calls must be a list of at most {MAX_CALLS:,} calls")
        turn.calls = [_call(each, redactor) for each in made]
        # Some servers use the same ids at every turn, or the same for all calls.
        keys = [str(each.get("id") or call.name) for each, call in zip(made, turn.calls, strict=True)]
        if made and not any(each.get("id") for each in made):
            open_calls.clear()
        open_calls |= {key: [] for key in keys}
        for key, call in zip(keys, turn.calls, strict=True):
            open_calls[key].append(call)
    return [turn] if turn.calls or any(not isinstance(each, str) or each.strip() for each in turn.content) else []


def _content(given: Json, role: str) -> list[str | Attachment]:
    if role in ("tool", "function") and not (isinstance(given, str | None) or _are_parts(given)):
        with suppress(TypeError, ValueError, RecursionError):
            given = json.dumps(given, ensure_ascii=False)
    parts = given if isinstance(given, list) else [] if given is None else [given]
    content = [_part(each) for each in parts if not (isinstance(each, dict) and each.get("type") in _THOUGHTS)]
    images = check_images([each for each in content if isinstance(each, ImagePart)])
    if (check_files([each for each in content if isinstance(each, FilePart)], images) or images) and role in (
        "system",
        "developer",
        "assistant",
    ):
        raise InvalidParams(f"a message of the {role} can hold only text")
    return content


def _are_parts(given: Json) -> bool:
    kinds = ("text", "input_text", "output_text", "image_url", "file")
    return isinstance(given, list) and all(isinstance(each, dict) and each.get("type") in kinds for each in given)


def _part(given: Json) -> str | Attachment:
    match given:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return check_text(valid_text(text), "content", MAX_TEXT_BYTES)
        case {"image_url": str(url) | {"url": str(url)}} if not url.startswith("data:"):
            return valid_text(f"[An image was here, at {url:.2000}]")
        case {"image_url": str(url) | {"url": str(url)}}:
            return _attached(url, "")
        case {"file": {"file_data": str(url)} as file}:
            return _attached(url, str(file.get("filename") or ""))
        case {"file": dict() as file}:
            return valid_text(f"[A file was here: {file.get('filename') or file.get('file_id')!s:.200}]")
    kind = given.get("type") if isinstance(given, dict) else type(given).__name__
    raise InvalidParams(f"content must be text, null, or a list of text, image_url and file parts, not {kind!r:.60}")


def _attached(url: str, name: str) -> Attachment:
    found = re.fullmatch(r"data:([^;,]{1,200})[^,]*;base64,(.*)", url, re.DOTALL)
    part = (
        attachment(found[1].lower().replace("/jpg", "/jpeg"), found[2], name)
        if found
        else FilePart("application/pdf", url, name)
    )
    return check_image(part, "an image") if isinstance(part, ImagePart) else check_file(part, "a file")


def _redacted(part: Attachment, redactor: Redactor) -> Attachment:
    return redactor.file(part) if isinstance(part, FilePart) else part


def _call(given: Json, redactor: Redactor) -> _Call:
    match given:
        case {"function": {"name": str(name)} as function} if name:
            text = function.get("arguments") or {}
        case {"custom": {"name": str(name), "input": str(input)}} if name:
            text = {"input": input}
        case _:
            raise InvalidParams("each of tool_calls must be an object with a function, which has a name")
    try:
        arguments = read_arguments(text)
    except (ToolError, TercetError):
        # Models do write such arguments, and programs save them.
        arguments = {"unreadable": valid_text(str(text)[:100_000])}
    return _Call(valid_text(name[:256]), redactor.json(arguments))


def _emit(change: Change, turn: _Turn, redactor: Redactor) -> None:
    text = "\n\n".join(each for each in turn.content if isinstance(each, str))
    if turn.role in ("system", "developer"):
        change.emit(events.MessageCopied(Message(MessageId.create(), 0, "system", (TextPart(text, IMPORTED_PART),))))
        return
    parts: list[Part] = [TextPart(text)] if text else []
    parts += [each for each in turn.content if isinstance(each, ImagePart)]
    cut = []
    for call in turn.calls:
        id = CallId.create()
        if call.result is None:
            parts.append(ToolPart(id, call.name, call.arguments, "failed", error=NO_RESULT))
            continue
        result = output.result(call.result, id, redactor, readable=False, failed=False)
        parts.append(ToolPart(id, call.name, call.arguments, "succeeded", result.text, files=result.files))
        if result.whole is not None:
            change.extras.outputs[id] = result.whole
            cut.append(events.OutputCopied(id, True))
    files = tuple(each for each in turn.content if isinstance(each, FilePart))
    message = Message(MessageId.create(), 0, "user" if turn.role == "user" else "assistant", tuple(parts), files=files)
    for data in (events.MessageCopied(message), *cut):
        change.emit(data)
