"""A model or a hook gets copies of all that can be changed in place, so that it cannot alter later requests."""

import operator
from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

from attrs import evolve

from tercet.actors.session.machine.messages import with_parts
from tercet.models.model import ToolSpec
from tercet.schema.json import JsonObject, copy_json
from tercet.schema.messages import ImagePart, Message, Part, ToolPart

T = TypeVar("T")
Copier: TypeAlias = Callable[[JsonObject], JsonObject]


class Copies(Generic[T]):
    """Copies of a list that grows at its end. They are made again only after a change, which a comparison shows."""

    def __init__(self, copy: Callable[[T, Copier], T]) -> None:
        self._copy = copy
        self._reset(())

    def of(self, originals: Sequence[T]) -> tuple[T, ...]:
        if originals is not self._originals or self._kept != self._given:
            self._reset(originals)
        if len(self._copies) < len(originals):
            self._copies += tuple([self._copy(each, self._lend) for each in originals[len(self._copies) :]])
        return self._copies

    def _reset(self, originals: Sequence[T]) -> None:
        self._originals = originals
        self._copies: tuple[T, ...] = ()
        self._kept: list[JsonObject] = []
        self._given: list[JsonObject] = []

    def _lend(self, value: JsonObject) -> JsonObject:
        self._kept.append(value)
        self._given.append(copy_json(value))
        return self._given[-1]


def copy_message(message: Message, lend: Copier) -> Message:
    parts = tuple([_copy_part(part, lend) for part in message.parts])
    if message.metadata is not None:
        return evolve(message, parts=parts, metadata=lend(message.metadata))
    return message if all(map(operator.is_, parts, message.parts)) else with_parts(message, parts)


def copy_spec(spec: ToolSpec, lend: Copier) -> ToolSpec:
    return ToolSpec(spec.name, spec.description, lend(spec.parameters))


def _copy_part(part: Part, lend: Copier) -> Part:
    if isinstance(part, ToolPart):
        opaque = None if part.opaque is None else lend(part.opaque)
        return ToolPart(
            part.id, part.name, lend(part.arguments), part.status, part.output, part.error, opaque, files=part.files
        )
    return part if isinstance(part, ImagePart) or part.opaque is None else evolve(part, opaque=lend(part.opaque))
