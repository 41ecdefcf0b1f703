"""What the data of every event has."""

from typing import ClassVar


class EventData:
    """`tag` is the event's type without `PREFIX`. It is stored beside `version`."""

    __slots__ = ()
    tag: ClassVar[str]
    version: ClassVar[int] = 1
