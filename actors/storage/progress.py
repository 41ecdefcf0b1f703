"""How far a session's work has got where no model is at it: a map's items, and what runs in the background."""

import orjson

from tercet.actors.storage import log, queries
from tercet.actors.storage.engines.database import Sql
from tercet.schema import events
from tercet.schema.messages import Failure
from tercet.schema.money import Spend
from tercet.schema.overview import BackgroundJob, BackgroundJobs, FailedItem, MapTally

TALLIED_EVENTS = 4000
LISTED_FAILURES = 20
FAILURE_CHARACTERS = 500
TAIL_CHARACTERS = 4000
LISTED_COMMANDS = 100


def tally(sql: Sql, session_id: str, call_id: str, after: int, through: int) -> MapTally:
    """Of the children whose ends are in a stretch of the log. A long stretch is counted in part."""
    through = max(after, min(through, after + TALLIED_EVENTS, queries.head(sql, session_id).seq))
    completed, failed, spent, failures = 0, 0, Spend(), list[FailedItem]()
    for *_, ended in log.read(sql, session_id, range(after + 1, through + 1), [events.ChildEnded]):
        if not isinstance(ended, events.ChildEnded) or ended.call_id != call_id:
            continue
        spent += ended.charge or Spend()
        if ended.outcome.status == "completed":
            completed += 1
            continue
        failed += 1
        if len(failures) < LISTED_FAILURES:
            error = ended.outcome.error or Failure("interrupted", "It was stopped")
            failures.append(FailedItem(ended.child_id, Failure(error.type, error.message[:FAILURE_CHARACTERS])))
    return MapTally(through, completed, failed, spent, tuple(failures))


def background(sql: Sql, session_id: str) -> BackgroundJobs:
    calls = [
        BackgroundJob(call.call_id, call.tool, child_id=call.child_id)
        for call in queries.state(sql, session_id).background
    ]
    statement = (
        "SELECT call_id, command, output FROM background WHERE session_id = ? AND node IS NOT NULL "
        "ORDER BY call_id LIMIT ?"
    )
    commands = [
        BackgroundJob(call_id, "shell", command=command, tail=orjson.loads(output)[-TAIL_CHARACTERS:])
        for call_id, command, output in sql.execute(statement, (session_id, LISTED_COMMANDS))
    ]
    return BackgroundJobs((*calls, *commands))
