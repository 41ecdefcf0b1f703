"""Where tenants' stores are, and what can be told of one without opening its runtime."""

import contextlib
import os
import re
import sqlite3
from pathlib import Path

from tercet.actors.session.machine.sends import AT_ONCE
from tercet.actors.storage import delivery, queries
from tercet.actors.storage.engines.sqlite import FILE_NAME
from tercet.actors.storage.engines.sqlite_files import sibling
from tercet.schema.errors import InvalidParams

FOLDER = "tenants"
_is_name = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,62}[A-Za-z0-9_-])?").fullmatch


def check_tenant_name(name: str) -> str:
    if not _is_name(name):
        raise InvalidParams(
            "a tenant's name must be 1 to 64 of A-Z a-z 0-9 _ . -, start with a letter or digit, "
            f"and not end in a dot, unlike {name!r:.80}"
        )
    return name


def tenant_directory(data: Path, name: str) -> Path:
    """`Acme` is in `+acme`, so that names which differ only in case stay apart on any file system."""
    return data / FOLDER / re.sub("[A-Z]", lambda capital: f"+{capital[0].lower()}", check_tenant_name(name))


def stored_tenants(data: Path) -> list[str]:
    """The names of the tenants that have a folder. It blocks."""
    try:
        folders = sorted(os.listdir(data / FOLDER))
    except FileNotFoundError:
        return []
    names = (re.sub(r"\+([a-z])", lambda escaped: escaped[1].upper(), folder) for folder in folders)
    return [name for name in names if _is_name(name)]


def next_work(directory: Path) -> str | None:
    """When a store next has work: at once if a session is running, or if it cannot say. It only reads, and blocks."""
    path = directory / FILE_NAME
    if not os.path.exists(path):
        return None
    # A store that was closed has no log, and reading it in the usual way would leave one behind.
    mode = "mode=ro" if os.path.exists(sibling(path, "-wal")) else "immutable=1"
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?{mode}", timeout=1, uri=True)) as store:
            if queries.running(store, ("", ""), 1, None):
                return AT_ONCE
            has_sends = store.execute("SELECT 1 FROM sqlite_master WHERE name = 'send'").fetchall()
            return delivery.earliest(store) if has_sends else None
    except sqlite3.Error:
        return AT_ONCE
