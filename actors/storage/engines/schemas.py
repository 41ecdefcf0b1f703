"""Which schema of a PostgreSQL database holds the store."""

from tercet.actors.storage.engines.database import Sql
from tercet.schema.errors import InvalidParams, Unavailable

SCHEMA = "tercet"
# Unless they are named last, the temporary tables of a pooler's other clients would come first.
_LAST = ", pg_temp"
# One statement, so that another node's first migration is not taken for an application's tables. An application may
# well have a `session` or a `migration`, and a damaged store may have lost a table.
_SURVEY = f"""
    SELECT quote_ident(current_schema()), (SELECT source = 'client' FROM pg_settings WHERE name = 'search_path'),
        ARRAY(
            SELECT quote_ident(schemaname) FROM pg_tables
            WHERE tablename IN ('session_input', 'keyed_state', 'tool_output')
            AND (schemaname = ANY (current_schemas(false)) OR schemaname = '{SCHEMA}')
            GROUP BY 1 HAVING count(*) > 1 ORDER BY 1),
        to_regnamespace('{SCHEMA}') IS NULL AND has_schema_privilege(current_schema(), 'CREATE') AND NOT EXISTS (
            SELECT 1 FROM pg_class WHERE relnamespace = to_regnamespace(quote_ident(current_schema())))
"""
_RIGHTS = (
    f"SELECT has_schema_privilege(to_regnamespace(replace(current_setting('search_path'), '{_LAST}', '')), 'USAGE'), "
    "has_database_privilege(current_database(), 'CREATE'), quote_ident(current_user)"
)


def find_schema(sql: Sql) -> str:
    """The one that the URL names, or that has a store. A new store takes the default schema only if that is free."""
    [(default, is_chosen, stores, is_free)] = sql.execute(_SURVEY, ())
    if is_chosen and default is None:
        raise InvalidParams("the search_path in the database URL names no schema that this role may use: create it")
    if is_chosen:
        return str(default)
    if len(stores) > 1:
        raise InvalidParams(
            f"the schemas {' and '.join(stores)} each hold a store: "
            "choose one with options=-csearch_path%3DNAME in the database URL, or drop the other"
        )
    if stores:
        return str(stores[0])
    return str(default) if is_free else SCHEMA


def search_path(schema: str) -> str:
    return schema + _LAST


def ensure(sql: Sql, *, creates: bool) -> bool:
    """Whether the chosen schema exists. It is made if need be, which may take an administrator."""
    [(may_use, may_create, role)] = sql.execute(_RIGHTS, ())
    if may_use is None and not creates:
        return False
    if may_use is None and may_create:
        sql.execute(f"CREATE SCHEMA {SCHEMA}", ())
    elif not may_use:
        remedy = f"CREATE SCHEMA {SCHEMA} AUTHORIZATION" if may_use is None else f"GRANT ALL ON SCHEMA {SCHEMA} TO"
        raise Unavailable(f"permission denied for the schema {SCHEMA}: have an administrator run {remedy} {role}")
    return True
