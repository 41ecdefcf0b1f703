"""Turns what a tool returned into what is stored, and cuts that down to what a model is shown."""

from typing import TypeAlias

import orjson

from tercet.schema import attachments
from tercet.schema.calls import ToolResult
from tercet.schema.errors import LimitExceeded, TercetError
from tercet.schema.json import MAX_DEPTH, check_json, valid_text
from tercet.schema.messages import Attachment, FilePart, ImagePart
from tercet.schema.redaction import Redactor
from tercet.schema.typed import to_json_text
from tercet.workspace.pages import MAX_BYTES, MAX_LINES

Output: TypeAlias = str | list[str | Attachment]

MAX_STORED_BYTES = 32 * 1024 * 1024
STORED_PREFIX = "tercet-output:"
"""With a call's id, the path at which `read` finds that call's whole output."""

_MARKER_BYTES = 512


class JsonText(str):
    """A result that was no text, as a model is shown it."""


def as_output(result: object) -> Output:
    if type(result) is JsonText:  # A hook has passed it on.
        return result
    items = result if isinstance(result, list | tuple) else [result]
    if not any(isinstance(item, ImagePart | FilePart) for item in items):
        return _as_text(result) if isinstance(result, str) else JsonText(_as_text(result))
    return [item if isinstance(item, ImagePart | FilePart) else _as_text(item) for item in items]


def as_reported(text: str) -> str:
    """What a person says that a tool returned, which is JSON if it reads as that."""
    try:
        check_json(value := orjson.loads(text), "output", MAX_DEPTH // 2)
    except (ValueError, TercetError):
        return text
    # A long reference, or an amount such as 1.10, would not be the same as a number.
    is_altered = isinstance(value, int | float) and orjson.dumps(value).decode() != text.strip()
    return text if is_altered else JsonText(text)


def result(
    output: Output, call_id: str, redactor: Redactor, *, readable: bool, failed: bool, unknown: bool = False
) -> ToolResult:
    text, files = (str.__str__(output), ()) if isinstance(output, str) else _take_files(output, redactor)
    text = redactor.result(valid_text(text)) if redactor.function else valid_text(text)
    shown, whole = (text, None) if fits(text) else (cut(text, call_id, readable=readable), storable(text))
    return ToolResult(shown, failed, whole, unknown, files=files, is_json=type(output) is JsonText)


def fits(text: str) -> bool:
    if len(text) <= MAX_LINES:
        return True
    return len(text) <= MAX_BYTES and len(text.encode()) <= MAX_BYTES and _count_lines(text) <= MAX_LINES


def cut(text: str, call_id: str, *, readable: bool, most_bytes: int = MAX_BYTES) -> str:
    """The head and tail of a text that does not fit, around a marker. `readable` says that the model has `read`."""
    size, lines = max(most_bytes - _MARKER_BYTES, 64) // 2, (MAX_LINES - 2) // 2
    head = text[:size].encode()[:size].decode(errors="ignore")
    tail = text[-size:].encode()[-size:].decode(errors="ignore")
    head = "\n".join(head.split("\n", lines)[:lines])
    tail = "\n".join(tail.rsplit("\n", lines)[-lines:])
    marker = (
        f"Output cut: {len(text) - len(head) - len(tail):,} of {len(text):,} characters "
        f"({_count_lines(text):,} lines in all) are left out here. The whole is stored under {call_id}."
    )
    if readable:
        marker += f' To see more, call read(path="{STORED_PREFIX}{call_id}", offset={_count_lines(head) or 1}).'
    return f"{head}\n[{marker}]\n{tail}"


def storable(text: str) -> str:
    """`text`, without its middle if it is too large to store."""
    if len(text) <= MAX_STORED_BYTES // 4:
        return text
    half = (MAX_STORED_BYTES - _MARKER_BYTES) // 2
    data = text.encode()
    if len(data) <= MAX_STORED_BYTES:
        return text
    head, tail = data[:half].decode(errors="ignore"), data[-half:].decode(errors="ignore")
    return f"{head}\n[{len(data) - 2 * half:,} bytes were too many to store, and are lost.]\n{tail}"


def _count_lines(text: str) -> int:
    return text.count("\n") + (not text.endswith("\n"))


def _take_files(items: list[str | Attachment], redactor: Redactor) -> tuple[str, tuple[Attachment, ...]]:
    """The text names each file where it stood. The effect has happened by now, so a bad file only becomes a note."""
    lines: list[str] = []
    files: list[Attachment] = []
    for item in items:
        if isinstance(item, str):
            lines.append(item)
            continue
        try:
            if isinstance(item, ImagePart):
                item, name = attachments.check_image(item, "image"), item.media_type
            else:
                item = redactor.file(attachments.check_file(item, "file"))
                name = item.name or item.media_type
            size = sum(len(each.data) for each in (*files, item))
            if len(files) == attachments.MAX_FILES or size > attachments.MAX_CHARACTERS:
                raise LimitExceeded(f"with {name}, the result would have too many files or too many bytes")
        except TercetError as error:
            lines.append(f"[Not attached: {error}]")
        else:
            files.append(item)
            lines.append(f"[Attached: {name}]")
    return "\n".join(lines), tuple(files)


def _as_text(result: object) -> str:
    """The effect has happened by now, so no result is refused."""
    if result is None:
        return ""
    return str.__str__(result) if isinstance(result, str) else to_json_text(result)
