"""A request as pieces that can be left out or cut: tools, texts, calls' arguments and results, and files.

A piece's name is the same in every request, so the log can say which a model is no longer sent.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

import orjson
from attrs import evolve, frozen

from tercet.models.model import ToolSpec
from tercet.schema.messages import Attachment, ImagePart, Message, Part, TextPart, ToolPart
from tercet.tools import output

Withheld: TypeAlias = Mapping[str, int]
"""How many bytes of a piece are shown. Only a result is shown in part."""

NOTE = "[Withheld: the model's provider refused a request with {} in it, for its content or its size.]"


@frozen
class Piece:
    """`seq` is that of its message, or 0 for a tool."""

    name: str
    kind: Literal["tool", "text", "arguments", "result", "file"]
    seq: int
    size: int


def pieces_of(messages: Sequence[Message], tools: Sequence[ToolSpec], withheld: Withheld) -> list[Piece]:
    """Those that are still sent, in order. `messages` are whole."""
    found = [Piece(_name_of(tool), "tool", 0, len(str(tool))) for tool in tools]
    found += [piece for message in messages for piece in _pieces_in(message)]
    shown = [evolve(piece, size=withheld[piece.name]) if piece.name in withheld else piece for piece in found]
    return [piece for piece in shown if piece.size]


def tools_without(tools: tuple[ToolSpec, ...], withheld: Withheld) -> tuple[ToolSpec, ...]:
    if not any(name.startswith("tool/") for name in withheld):
        return tools
    return tuple([tool for tool in tools if _name_of(tool) not in withheld])


def message_without(message: Message, withheld: Withheld, *, can_read: bool) -> Message:
    """`can_read` says that the model has the tool `read`."""
    if not any(piece.name in withheld for piece in _pieces_in(message)):
        return message
    parts: list[Part] = []
    for index, part in enumerate(message.parts):
        if isinstance(part, ToolPart):
            parts.append(_call_without(part, withheld, can_read))
        elif f"{message.id}/{index}" not in withheld:
            parts.append(part)
        elif isinstance(part, TextPart):
            parts.append(TextPart(NOTE.format("this text"), part.id))
        elif isinstance(part, ImagePart):
            parts.append(TextPart(NOTE.format("this image")))
    files = [file for index, file in enumerate(message.files) if f"{message.id}/file/{index}" not in withheld]
    parts += [TextPart(NOTE.format(f"the file {file.name!r}")) for file in message.files if file not in files]
    return evolve(message, parts=tuple(parts), files=tuple(files))


def _pieces_in(message: Message) -> Iterator[Piece]:
    def files(of: str, attached: Sequence[Attachment]) -> Iterator[Piece]:
        return (Piece(f"{of}/file/{index}", "file", message.seq, len(each.data)) for index, each in enumerate(attached))

    for index, part in enumerate(message.parts):
        if isinstance(part, ToolPart):
            yield Piece(f"{part.id}/arguments", "arguments", message.seq, len(orjson.dumps(part.arguments)) - 2)
            yield Piece(part.id, "result", message.seq, len((part.output or part.error or "").encode()))
            yield from files(part.id, part.files)
        elif isinstance(part, ImagePart):
            yield Piece(f"{message.id}/{index}", "file", message.seq, len(part.data))
        else:
            yield Piece(f"{message.id}/{index}", "text", message.seq, len(part.text.encode()))
    yield from files(message.id, message.files)


def _name_of(tool: ToolSpec) -> str:
    """A tool whose definition changes gets another chance."""
    return f"tool/{tool.name}/{hashlib.blake2b(str(tool).encode(), digest_size=4).hexdigest()}"


def _call_without(call: ToolPart, withheld: Withheld, can_read: bool) -> ToolPart:
    text = call.output or call.error or ""
    if size := withheld.get(call.id):
        text = _start_of_page(text, size) or output.cut(text, call.id, readable=can_read, most_bytes=size)
    elif call.id in withheld:
        text = f"{NOTE.format('this result')} The call was made, so do not just repeat it."
    files = tuple([file for index, file in enumerate(call.files) if f"{call.id}/file/{index}" not in withheld])
    if len(files) < len(call.files):
        text = f"{text}\n{NOTE.format('an attached file or image')}"
    if f"{call.id}/arguments" in withheld:
        call = evolve(call, arguments={"withheld": NOTE.format("these arguments")})
    succeeded = call.status == "succeeded"
    return evolve(call, output=text if succeeded else None, error=None if succeeded else text, files=files)


def _start_of_page(text: str, size: int) -> str | None:
    """For what `read` gave."""
    start = text.encode()[:size].decode(errors="ignore").rpartition("\n")[0]
    last = re.match(r"\d{1,18}(?=\t)", start.rpartition("\n")[2])
    if not (last and re.match(r"\d+\t", text)):
        return None
    return f"{start}\n[Cut to fit your context window: continue with offset={int(last[0]) + 1}.]"
