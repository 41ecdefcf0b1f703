-- The schema at the migration `accounts`. Never edit it.
CREATE TABLE migration (id TEXT PRIMARY KEY, applied_at TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE event ( session_id TEXT NOT NULL, seq BIGINT NOT NULL, id TEXT NOT NULL, type TEXT NOT NULL, version
    INTEGER NOT NULL, time TEXT NOT NULL, ending INTEGER NOT NULL, data TEXT NOT NULL, checksum BIGINT,
    micros BIGINT, PRIMARY KEY (session_id, seq) );
CREATE TABLE session ( id TEXT PRIMARY KEY, created_at TEXT NOT NULL, status TEXT NOT NULL, seq BIGINT NOT NULL, owner
    TEXT, state TEXT NOT NULL,
    owned_by TEXT, parent_id TEXT );
CREATE INDEX session_by_owner ON session (owned_by, created_at, id) WHERE owned_by IS NOT NULL;
CREATE INDEX session_by_parent ON session (parent_id, created_at, id) WHERE parent_id IS NOT NULL;
CREATE INDEX session_by_age ON session (created_at, id);
CREATE INDEX session_waiting ON session (created_at, id) WHERE status IN ('waiting', 'lacks_agent');
CREATE INDEX session_failed ON session (created_at, id) WHERE status = 'failed';
CREATE INDEX session_unfinished ON session (created_at, id) WHERE status IN ('running', 'lacks_agent');
CREATE TABLE session_input ( session_id TEXT NOT NULL, admitted_seq BIGINT NOT NULL, id TEXT NOT NULL, delivery TEXT NOT
    NULL, synthetic INTEGER NOT NULL, state TEXT NOT NULL, promoted_seq BIGINT,
    has_metadata INTEGER NOT NULL DEFAULT 0, due_seq BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (session_id, admitted_seq)
    );
CREATE UNIQUE INDEX session_input_by_id ON session_input (id);
CREATE TABLE message ( session_id TEXT NOT NULL, seq BIGINT NOT NULL, id TEXT, admitted_seq BIGINT, data TEXT,
    through_seq BIGINT, model TEXT, cost TEXT, PRIMARY
    KEY (session_id, seq) );
CREATE INDEX message_by_id ON message (id) WHERE id IS NOT NULL;
CREATE TABLE permission ( id TEXT PRIMARY KEY, session_id TEXT NOT NULL, seq BIGINT NOT NULL, asked_at TEXT NOT NULL,
    reply TEXT ) WITHOUT ROWID;
CREATE INDEX permission_by_session ON permission (session_id, seq);
CREATE TABLE tool_output ( session_id TEXT NOT NULL, call_id TEXT NOT NULL, output TEXT NOT NULL, PRIMARY KEY
    (session_id, call_id) );
CREATE TABLE keyed_state ( namespace TEXT NOT NULL, key TEXT NOT NULL, version BIGINT NOT NULL, revision BIGINT NOT
    NULL, value TEXT, owner TEXT, PRIMARY KEY (namespace, key) );
CREATE UNIQUE INDEX keyed_state_by_revision ON keyed_state (revision);
CREATE TABLE lease ( owner TEXT PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL, drains INTEGER NOT NULL ) WITHOUT
    ROWID;
CREATE TABLE user_token ( hash TEXT PRIMARY KEY, tenant TEXT NOT NULL,
    user_id TEXT NOT NULL, may_approve INTEGER NOT NULL, expires_at TEXT NOT NULL ) WITHOUT ROWID;
CREATE INDEX user_token_by_user ON user_token (tenant, user_id);
CREATE INDEX user_token_by_expiry ON user_token (expires_at);
CREATE TABLE wait ( session_id TEXT NOT NULL, call_id TEXT NOT NULL, seq BIGINT NOT NULL,
    since TEXT NOT NULL, kind TEXT NOT NULL, PRIMARY KEY (session_id, call_id) ) WITHOUT ROWID;
CREATE INDEX wait_by_age ON wait (since, seq, session_id);
CREATE INDEX wait_by_kind ON wait (kind, since, seq, session_id);
CREATE TABLE signal ( session_id TEXT NOT NULL, seq BIGINT NOT NULL, id TEXT, name TEXT NOT NULL,
    fingerprint TEXT NOT NULL, kept INTEGER NOT NULL, PRIMARY KEY (session_id, seq) ) WITHOUT ROWID;
CREATE UNIQUE INDEX signal_by_id ON signal (session_id, id) WHERE id IS NOT NULL;
CREATE TABLE send ( session_id TEXT NOT NULL, key TEXT NOT NULL, due_at TEXT NOT NULL,
    kind TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (session_id, key) );
CREATE INDEX send_by_time ON send (due_at);

CREATE TABLE blob (hash TEXT PRIMARY KEY, data TEXT NOT NULL);

CREATE TABLE blob_use (session_id TEXT NOT NULL, hash TEXT NOT NULL, PRIMARY KEY (session_id, hash)) WITHOUT ROWID;
CREATE INDEX blob_use_by_hash ON blob_use (hash);

CREATE TABLE file_change (
    session_id TEXT NOT NULL, seq BIGINT NOT NULL, place TEXT NOT NULL, size BIGINT NOT NULL,
    data TEXT NOT NULL, content TEXT, PRIMARY KEY (session_id, seq)
);
CREATE INDEX file_change_by_place ON file_change (session_id, place, seq);

CREATE TABLE search (
    id INTEGER PRIMARY KEY, session_id TEXT NOT NULL, seq BIGINT NOT NULL, message_id TEXT, time TEXT NOT NULL,
    UNIQUE (session_id, seq)
);

CREATE TABLE unindexed (session_id TEXT PRIMARY KEY, after_seq BIGINT NOT NULL) WITHOUT ROWID;
CREATE TABLE offer (
    tree TEXT NOT NULL, key TEXT NOT NULL, fingerprint TEXT NOT NULL, session_id TEXT NOT NULL,
    call_id TEXT NOT NULL, seq BIGINT NOT NULL, cause TEXT NOT NULL, until TEXT NOT NULL,
    PRIMARY KEY (tree, key, fingerprint)
) WITHOUT ROWID;
CREATE INDEX offer_by_fingerprint ON offer (tree, fingerprint);
CREATE INDEX offer_by_session ON offer (session_id);

CREATE TABLE background (
    session_id TEXT NOT NULL, call_id TEXT NOT NULL, node TEXT, command TEXT NOT NULL, output TEXT NOT NULL,
    PRIMARY KEY (session_id, call_id)
);
CREATE INDEX background_running ON background (node) WHERE node IS NOT NULL;

CREATE TABLE feed (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE notice (
    session_id TEXT NOT NULL, feed TEXT NOT NULL, seq BIGINT NOT NULL, part BIGINT NOT NULL,
    log TEXT NOT NULL, owner TEXT, created_at TEXT NOT NULL, held_until TEXT, data TEXT,
    PRIMARY KEY (session_id, feed, seq, part)
) WITHOUT ROWID;
CREATE INDEX notice_by_turn ON notice (feed, held_until, created_at);
CREATE INDEX keyed_state_by_owner ON keyed_state (owner) WHERE owner IS NOT NULL;
CREATE TABLE account (
    id TEXT PRIMARY KEY, session_id TEXT, agent TEXT, budget TEXT NOT NULL, spent TEXT NOT NULL,
    is_shared INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX account_by_session ON account (session_id);
CREATE TABLE reservation (
    account_id TEXT NOT NULL, session_id TEXT NOT NULL, tokens BIGINT NOT NULL, cost BIGINT NOT NULL,
    cost_e8 BIGINT NOT NULL, cost_e16 BIGINT NOT NULL, cost_e24 BIGINT NOT NULL,
    PRIMARY KEY (account_id, session_id)
) WITHOUT ROWID;
CREATE INDEX reservation_by_session ON reservation (session_id);
CREATE TABLE owner_limit (owner TEXT PRIMARY KEY, limits TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE recent_prompt (
    owner TEXT NOT NULL, time TEXT NOT NULL, event_id TEXT NOT NULL, PRIMARY KEY (owner, time, event_id)
) WITHOUT ROWID;
CREATE TABLE daily_usage (
    owner TEXT NOT NULL, day TEXT NOT NULL, model TEXT NOT NULL, node TEXT NOT NULL, steps BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL, cache_read_tokens BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL, estimated_tokens BIGINT NOT NULL, cost BIGINT NOT NULL,
    cost_e8 BIGINT NOT NULL, cost_e16 BIGINT NOT NULL, cost_e24 BIGINT NOT NULL,
    PRIMARY KEY (owner, day, model, node)
) WITHOUT ROWID;
CREATE INDEX daily_usage_by_day ON daily_usage (day, owner, model);
