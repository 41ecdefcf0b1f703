"""Times as callers give them: instants, lengths of time and cron expressions."""

import contextlib
import re
from datetime import datetime, timedelta

from tercet.schema.arguments import check_name
from tercet.schema.errors import InvalidParams
from tercet.schema.events import timestamp

MAX_SECONDS = 100 * 365 * 86_400
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def read_time(given: str | datetime, field: str) -> str:
    """An RFC 3339 time in the one spelling that is stored, because times are compared as text."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if (time := given if isinstance(given, datetime) else datetime.fromisoformat(given)).utcoffset() is not None:
            return timestamp(time)
    shown = given.isoformat() if isinstance(given, datetime) else given
    raise InvalidParams(
        f"{field} must be a time with its zone or offset, such as 2026-01-31T08:00:00Z, not {shown!r:.60}"
    )


def check_seconds(value: object, field: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_SECONDS:
        raise InvalidParams(f"{field} must be a number of seconds from 0 to {MAX_SECONDS:,}, not {value!r:.60}")
    return float(value)


def after(time: str, seconds: float) -> str:
    return timestamp(datetime.fromisoformat(time) + timedelta(seconds=seconds))


def seconds_until(time: str, now: str | None = None) -> float:
    return (datetime.fromisoformat(time) - datetime.fromisoformat(now or timestamp())).total_seconds()


def next_firing(cron: str, timezone: str, now: str) -> str:
    """Raises `InvalidParams` for an expression or a zone that gives none."""
    import zoneinfo

    import cronsim

    try:
        zone = zoneinfo.ZoneInfo(check_name(timezone, "timezone", 128))
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidParams(f"timezone {timezone!r} is unknown: use a name such as UTC or Europe/Paris") from None
    fields = _SHORTHANDS.get(check_name(cron, "cron", 512).strip().lower(), cron).split()
    if len(fields) == 5:
        fields[4] = re.sub(r"(?i)(?<!sun)(?<!0)-(sun|0)\b", "-7", fields[4])  # As in SAT-SUN.
    cause = f"it has {len(fields)} fields"
    try:
        if len(fields) == 5:
            firings = cronsim.CronSim(" ".join(fields), datetime.fromisoformat(now).astimezone(zone))
            # In an hour that the clocks repeat, a time of day may have passed already.
            return next(time for time in map(timestamp, firings) if time > now)
    except (cronsim.CronSimError, ValueError) as error:
        cause = str(error).lower()
    except StopIteration:
        cause = "that day never comes"
    raise InvalidParams(
        f"cron {cron!r:.80} cannot be used ({cause}): "
        "give minute, hour, day, month and weekday, as in '30 9 * * MON-FRI'"
    )
