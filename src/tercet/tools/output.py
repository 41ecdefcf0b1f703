"""Cuts a tool's output down to what a model is shown."""

from tercet.schema.calls import ToolResult
from tercet.schema.json import valid_text
from tercet.workspace.pages import MAX_BYTES, MAX_LINES

MAX_STORED_BYTES = 32 * 1024 * 1024
STORED_PREFIX = "tercet-output:"
"""With a call's id, the path at which `read` finds that call's whole output."""

_MARKER_BYTES = 512


def result(text: str, call_id: str, *, readable: bool, failed: bool, unknown: bool = False) -> ToolResult:
    text = valid_text(text)
    if fits(text):
        return ToolResult(text, failed, None, unknown)
    return ToolResult(cut(text, call_id, readable=readable), failed, storable(text), unknown)


def fits(text: str) -> bool:
    if len(text) <= MAX_LINES:
        return True
    return len(text) <= MAX_BYTES and len(text.encode()) <= MAX_BYTES and _count_lines(text) <= MAX_LINES


def cut(text: str, call_id: str, *, readable: bool) -> str:
    """The head and tail of a text that does not fit, around a marker. `readable` says that the model has `read`."""
    size, lines = (MAX_BYTES - _MARKER_BYTES) // 2, (MAX_LINES - 2) // 2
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
