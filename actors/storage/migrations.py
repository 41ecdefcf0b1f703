"""The stored schema. A released migration is never edited: a change is a new entry at the end."""

from collections.abc import Callable

import trio

from tercet.actors.storage import offers
from tercet.actors.storage.engines import schemas
from tercet.actors.storage.engines.database import Database, Dialect, Sql
from tercet.actors.storage.leases import lease
from tercet.schema.errors import NotFound, Unavailable
from tercet.schema.events import timestamp

# `{key}` is text that sorts by byte, `{clustered}` stores a table in the order of its primary key, and `{random}` is
# 32 random hexadecimal digits. `{call_id}` is that field of the event `e`, or null if the event is damaged.
# The busy tables are not clustered: a batch then appends to a few pages, instead of dirtying some for each session.
_WORDS: dict[Dialect, dict[str, str]] = {
    "sqlite": {
        "key": "TEXT",
        "clustered": "WITHOUT ROWID",
        "random": "lower(hex(randomblob(16)))",
        "call_id": "CASE WHEN json_valid(e.data) THEN json_extract(e.data, '$.call_id') END",
        "search_key": "id INTEGER PRIMARY KEY",
        # The first search makes the FTS5 table, so that a host's SQLite needs FTS5 only for that.
        "search_index": "SELECT 1",
    },
    "postgres": {
        "key": 'TEXT COLLATE "C"',
        "clustered": "",
        "random": "replace(gen_random_uuid()::text, '-', '')",
        "call_id": """substring(e.data FROM '"call_id":"([^"]+)"')""",
        "search_key": "words TSVECTOR NOT NULL",
        "search_index": "CREATE INDEX search_by_words ON search USING GIN (words)",
    },
}
_LIST_TABLES: dict[Dialect, str] = {
    "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'",
    "postgres": "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()",
}
_FIRST_TABLES = 10
_MIGRATION_LOCK = 0x746572636574

TABLES = frozenset(
    {
        "migration",
        "meta",
        "event",
        "session",
        "session_input",
        "message",
        "permission",
        "tool_output",
        "keyed_state",
        "lease",
        "user_token",
        "wait",
        "signal",
        "send",
        "offer",
        "blob",
        "blob_use",
        "file_change",
        "background",
        "search",
        "unindexed",
        "feed",
        "notice",
        "account",
        "reservation",
        "owner_limit",
        "recent_prompt",
        "daily_usage",
    }
)
"""What the migrations add up to."""

MIGRATIONS: dict[str, tuple[str | Callable[[Sql], None], ...]] = {
    "20261225000000_initial": (
        "CREATE TABLE migration (id {key} PRIMARY KEY, applied_at TEXT NOT NULL) {clustered}",
        "CREATE TABLE meta (name {key} PRIMARY KEY, value TEXT NOT NULL) {clustered}",
        """CREATE TABLE event (
            session_id {key} NOT NULL, seq BIGINT NOT NULL, id TEXT NOT NULL, type TEXT NOT NULL,
            version INTEGER NOT NULL, time TEXT NOT NULL, ending INTEGER NOT NULL, data TEXT NOT NULL,
            PRIMARY KEY (session_id, seq)
        )""",
        """CREATE TABLE session (
            id {key} PRIMARY KEY, created_at {key} NOT NULL, status TEXT NOT NULL, seq BIGINT NOT NULL, owner TEXT,
            state TEXT NOT NULL
        )""",
        "CREATE INDEX session_by_age ON session (created_at, id)",
        "CREATE INDEX session_running ON session (created_at, id) WHERE status = 'running'",
        """CREATE TABLE session_input (
            session_id {key} NOT NULL, admitted_seq BIGINT NOT NULL, id {key} NOT NULL, delivery TEXT NOT NULL,
            synthetic INTEGER NOT NULL, state TEXT NOT NULL, promoted_seq BIGINT,
            PRIMARY KEY (session_id, admitted_seq)
        )""",
        "CREATE UNIQUE INDEX session_input_by_id ON session_input (id)",
        """CREATE TABLE message (
            session_id {key} NOT NULL, seq BIGINT NOT NULL, id {key}, admitted_seq BIGINT, data TEXT,
            PRIMARY KEY (session_id, seq)
        )""",
        "CREATE INDEX message_by_id ON message (id) WHERE id IS NOT NULL",
        """CREATE TABLE permission (
            id {key} PRIMARY KEY, session_id {key} NOT NULL, seq BIGINT NOT NULL, asked_at {key} NOT NULL, reply TEXT
        ) {clustered}""",
        "CREATE INDEX permission_by_session ON permission (session_id, seq)",
        "CREATE INDEX permission_open ON permission (asked_at, seq) WHERE reply IS NULL",
        """CREATE TABLE tool_output (
            session_id {key} NOT NULL, call_id {key} NOT NULL, output TEXT NOT NULL, PRIMARY KEY (session_id, call_id)
        )""",
        """CREATE TABLE keyed_state (
            namespace {key} NOT NULL, key {key} NOT NULL, version BIGINT NOT NULL, revision BIGINT NOT NULL, value TEXT,
            PRIMARY KEY (namespace, key)
        )""",
        "CREATE UNIQUE INDEX keyed_state_by_revision ON keyed_state (revision)",
        """CREATE TABLE lease (
            owner {key} PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL, drains INTEGER NOT NULL
        ) {clustered}""",
        "INSERT INTO meta (name, value) VALUES ('state_revision', '0'), ('store_id', {random})",
    ),
    "20261229000000_checksums": (
        "ALTER TABLE event ADD COLUMN checksum BIGINT",
        "CREATE INDEX session_unfinished ON session (created_at, id) WHERE status IN ('running', 'lacks_agent')",
        "DROP INDEX session_running",
    ),
    "20261229120000_owners": (
        "ALTER TABLE session ADD COLUMN owned_by {key}",
        "ALTER TABLE session ADD COLUMN parent_id {key}",
        "CREATE INDEX session_by_owner ON session (owned_by, created_at, id) WHERE owned_by IS NOT NULL",
        "CREATE INDEX session_by_parent ON session (parent_id, created_at, id) WHERE parent_id IS NOT NULL",
        "ALTER TABLE session_input ADD COLUMN has_metadata INTEGER NOT NULL DEFAULT 0",
        """CREATE TABLE user_token (
            hash {key} PRIMARY KEY, tenant {key} NOT NULL, user_id {key} NOT NULL, may_approve INTEGER NOT NULL,
            expires_at {key} NOT NULL
        ) {clustered}""",
        "CREATE INDEX user_token_by_user ON user_token (tenant, user_id)",
        "CREATE INDEX user_token_by_expiry ON user_token (expires_at)",
    ),
    "20261230000000_waiting": (
        "ALTER TABLE session_input ADD COLUMN due_seq BIGINT NOT NULL DEFAULT 0",
        """CREATE TABLE wait (
            session_id {key} NOT NULL, call_id {key} NOT NULL, seq BIGINT NOT NULL, since {key} NOT NULL,
            kind TEXT NOT NULL, PRIMARY KEY (session_id, call_id)
        ) {clustered}""",
        "CREATE INDEX wait_by_age ON wait (since, seq, session_id)",
        "CREATE INDEX wait_by_kind ON wait (kind, since, seq, session_id)",
        """INSERT INTO wait (session_id, call_id, seq, since, kind)
            SELECT p.session_id, coalesce({call_id}, p.id), p.seq, p.asked_at, 'approval'
            FROM permission p JOIN event e ON e.session_id = p.session_id AND e.seq = p.seq WHERE p.reply IS NULL""",
        "DROP INDEX permission_open",
        """CREATE TABLE signal (
            session_id {key} NOT NULL, seq BIGINT NOT NULL, id {key}, name TEXT NOT NULL, fingerprint TEXT NOT NULL,
            kept INTEGER NOT NULL, PRIMARY KEY (session_id, seq)
        ) {clustered}""",
        "CREATE UNIQUE INDEX signal_by_id ON signal (session_id, id) WHERE id IS NOT NULL",
        """CREATE TABLE send (
            session_id {key} NOT NULL, key {key} NOT NULL, due_at {key} NOT NULL, kind TEXT NOT NULL,
            data TEXT NOT NULL, PRIMARY KEY (session_id, key)
        )""",
        "CREATE INDEX send_by_time ON send (due_at)",
    ),
    "20261230010000_blobs": (
        "CREATE TABLE blob (hash {key} PRIMARY KEY, data TEXT NOT NULL)",
        """CREATE TABLE blob_use (
            session_id {key} NOT NULL, hash {key} NOT NULL, PRIMARY KEY (session_id, hash)
        ) {clustered}""",
        "CREATE INDEX blob_use_by_hash ON blob_use (hash)",
    ),
    "20261230020000_history": (
        """CREATE TABLE file_change (
            session_id {key} NOT NULL, seq BIGINT NOT NULL, place {key} NOT NULL, size BIGINT NOT NULL,
            data TEXT NOT NULL, content TEXT, PRIMARY KEY (session_id, seq)
        )""",
        "CREATE INDEX file_change_by_place ON file_change (session_id, place, seq)",
        """CREATE TABLE search (
            {search_key}, session_id {key} NOT NULL, seq BIGINT NOT NULL, message_id TEXT, time {key} NOT NULL,
            UNIQUE (session_id, seq)
        )""",
        "{search_index}",
        "CREATE TABLE unindexed (session_id {key} PRIMARY KEY, after_seq BIGINT NOT NULL) {clustered}",
        "INSERT INTO unindexed (session_id, after_seq) SELECT id, 0 FROM session",
    ),
    "20261230030000_compact_rows": (
        "ALTER TABLE event ADD COLUMN micros BIGINT",
        "ALTER TABLE message ADD COLUMN through_seq BIGINT",
        "ALTER TABLE message ADD COLUMN model TEXT",
        "ALTER TABLE message ADD COLUMN cost TEXT",
    ),
    # It also keeps out earlier releases, which would run sessions without what those remember.
    "20270101000000_setups": ("CREATE INDEX session_failed ON session (created_at, id) WHERE status = 'failed'",),
    "20270101010000_offers": (
        """CREATE TABLE offer (
            tree {key} NOT NULL, key {key} NOT NULL, fingerprint {key} NOT NULL, session_id {key} NOT NULL,
            call_id TEXT NOT NULL, seq BIGINT NOT NULL, cause TEXT NOT NULL, until TEXT NOT NULL,
            PRIMARY KEY (tree, key, fingerprint)
        ) {clustered}""",
        "CREATE INDEX offer_by_fingerprint ON offer (tree, fingerprint)",
        "CREATE INDEX offer_by_session ON offer (session_id)",
        offers.move_from_heads,
    ),
    "20270101020000_background": (
        """CREATE TABLE background (
            session_id {key} NOT NULL, call_id {key} NOT NULL, node TEXT, command TEXT NOT NULL, output TEXT NOT NULL,
            PRIMARY KEY (session_id, call_id)
        )""",
        "CREATE INDEX background_running ON background (node) WHERE node IS NOT NULL",
    ),
    "20270101030000_listings": (
        "CREATE INDEX session_waiting ON session (created_at, id) WHERE status IN ('waiting', 'lacks_agent')",
    ),
    "20270101040000_feed": (
        "CREATE TABLE feed (name {key} PRIMARY KEY) {clustered}",
        """CREATE TABLE notice (
            session_id {key} NOT NULL, feed {key} NOT NULL, seq BIGINT NOT NULL, part BIGINT NOT NULL,
            log TEXT NOT NULL, owner TEXT, created_at {key} NOT NULL, held_until {key}, data TEXT,
            PRIMARY KEY (session_id, feed, seq, part)
        ) {clustered}""",
        "CREATE INDEX notice_by_turn ON notice (feed, held_until, created_at)",
        "ALTER TABLE keyed_state ADD COLUMN owner {key}",
        "CREATE INDEX keyed_state_by_owner ON keyed_state (owner) WHERE owner IS NOT NULL",
    ),
    "20270101050000_accounts": (
        """CREATE TABLE account (
            id {key} PRIMARY KEY, session_id {key}, agent TEXT, budget TEXT NOT NULL, spent TEXT NOT NULL,
            is_shared INTEGER NOT NULL DEFAULT 0
        ) {clustered}""",
        "CREATE INDEX account_by_session ON account (session_id)",
        """CREATE TABLE reservation (
            account_id {key} NOT NULL, session_id {key} NOT NULL, tokens BIGINT NOT NULL, cost BIGINT NOT NULL,
            cost_e8 BIGINT NOT NULL, cost_e16 BIGINT NOT NULL, cost_e24 BIGINT NOT NULL,
            PRIMARY KEY (account_id, session_id)
        ) {clustered}""",
        "CREATE INDEX reservation_by_session ON reservation (session_id)",
        "CREATE TABLE owner_limit (owner {key} PRIMARY KEY, limits TEXT NOT NULL) {clustered}",
        """CREATE TABLE recent_prompt (
            owner {key} NOT NULL, time {key} NOT NULL, event_id {key} NOT NULL, PRIMARY KEY (owner, time, event_id)
        ) {clustered}""",
        """CREATE TABLE daily_usage (
            owner {key} NOT NULL, day {key} NOT NULL, model {key} NOT NULL, node {key} NOT NULL, steps BIGINT NOT NULL,
            input_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL, cache_read_tokens BIGINT NOT NULL,
            cache_write_tokens BIGINT NOT NULL, estimated_tokens BIGINT NOT NULL, cost BIGINT NOT NULL,
            cost_e8 BIGINT NOT NULL, cost_e16 BIGINT NOT NULL, cost_e24 BIGINT NOT NULL,
            PRIMARY KEY (owner, day, model, node)
        ) {clustered}""",
        "CREATE INDEX daily_usage_by_day ON daily_usage (day, owner, model)",
    ),
}
SUPERSEDED = "a newer Tercet has migrated the database, so this node has stopped: upgrade it"
OLD_NODES_SECONDS = 30
_LAST_UNFENCED = "20261230030000_compact_rows"
"""The nodes of releases up to this migration do not notice a later one."""


class _OldNodes(Unavailable):
    pass


class NoStore(NotFound):
    """There is no store, and none is to be made."""


def missing(sql: Sql, dialect: Dialect, name: str) -> list[str]:
    """The migrations still to apply. It only reads, and refuses a database that is foreign or newer."""
    tables = {row[0] for row in sql.execute(_LIST_TABLES[dialect], ())}
    if not tables:
        return list(MIGRATIONS)
    # Another program's journal may have other columns.
    ours = "migration" in tables and len(tables & TABLES) > _FIRST_TABLES // 2
    applied = {row[0] for row in sql.execute("SELECT * FROM migration", ())} if ours else set()
    if not applied:
        place, kind = (f"the store's schema in {name}", "schema") if dialect == "postgres" else (name, "database")
        raise Unavailable(f"{place} holds tables that are not Tercet's, and was left untouched: use an empty {kind}")
    if unknown := applied - MIGRATIONS.keys():
        raise Unavailable(
            f"{name} was written by a newer Tercet (migration {min(map(str, unknown))!r:.60}), and was left untouched: "
            "upgrade Tercet, or restore a backup"
        )
    due = [id for id in MIGRATIONS if id not in applied]
    if not due and (lost := TABLES - tables):
        raise Unavailable(f"{name} has lost its table {min(lost)}, and was left untouched: restore it from a backup")
    return due


async def migrate(database: Database, name: str, *, creates: bool = True) -> None:
    """Commits each missing migration with its journal row. Processes that start together take turns."""

    def apply_next(sql: Sql) -> bool:
        if database.dialect == "postgres":
            sql.execute("SET LOCAL lock_timeout = '60s'", ())
            sql.execute("SET LOCAL statement_timeout = '1h'", ())
            sql.execute("SELECT pg_advisory_xact_lock(?)", (_MIGRATION_LOCK,))
        is_there = database.dialect != "postgres" or schemas.ensure(sql, creates=creates)
        due = missing(sql, database.dialect, name) if is_there else list(MIGRATIONS)
        if not creates and len(due) == len(MIGRATIONS):
            raise NoStore(f"{name} is empty, and was left untouched: choose the one that has your sessions")
        if due and database.dialect == "postgres" and len(due) < len(MIGRATIONS):
            _keep_others_out(sql, due[0])
        for id in due[:1]:
            try:
                apply(sql, database.dialect, id)
            except Exception as error:
                cause = " ".join(str(error).split())
                raise Unavailable(
                    f"migration {id} failed ({cause}), so {name} was left as it was: remove the cause, and start again"
                ) from error
        return len(due) > 1

    has_more, deadline = True, trio.current_time() + OLD_NODES_SECONDS
    while has_more:
        try:
            has_more = await database.transaction(apply_next)
        except _OldNodes:
            if trio.current_time() >= deadline:
                raise
            await trio.sleep(0.25)


def _keep_others_out(sql: Sql, id: str) -> None:
    """A node's writes wait for this lock, and are refused after it. An older node must be gone."""
    if max(each for each in MIGRATIONS if each < id) <= _LAST_UNFENCED and lease.live_nodes(sql):
        raise _OldNodes("nodes of an earlier Tercet are using the database, which was left untouched: stop them first")
    sql.execute("LOCK TABLE migration IN SHARE MODE", ())


def apply(sql: Sql, dialect: Dialect, id: str) -> None:
    for statement in MIGRATIONS[id]:
        if callable(statement):
            statement(sql)
        else:
            sql.execute(statement.format(**_WORDS[dialect]), ())
    # An engine may keep a write's error back until a statement that gives rows.
    list(sql.execute("INSERT INTO migration (id, applied_at) VALUES (?, ?) RETURNING id", (id, timestamp())))
