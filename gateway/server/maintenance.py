"""The methods that keep a store up. None takes a path: a backup is made beside the store, not through the gateway."""

import base64

from tercet.gateway.protocol import maintenance
from tercet.gateway.server.table import Context, Table
from tercet.runtime.maintenance import LocalMaintenance
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.json import check_text
from tercet.schema.maintenance import CheckPage, ExportPage, PrunePage, check_log_size

MAINTENANCE = Table()


@MAINTENANCE.method("store.check", "wait")
async def check(context: Context, params: maintenance.Check) -> CheckPage:
    """Verifies the next part of the store, and that its projections equal a replay of its logs."""
    return await LocalMaintenance(context.caller.runtime).check(cursor=params.cursor)


@MAINTENANCE.method("store.prune", "work")
async def prune(context: Context, params: maintenance.Prune) -> PrunePage:
    """Deletes the next page of sessions at rest, with no pending input, that were last updated before a time."""
    return await LocalMaintenance(context.caller.runtime).prune(
        params.before, dry_run=params.dry_run, cursor=params.cursor
    )


@MAINTENANCE.method("session.export", "read")
async def export_log(context: Context, params: maintenance.Export) -> ExportPage:
    """The next stretch of a session's log in JSON Lines, as it stood when the first was read."""
    return await LocalMaintenance(context.caller.runtime).export_log(params.session_id, cursor=params.cursor)


@MAINTENANCE.method("session.import", "write")
async def import_log(context: Context, params: maintenance.ImportPiece) -> maintenance.Received:
    """Takes a piece of an exported log in base64, and after the last one replays the log, whole or not at all."""
    name = check_text(params.upload, "upload", 128)
    # A connection keeps one unfinished upload, and none after an error.
    log = context.uploads.pop(name, bytearray())
    if params.offset == 0:
        log.clear()
    if params.offset != len(log):
        raise Unavailable(f"offset is {params.offset}, but this connection holds {len(log)} bytes: send the log again")
    try:
        log += base64.b64decode(params.data, validate=True)
    except ValueError:
        raise InvalidParams("data must be plain base64, with no line breaks") from None
    check_log_size(len(log))
    if not params.more:
        return maintenance.Received(len(log), await LocalMaintenance(context.caller.runtime).import_log(bytes(log)))
    context.uploads.clear()
    context.uploads[name] = log
    return maintenance.Received(len(log))
