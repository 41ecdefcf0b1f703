"""A database URL, as libpq's parameters."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tercet.schema.errors import InvalidParams

MAX_TIMEOUT_MS = 2**31 - 1


def parameters(url: str, lease_seconds: float) -> dict[str, Any]:
    """No error may repeat any of the URL: a mistake can put the password in any part of it."""
    advice = "database must be a URL such as postgresql://USER:PASSWORD@HOST:5432/NAME"
    authority, _, path = url.partition("://")[2].partition("/")
    if authority.count("@") > 1 or "@" in path.partition("?")[0]:
        raise InvalidParams(f"{advice}, with @ and / in the password written as %40 and %2F")
    try:
        given = {} if "\0" in url else conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        given = {}
    if not given or not re.fullmatch(r"[0-9,]*", str(given.get("port", ""))):
        raise InvalidParams(advice)
    if not re.fullmatch(r"[0-9]{1,6}", str(given.get("connect_timeout", 5))):
        raise InvalidParams("connect_timeout in the database URL must be a whole number of seconds")
    defaults: dict[str, Any] = {
        "connect_timeout": 5,
        "keepalives_idle": 5,
        "keepalives_interval": 2,
        "tcp_user_timeout": milliseconds(max(lease_seconds, 2)),
    }
    if "," in str(given.get("host", "")):
        defaults["target_session_attrs"] = "read-write"
    name = f"tercet {given.get('application_name', '')}".strip()
    return defaults | given | {"client_encoding": "UTF8", "application_name": name}


def milliseconds(seconds: float) -> int:
    return int(min(seconds * 1000, MAX_TIMEOUT_MS))
