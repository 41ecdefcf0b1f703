"""Which function serves each verb. It takes the `Core` and the verb's parameters, and checks them itself."""

import functools
import pkgutil
from collections.abc import Awaitable, Callable
from typing import Any, cast

HANDLERS = {
    "feed.ack": "feeds:ack_notices",
    "feed.create": "feeds:create_feed",
    "feed.delete": "feeds:delete_feed",
    "feed.take": "feeds:take_notices",
    "grant.list": "waiting:grants",
    "grant.revoke": "waiting:revoke_grant",
    "input.cancel": "verbs:cancel_input",
    "input.list": "verbs:inputs",
    "owner.erase": "erasure:erase",
    "owner.list": "owners:list_owners",
    "owner.set_limits": "owners:set_limits",
    "permission.list": "waiting:permission_requests",
    "permission.preview": "previews:preview_permission",
    "permission.reply": "waiting:reply_permission",
    "schedule.create": "waiting:schedule",
    "schedule.delete": "waiting:unschedule",
    "schedule.list": "waiting:schedules",
    "session.call": "waiting:call",
    "session.compact": "verbs:compact",
    "session.create": "listing:create_session",
    "session.delete": "stops:delete",
    "session.events": "verbs:events",
    "session.export": "maintenance:export_log",
    "session.fork": "forks:fork",
    "session.get": "verbs:get",
    "session.interrupt": "stops:interrupt",
    "session.list": "listing:list_sessions",
    "session.messages": "verbs:messages",
    "session.output": "verbs:output",
    "session.prompt": "verbs:prompt",
    "session.regenerate": "edits:regenerate",
    "session.resolve_call": "waiting:resolve_call",
    "session.resume": "verbs:resume",
    "session.revert": "reverts:revert",
    "session.search": "listing:search",
    "session.signal": "waiting:signal",
    "session.update": "verbs:update",
    "session.wait": "verbs:wait",
    "store.calls": "deploys:open_calls",
    "store.check": "maintenance:check",
    "store.journal": "deploys:journal",
    "store.prune": "maintenance:prune",
    "store.rebuild": "maintenance:rebuild",
    "usage.list": "owners:list_usage",
    "wait.list": "waiting:waits",
}
"""By name, so that a module loads only when one of its verbs is first called."""


@functools.cache
def handler_of(verb_name: str) -> Callable[..., Awaitable[Any]]:
    return cast(Callable[..., Awaitable[Any]], pkgutil.resolve_name(f"tercet.runtime.{HANDLERS[verb_name]}"))
