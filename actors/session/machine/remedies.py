"""What to do about a request that a provider refuses.

All that an earlier request held was accepted then, so the cause is in what is new, or in the size of the whole:

| The refusal | The remedies, in order |
|---|---|
| blames a tool or a setting | none: no change of the history would help, and a tool is never dropped |
| is an overflow | withhold the older files, cut the new results, compact |
| speaks of size | the same, and then as any other |
| any other | withhold what is new, one kind at a time; compact; give up |

Content that was withheld on suspicion comes back if that did not help. A prompt that is being worked on is never
withheld: its sender should hear of the refusal, and not get an answer to nothing.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias

from attrs import frozen

from tercet.schema.messages import Failure

MAX_REMEDIES = 6
"""In a row. The next prompt goes on from there."""
LEAST_RESULT_BYTES = 200
LONG_RESULT_BYTES = 8000
MAX_KEPT_FILE_BYTES = 24 * 2**20

_OF_SETTINGS = re.compile(
    r"schema|\btools[.\[]|too many tools|tool.choice|function.?declarations|support.{0,20}\b(tools?|functions?)\b"
    r"|\b(tools?|functions?)\b.{0,30}not (supported|enabled)|(unsupported|unknown|unrecognized) (param|request arg)"
    r"|max_(completion_|output_)?tokens|HTTP (3\d\d|404|405)|is not trusted|through this proxy"
    r"|sent an \w+ of more than",
    re.IGNORECASE,
)
_OF_SIZE = re.compile(
    r"tokens|context (window|length|size)|too (long|many)|many-image|(input|prompt|request|body).{0,20}(length|large)",
    re.IGNORECASE,
)
_OF_CONTENT = re.compile(r"filter|policy|inspect|moderat|safety|sensitive|flagged|inappropriate|blocked", re.IGNORECASE)

Withheld: TypeAlias = Mapping[str, int]
"""By name, how many bytes of an item are still shown. Only a result is shown in part."""


@frozen
class Item:
    """Something in the history that can be withheld. Its name is the same in every request.

    `is_new` says that no accepted request has held it, and `is_task` that it is of a prompt that is being worked on.
    """

    name: str
    kind: Literal["text", "arguments", "result", "file"]
    size: int
    is_new: bool
    is_task: bool = False


@frozen
class Refused:
    """`items` have their whole sizes, oldest first. `attempts` counts the remedies tried since the last answer."""

    error: Failure
    items: tuple[Item, ...]
    withheld: Withheld
    attempts: int
    can_compact: bool


@frozen
class Remedy:
    """First `withheld` replaces what is withheld, and then comes the `action`."""

    action: Literal["send", "compact", "fail"]
    withheld: Withheld


def remedy_for(refused: Refused) -> Remedy:
    is_overflow, message = refused.error.type == "context_overflow", refused.error.message
    if refused.attempts >= MAX_REMEDIES or (not is_overflow and _OF_SETTINGS.search(message)):
        return Remedy("fail", _without_suspects(refused))
    if (is_overflow or _OF_SIZE.search(message)) and (smaller := _smaller(refused)):
        return smaller
    if not is_overflow and (suspects := _next_suspects(refused)):
        return Remedy("send", {**refused.withheld, **suspects})
    return Remedy("compact" if refused.can_compact else "fail", _without_suspects(refused))


def shown_size(item: Item, withheld: Withheld) -> int:
    return withheld.get(item.name, item.size)


def cut_results(items: Iterable[Item], withheld: Withheld, most_bytes: int) -> dict[str, int]:
    """The sizes that make the new results fit `most_bytes`. What the short ones leave is shared equally."""
    results = sorted((shown_size(each, withheld), each.name) for each in items if each.is_new and each.kind == "result")
    sizes = {}
    for index, (size, name) in enumerate(results):
        share = max(most_bytes // (len(results) - index), 5 * LEAST_RESULT_BYTES // len(results), LEAST_RESULT_BYTES)
        most_bytes -= min(share, size)
        if size > share + LEAST_RESULT_BYTES:
            sizes[name] = share
    return sizes


def _smaller(refused: Refused) -> Remedy | None:
    """Takes from whatever is largest: files, new results or the older history."""
    items, withheld = refused.items, refused.withheld
    files = sum(shown_size(each, withheld) for each in items if each.kind == "file")
    rest = sum(shown_size(each, withheld) for each in items) - files
    results = sum(shown_size(each, withheld) for each in items if each.is_new and each.kind == "result")
    if files > rest and (older := _older_files(refused, min(files // 2, MAX_KEPT_FILE_BYTES))):
        return Remedy("send", {**withheld, **older})
    shorter = cut_results(items, withheld, results // 3)
    if refused.can_compact and not (shorter and 2 * results > rest):
        return Remedy("compact", withheld)
    return Remedy("send", {**withheld, **shorter}) if shorter else None


def _older_files(refused: Refused, kept_bytes: int) -> dict[str, int]:
    files = [each for each in refused.items if each.kind == "file" and shown_size(each, refused.withheld)]
    left, older = sum(each.size for each in files), {}
    for each in files:
        if left > kept_bytes and not each.is_task:
            older[each.name] = 0
            left -= each.size
    return older


def _next_suspects(refused: Refused) -> dict[str, int]:
    """Files are refused most often, and the model's own words least."""
    withheld, blames_content = refused.withheld, _OF_CONTENT.search(refused.error.message)
    new = [each for each in refused.items if each.is_new and shown_size(each, withheld)]
    if files := [each.name for each in new if each.kind == "file"]:
        return dict.fromkeys(files, 0)
    results = [each for each in new if each.kind == "result"]
    too_long = [each for each in results if each.size > LONG_RESULT_BYTES and each.name not in withheld]
    if too_long and not blames_content:
        return {each.name: each.size // 3 for each in too_long}
    return {each.name: 0 for each in results or new if not each.is_task}


def _without_suspects(refused: Refused) -> Withheld:
    """An overflow withholds on no suspicion: its cuts are still needed."""
    if refused.error.type == "context_overflow":
        return refused.withheld
    new = {each.name for each in refused.items if each.is_new}
    return {name: size for name, size in refused.withheld.items() if name not in new}
