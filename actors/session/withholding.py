"""The history as items that can be withheld or cut, and a message with notes in their place."""

import re
from collections.abc import Iterator, Sequence

import orjson
from attrs import evolve

from tercet.actors.session.machine.remedies import Item, Withheld
from tercet.schema.messages import Attachment, ImagePart, Message, Part, TextPart, ToolPart
from tercet.tools import output

NOTE = "[Withheld: the model's provider refused a request that held {}, which may have been the cause.]"


def items_of(messages: Sequence[Message], accepted_seq: int, task_seq: int) -> tuple[Item, ...]:
    """The last accepted answer is new too, since the request that it answered did not hold it."""
    items: list[Item] = []
    for message in messages:
        is_task = message.role == "system" or (message.role == "user" and message.seq > task_seq)
        items += _items_in(message, message.seq >= accepted_seq, is_task)
    return tuple([item for item in items if item.size])


def message_without(message: Message, withheld: Withheld, *, can_read: bool) -> Message:
    """`can_read` says that the model has the tool `read`."""
    if not any(item.name in withheld for item in _items_in(message, False, False)):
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


def _items_in(message: Message, is_new: bool, is_task: bool) -> Iterator[Item]:
    def files(of: str, attached: Sequence[Attachment]) -> Iterator[Item]:
        for index, each in enumerate(attached):
            yield Item(f"{of}/file/{index}", "file", len(each.data), is_new, is_task)

    for index, part in enumerate(message.parts):
        if isinstance(part, ToolPart):
            yield Item(f"{part.id}/arguments", "arguments", len(orjson.dumps(part.arguments)) - 2, is_new)
            yield Item(part.id, "result", len((part.output or part.error or "").encode()), is_new)
            yield from files(part.id, part.files)
        elif isinstance(part, ImagePart):
            yield Item(f"{message.id}/{index}", "file", len(part.data), is_new, is_task)
        else:
            yield Item(f"{message.id}/{index}", "text", len(part.text.encode()), is_new, is_task)
    yield from files(message.id, message.files)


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
