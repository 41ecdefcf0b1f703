"""Ids: a prefix, then 1 to 120 of `A-Z a-z 0-9 _ . : -`."""

import functools
import hashlib
import os
import random
import re
import time

from tercet.schema.errors import InvalidParams

# Ids are no secrets, and `os.urandom` would give up the GIL for each one.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


class IdType:
    """Makes and checks the ids of one prefix."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._matches = re.compile(rf"{prefix}[A-Za-z0-9_.:-]{{1,120}}").fullmatch

    def create(self) -> str:
        """A new id. It starts with the time, so that an index of ids grows at its end."""
        return self.prefix + hex(time.time_ns() >> 26 << 56 | _random.getrandbits(56))[2:]

    def check(self, value: object, field: str) -> str:
        """Returns `value` if it is such an id."""
        if isinstance(value, str) and self._matches(value):
            return value
        raise InvalidParams(f"{field} must be {self.prefix!r} and 1 to 120 of A-Z a-z 0-9 _ . : -, not {value!r:.60}")


SessionId = IdType("ses_")
MessageId = IdType("msg_")
EventId = IdType("evt_")
CallId = IdType("call_")
PermissionId = IdType("per_")
SignalId = IdType("sig_")


def event_id(session_id: str, seq: int, time: str) -> str:
    """The id of an event that is made here. It follows from the event's row, so it is not stored: never change it."""
    return f"{_event_prefix(session_id, time)}{seq:x}"


@functools.lru_cache(1024)
def _event_prefix(session_id: str, time: str) -> str:
    return "evt_" + hashlib.blake2b(f"{session_id} {time}".encode(), digest_size=10).hexdigest()
