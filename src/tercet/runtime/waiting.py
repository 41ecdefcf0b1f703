"""Serves the verbs of calls: those that make or schedule one, show what waits, or end a wait."""

from datetime import datetime
from functools import partial

import trio
from attrs import evolve

from tercet.actors.session import binding
from tercet.actors.session.history import History
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.waiting import awaiting_approval
from tercet.actors.storage import grants as stored_grants
from tercet.actors.storage import listings, queries
from tercet.runtime import previews
from tercet.runtime.core import Core
from tercet.runtime.listing import chosen_owner, read_cursor
from tercet.runtime.verbs import storable_prompt
from tercet.schema.approvals import Grant
from tercet.schema.arguments import (
    MAX_NAME_BYTES,
    MAX_PAGE,
    check_choice,
    check_flag,
    check_integer,
    check_name,
    check_owner,
    check_value,
)
from tercet.schema.calls import FAMILY_MARK, FINAL_ANSWER, call_text
from tercet.schema.errors import Conflict, Forbidden, InvalidParams, NotFound
from tercet.schema.events import PromptAdmitted, SignalReceived
from tercet.schema.ids import CallId, MessageId, PermissionId
from tercet.schema.json import Json, JsonObject, check_text
from tercet.schema.times import read_time
from tercet.schema.values import Listing, PermissionReply, PermissionRequest, Receipt, Schedule, Wait, WaitKind
from tercet.tools import output as tool_output
from tercet.tools.failures import ToolError
from tercet.tools.markers import markers_in

MAX_MESSAGE_BYTES = 16_384


async def permission_requests(
    core: Core, session_id: str | None, cursor: str | None, limit: int
) -> Listing[PermissionRequest]:
    return await core.store.scan(listings.permission_requests, await _wanted(core, session_id, cursor, limit))


async def waits(
    core: Core, session_id: str | None, kind: WaitKind | None, cursor: str | None, limit: int
) -> Listing[Wait]:
    if kind is not None:
        check_choice(kind, "kind", WaitKind)
    return await core.store.scan(listings.waits, await _wanted(core, session_id, cursor, limit), kind)


async def reply_permission(
    core: Core,
    id: str,
    reply: PermissionReply,
    message: str | None,
    arguments: JsonObject | None,
    by: str | None,
    family: bool,
) -> None:
    PermissionId.check(id, "id")
    check_choice(reply, "reply", PermissionReply)
    if message is not None:
        message = core.redactor.text(check_text(message, "message", MAX_MESSAGE_BYTES)).strip() or None
    if by is not None and core.store.user not in (None, check_owner(by, "by")):
        raise Forbidden("only the operator may answer in another's name")
    session_id = await core.store.read(listings.permission_session, id, core.store.user)
    fingerprint = None
    if arguments is not None:
        if reply != "once" or not isinstance(arguments, dict):
            raise InvalidParams("arguments must be a JSON object, and go only with the reply 'once'")
        arguments = check_value(arguments, "arguments")
        fingerprint = await _judge(core, session_id, id, arguments)
    covers: tuple[str, ...] = ()
    if check_flag(family, "family"):
        covers = tuple([FAMILY_MARK + each for each in (await previews.preview_permission(core, id)).family])
        if reply != "always" or not covers:
            raise InvalidParams("family goes only with the reply 'always', to a request whose preview has a family")
    by = core.store.user or by
    command = commands.AnswerPermission(session_id, id, reply, message, by, arguments, covers, fingerprint)
    await core.store.write(command)


async def grants(core: Core, owner: str | None, cursor: str | None, limit: int) -> Listing[Grant]:
    check_integer(limit, "limit", 1, MAX_PAGE)
    if cursor is not None and not (isinstance(cursor, str) and stored_grants.key_of(cursor)):
        raise InvalidParams(f"cursor must be one that an earlier page gave, not {cursor!r:.60}")
    return await core.store.scan(stored_grants.listing, chosen_owner(core, owner), cursor, limit)


async def revoke_grant(core: Core, id: str) -> None:
    await core.store.write(stored_grants.Revoke(check_name(id, "id", 4096)))


async def signal(core: Core, session_id: str, name: str, value: Json, id: str | None, call_id: str | None) -> bool:
    if call_id is not None:
        CallId.check(call_id, "call_id")
    if id is not None:
        check_name(id, "id", MAX_NAME_BYTES)
    stored = core.redactor.json(value := check_value(value, "value"))
    data = SignalReceived(check_name(name, "name", MAX_NAME_BYTES), stored, id, markers_in(value, stored))
    return await core.store.write(commands.Signal(session_id, data, call_id))


async def resolve_call(
    core: Core, session_id: str, call_id: str, output: str | None, error: str | None, retry: bool
) -> None:
    CallId.check(call_id, "call_id")
    if (output is not None) + (error is not None) + check_flag(retry, "retry") != 1:
        raise InvalidParams("give exactly one of output, error and retry")
    result = None
    if not retry:
        field, text = ("output", output) if error is None else ("error", error)
        text = check_text(text, field, tool_output.MAX_STORED_BYTES)
        text = tool_output.as_reported(text) if error is None else text
        result = tool_output.result(text, call_id, core.redactor, readable=False, failed=error is not None)
    try:
        await core.store.write(commands.ResolveCall(session_id, call_id, result))
    except Conflict:
        if not (await core.store.scan(queries.call_events, session_id, call_id, 0))[0]:
            raise NotFound(f"{session_id} has no call {call_id}") from None
        raise


async def call(
    core: Core, session_id: str, tool: str, arguments: JsonObject | None, id: str | None, at: datetime | None
) -> Receipt:
    arguments, made = _checked_call(tool, arguments), MessageId.create() if id is None else MessageId.check(id, "id")
    due = None if at is None else read_time(at, "at")
    data = PromptAdmitted(made, call_text(tool), "queue", at=due, tool=tool, arguments=arguments)
    command = commands.Admit(session_id, data, id is not None, core.settings.max_pending_inputs, core.lack)
    refusal = await _why_not_callable(core, session_id, tool, arguments)
    return await core.sessions.admit(core.store, evolve(command, refusal=refusal)).wait()


async def schedule(
    core: Core,
    session_id: str,
    text: str | None,
    id: str,
    cron: str,
    timezone: str,
    tool: str | None,
    arguments: JsonObject | None,
) -> Schedule:
    check_name(id, "id", MAX_NAME_BYTES)
    if text is not None and tool is None and arguments is None:
        text = storable_prompt(core, text)
    elif text is None and tool is not None:
        text, arguments = call_text(tool), _checked_call(tool, arguments)
        if refusal := await _why_not_callable(core, session_id, tool, arguments):
            raise InvalidParams(refusal)
    else:
        raise InvalidParams("give a schedule either text, or a tool with its arguments")
    return await core.store.write(commands.CreateSchedule(session_id, id, text, cron, timezone, tool, arguments))


async def unschedule(core: Core, session_id: str, id: str) -> None:
    await core.store.write(commands.DeleteSchedule(session_id, check_name(id, "id", MAX_NAME_BYTES)))


async def schedules(core: Core, session_id: str) -> tuple[Schedule, ...]:
    return await core.store.scan(queries.schedules, session_id) if (await core.store.head(session_id)).schedules else ()


async def _wanted(core: Core, session_id: str | None, cursor: str | None, limit: int) -> listings.WaitFilter:
    check_integer(limit, "limit", 1, MAX_PAGE)
    time, seq, id = ("", "0", "") if cursor is None else read_cursor(cursor, "[0-9]{1,18}/")
    await trio.lowlevel.checkpoint()
    if session_id is not None:
        await core.store.head(session_id)
    return listings.WaitFilter(session_id, core.store.user, (time, int(seq), id), limit)


def _checked_call(tool: object, arguments: object) -> JsonObject:
    if check_name(tool, "tool", MAX_NAME_BYTES) == FINAL_ANSWER:
        raise InvalidParams(f"{FINAL_ANSWER} is how a model answers, and cannot be called")
    if not isinstance(arguments, dict | None):
        raise InvalidParams(f"arguments must be a JSON object, not {type(arguments).__name__}")
    return dict(check_value(arguments or {}, "arguments"))


async def _why_not_callable(core: Core, session_id: str, tool: str, arguments: JsonObject) -> str | None:
    """Where this process does not have the session's agent, the call is judged only where it runs."""
    head = await core.store.head(session_id)
    bound = core.locations.get(head.directory, head.workspace).agent(head.agent)
    is_known = bound is not None and (core.settings.executes != "none" or bound.toolbox.has(tool))
    try:
        if bound and is_known and not core.locations.lack(head):
            await bound.toolbox.check(tool, arguments)
    except ToolError as error:
        return f"{tool:.80} cannot be called: {error!s:.4000}"
    return None


async def _judge(core: Core, session_id: str, permission_id: str, arguments: JsonObject) -> str | None:
    """Refuses corrected arguments while the approver can still mend them. They are judged again where they run.

    Returns their fingerprint, as `JudgedCall` has it.
    """
    services, state = core.services, await core.store.scan(queries.state, session_id)
    call, _ = awaiting_approval(state, permission_id)
    bound = core.locations.get(state.directory, state.workspace).agent(state.step_agent or state.agent)
    if bound is None or core.settings.executes == "none" or services.placement.obstacle(state, bound.agent.name):
        return None
    context = partial(binding.context_of, services, History(), state, call)
    toolbox = await binding.toolbox_of(services, History(), bound, state)
    judged = await toolbox.judge(state.part(call.id).name, arguments, lambda _: (), lambda _: context())
    if judged.action == "fail":
        raise InvalidParams(f"arguments cannot be used, and the request is still open: {judged.error}")
    return judged.fingerprint
