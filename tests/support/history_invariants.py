"""The guarantees of reverts, forks and refusals. `support.invariants` applies them with the rest."""

import math

from support.ledger import kind


def standing(log, before=math.inf):
    """The events that no revert had taken back by then, by sequence number."""
    events = {}
    for event in log.events:
        if event.seq < before and kind(event) == "reverted":
            events = {seq: each for seq, each in events.items() if seq < event.data["from_seq"]}
        elif event.seq < before:
            events[event.seq] = event
    return events


def is_sent(event):
    copy = event.data.get("message") if kind(event) == "message.copied" else None
    return kind(event) in ("prompt.promoted", "step.ended") or bool(
        copy and "error" not in copy and not _is_notice(event)
    )


def _is_notice(event):
    """A fork's copy of what a revert has told the model."""
    return kind(event) == "message.copied" and event.data["message"]["role"] == "system"


def searchable(logs, prefix):
    for log in logs:
        prompts = [message for message in log.messages if message.role == "user"]
        yield from ((log.session.id, each.id) for each in (*prompts, *log.inputs) if each.text.startswith(prefix))


def messages_follow_reverts(log, logs, ledger):
    made = ("prompt.promoted", "step.ended", "step.failed", "step.interrupted", "message.copied")
    expected = [seq for seq, event in standing(log).items() if kind(event) in made and not _is_notice(event)]
    if (found := [message.seq for message in log.messages if message.role != "system"]) != expected:
        yield f"it has the messages {found}, and its log gives {expected}"


def an_edit_is_one_transaction(log, logs, ledger):
    for receipt, old in ledger.edits:
        if receipt.session_id == log.session.id:
            time = log.events[receipt.admitted_seq - 1].time
            if not any((each.time, each.data["before"]) == (time, old) for each in log.of("reverted")):
                yield f"{receipt.id} was admitted, and {old} was not taken back with it"


def forks_are_whole(log, logs, ledger):
    """A fork starts as its source once did."""
    if (source := logs.get(log.session.forked_from)) is None:
        return
    copied = [event.data["message"]["id"] for event in log.of("message.copied") if not _is_notice(event)]
    for end in [*(event.seq for event in source.of("reverted")), math.inf]:
        ends = ("prompt.promoted", "step.ended", "step.failed", "step.interrupted")
        stood = [e.data.get("id") or e.data["message_id"] for e in standing(source, end).values() if kind(e) in ends]
        if stood[: len(copied)] == copied:
            return
    yield f"it starts with {copied}, as {source.session.id} never did"


def no_refusal_is_final(log, logs, ledger):
    """Work ends in a provider's refusal of its content only once its retries are used up."""
    failures = 0
    for event in log.events:
        failures = 0 if kind(event) == "step.ended" else failures + (kind(event) == "step.failed")
        if (
            event.data.get("stopped")
            and "content filter" in event.data.get("error", {}).get("message", "")
            and failures < 5
        ):
            yield f"it gave up at {event.seq}, after {failures} failures"


def a_safety_stop_ends_the_work(log, logs, ledger):
    for event, following in zip(log.events, log.events[1:], strict=False):
        is_stop = kind(event) == "step.failed" and event.data["error"]["type"] == "policy"
        if is_stop and kind(following) == "retry.scheduled":
            yield f"the safety stop at {event.seq} is retried"


CHECKS = (
    messages_follow_reverts,
    an_edit_is_one_transaction,
    forks_are_whole,
    no_refusal_is_final,
    a_safety_stop_ends_the_work,
)
