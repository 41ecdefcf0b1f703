"""What a user may ask for. Whatever is not listed here is refused, so a new method or parameter starts out closed.

Whose session it is, is no matter of rights: to a user's `Backend`, the sessions of others do not exist.
"""

import re
from collections.abc import Container

from tercet.gateway.protocol import shapes
from tercet.schema import audience, overview, owners
from tercet.schema.errors import Forbidden
from tercet.schema.json import JsonObject
from tercet.schema.money import Spend
from tercet.schema.values import User

ROUTES = re.compile(r"/|/rpc|/(ai-sdk|ag-ui)/.*")
"""Of those that need a token. What the front ends do for a user is checked as that user's own calls are."""
METHODS: dict[str, set[str]] = {
    "session.create": {"id", "title", "agent"},
    "session.get": {"session_id"},
    "session.update": {"session_id", "title", "agent"},
    "session.delete": {"session_id"},
    "session.list": {"cursor", "limit", "status", "metadata", "parent"},
    "session.prompt": {
        *("session_id", "text", "id", "delivery", "resume", "images"),
        *("metadata", "at", "files", "tools", "replaces"),
    },
    "session.regenerate": {"session_id", "message_id"},
    "session.wait": {"session_id", "input_id"},
    "session.resume": {"session_id"},
    "session.interrupt": {"session_id", "drop_pending"},
    "session.compact": {"session_id"},
    "session.fork": {"session_id", "before", "id"},
    "session.revert": {"session_id", "before", "files"},
    "session.search": {"text", "cursor", "limit"},
    "session.messages": {"session_id", "after", "limit"},
    "session.events": {"session_id", "after", "limit"},
    "session.output": {"session_id", "call_id", "offset", "limit"},
    "session.subscribe": {"session_id", "after", "subscription", "progress"},
    "session.unsubscribe": {"session_id", "subscription"},
    "input.list": {"session_id"},
    "input.cancel": {"session_id", "id"},
    "permission.list": {"session_id", "cursor", "limit"},
    "wait.list": {"session_id", "kind", "cursor", "limit"},
    "session.signal": {"session_id", "name", "value", "id", "call_id"},
    "session.overview": {"session_id"},
    "session.history": {"session_id", "before_seq", "limit"},
    "session.tally": {"session_id", "call_id", "after", "through"},
    "session.background": {"session_id"},
    "session.recent": {"status", "cursor", "limit"},
    "need.list": {"session_id", "cursor", "limit"},
    "usage.list": {"since", "until", "cursor", "limit"},
    "owner.list": set(),
    "server.info": set(),
    "rpc.cancel": {"id"},
    "rpc.discover": set(),
}
APPROVING = METHODS | {
    "permission.reply": {"id", "reply", "message", "arguments", "by", "family"},
    "permission.preview": {"id"},
    "session.resolve_call": {"session_id", "call_id", "output", "error", "retry"},
    "grant.list": {"cursor", "limit"},
    "grant.revoke": {"id"},
    "need.dismiss": {"session_id", "id"},
}
_RESULTS: dict[type, str] = {
    shapes.ServerInfo: "version agents model tenant user budgets",
    User: "id may_approve",
    Spend: "cost tokens steps",
    owners.DailyUsage: "owner day model steps usage cost",
    owners.OwnerLimits: "budget per prompts_per_minute",
    owners.OwnerAccount: "owner limits is_default since spent",
    overview.Need: "id kind session root approval wait",
    overview.NeedPage: "needs count cursor",
    overview.Overview: "session spent budget unanswered compacting stopping",
    overview.HistoryPage: "events admissions before_seq",
    overview.MapTally: "through completed failed spent failures",
    overview.FailedItem: "session_id error",
    overview.BackgroundJobs: "jobs",
    overview.BackgroundJob: "call_id tool child_id command tail",
}
"""What a user sees of the results that only a gateway gives."""
audience.SHOWN.update({kind: frozenset(names.split()) for kind, names in _RESULTS.items()})


def check(user: User, method: str, params: JsonObject, known: Container[str]) -> None:
    """Raises `Forbidden`. Parameters that are not `known` are left for parsing to refuse."""
    allowed = (APPROVING if user.may_approve else METHODS).get(method)
    if allowed is None:
        who = "a user who may approve" if method in APPROVING else "the operator"
        raise Forbidden(f"only {who} may call {method}")
    for name, value in params.items():
        is_own_name = (name, value) == ("owner", user.id)
        if name in known and name not in allowed and value is not None and not is_own_name:
            raise Forbidden(f"only the operator may give {name} to {method}")
