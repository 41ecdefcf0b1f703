"""Images and files are stored once, apart from the rows that hold them, and go with the last session that uses them.

In a stored row, a reference takes the place of the base64 text, and reading puts the text back. So nothing above this
knows of blobs: an event is the same on the wire, in an export and to its checksum. A reference spells its slashes
`\\/`, which the JSON encoder never does, so no text of a user's can pass for one.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tercet.actors.storage.engines.database import Sql, insert, one, select_in
from tercet.schema.errors import Damaged

Blobs: TypeAlias = dict[str, str]
"""Base64 text, by its hash."""
Lock: TypeAlias = Callable[[Sql, Sequence[str]], None]

_INLINE = re.compile(r'("media_type":"[^"\\]*","data":")([A-Za-z0-9+/=]+)"')
_MARK = '"\\/blob'
_REFERENCE = re.compile(r'"\\/blob\\/([0-9a-f]{64})\\/([0-9]+)"')


def take_out(text: str, found: Blobs) -> str:
    def refer(match: re.Match[str]) -> str:
        found[hash := hashlib.sha256(match[2].encode()).hexdigest()] = match[2]
        return f'{match[1]}\\/blob\\/{hash}\\/{len(match[2])}"'

    return _INLINE.sub(refer, text) if '"media_type":"' in text else text


def put_back(sql: Sql, session_id: str, text: str) -> str:
    def fetch(match: re.Match[str]) -> str:
        statement = "SELECT b.data FROM blob_use u JOIN blob b ON b.hash = u.hash WHERE u.session_id = ? AND u.hash = ?"
        if (row := one(sql.execute(statement, (session_id, match[1])))) is None:
            raise Damaged(f"{session_id} has lost a file: restore a backup, or delete the session")
        return f'"{row[0]}"'

    return _REFERENCE.sub(fetch, text) if _MARK in text else text


def whole_size(text: str) -> int:
    return len(text) + (sum(int(size) for _, size in _REFERENCE.findall(text)) if _MARK in text else 0)


def write(sql: Sql, by_session: dict[str, Blobs], lock: Lock | None) -> None:
    wanted = {hash: data for blobs in by_session.values() for hash, data in blobs.items()}
    if lock:
        lock(sql, sorted(wanted))
    stored = {hash for (hash,) in select_in(sql, "SELECT hash FROM blob WHERE hash IN ({keys})", list(wanted))}
    for hash in sorted(wanted.keys() - stored):
        sql.execute("INSERT INTO blob (hash, data) VALUES (?, ?)", (hash, wanted[hash]))
    uses = [(session_id, hash) for session_id, blobs in by_session.items() for hash in blobs]
    insert(sql, "INSERT INTO blob_use (session_id, hash)", uses, "ON CONFLICT (session_id, hash) DO NOTHING")


def release(sql: Sql, session_id: str, lock: Lock) -> None:
    hashes = sorted(hash for (hash,) in sql.execute("SELECT hash FROM blob_use WHERE session_id = ?", (session_id,)))
    if hashes:
        lock(sql, hashes)
        sql.execute("DELETE FROM blob_use WHERE session_id = ?", (session_id,))
        unused = "NOT EXISTS (SELECT 1 FROM blob_use WHERE blob_use.hash = blob.hash)"
        select_in(sql, f"DELETE FROM blob WHERE hash IN ({{keys}}) AND {unused} RETURNING hash", hashes)
