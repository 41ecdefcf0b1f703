"""Users' tokens. Only a token's hash is stored, so a copy of the store lets nobody in."""

from collections.abc import Sequence

from attrs import frozen

from tercet.actors.storage.batch import Batch, Operation
from tercet.actors.storage.engines.database import Sql, select_in
from tercet.schema.events import timestamp
from tercet.schema.values import User

NEVER = "9999"
EXPIRED_AT_ONCE = 100


@frozen
class AddToken(Operation[None]):
    """It clears a few expired ones away, so that they cannot pile up."""

    hash: str
    tenant: str
    user: User
    expires_at: str

    def run(self, batch: Batch) -> None:
        expired = "SELECT hash FROM user_token WHERE expires_at < ? ORDER BY expires_at LIMIT ?"
        batch.sql.execute(f"DELETE FROM user_token WHERE hash IN ({expired})", (batch.now, EXPIRED_AT_ONCE))
        batch.sql.execute(
            "INSERT INTO user_token (hash, tenant, user_id, may_approve, expires_at) VALUES (?, ?, ?, ?, ?)",
            (self.hash, self.tenant, self.user.id, int(self.user.may_approve), self.expires_at),
        )


@frozen
class RevokeTokens(Operation[None]):
    tenant: str
    user_id: str

    def run(self, batch: Batch) -> None:
        batch.sql.execute("DELETE FROM user_token WHERE tenant = ? AND user_id = ?", (self.tenant, self.user_id))


def holders(sql: Sql, hashes: Sequence[str]) -> dict[str, tuple[str, User]]:
    """The tenant and user of each of these tokens that is still valid."""
    statement = "SELECT hash, tenant, user_id, may_approve, expires_at FROM user_token WHERE hash IN ({keys})"
    now = timestamp()
    return {row[0]: (row[1], User(row[2], bool(row[3]))) for row in select_in(sql, statement, hashes) if row[4] > now}
