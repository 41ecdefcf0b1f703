"""A log that is wrong is refused whole, by its line. One that is taken leaves a session that works."""

import contextlib
import random

import pytest

import tercet
from support.stores import FORMAT, ask, parse, problems, unparse, upkeep
from tercet.actors.storage.upkeep import log_format, replay

LOG = (FORMAT / "ses_history.jsonl").read_bytes()
LINES = parse(LOG)
REFUND = LINES[19]["data"]["call_id"]


def changed(number, **fields):
    return unparse([*LINES[: number - 1], LINES[number - 1] | fields, *LINES[number:]])


def with_data(number, **fields):
    return changed(number, data=LINES[number - 1]["data"] | fields)


def replaced(number, type, **data):
    return changed(number, type=f"session.{type}", data=data)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


WRONG = [
    (b"", "the log has no events"),
    (LOG[:-20], "line 51: this is not JSON"),
    (b"\r\n\r\n" + LOG.replace(b"\n", b"\r\n") + b"oops", "line 54: this is not JSON"),
    (LOG.replace("Café".encode(), "Café".encode("latin-1")), "line 12: this is not valid UTF-8"),
    (LOG.decode().encode("utf-16"), "line 1: this is not valid UTF-8"),
    (b"[]", "line 1: the value must be an object"),
    (b"{}", "line 1: id is required"),
    (changed(3, extra=1), "line 3: unknown field 'extra'"),
    (changed(3, type="session.teleported"), "line 3: type 'session.teleported' with version 1 is unknown"),
    (changed(3, type="status"), "line 3: type 'status'"),
    (changed(3, version=2), "line 3: type 'session.status' with version 2 is unknown"),
    (changed(3, id="msg_1"), "line 3: id must be 'evt_'"),
    (changed(3, id=LINES[0]["id"]), "is already used on line 1"),
    (changed(3, seq="3"), "line 3: seq must be an integer"),
    (changed(1, seq=0), "line 1: seq must be an integer of at least 1"),
    (changed(3, time="2026-01-31 08:00"), "line 3: time must be"),
    (changed(3, time="2026-02-31T08:00:00.000000Z"), "line 3: time must be"),
    (changed(3, session_id="ses_other"), "line 3: this event is of ses_other"),
    (changed(3, origin="other"), "line 3: ses_history takes new events only from"),
    (unparse(LINES[:4] + LINES[5:]), "line 5: the log has a gap"),
    (unparse(LINES[1:]), "line 1: the log has a gap"),
    (LOG + unparse([LINES[2] | {"id": "evt_other"}]), "line 52: line 3 has a different event"),
    (with_data(1, directory="relative"), "line 1: data.directory must be an absolute path"),
    (with_data(1, directory="/a\0"), "line 1: data.directory must be neither"),
    (with_data(2, text=5), "line 2: data.text must be a string"),
    (with_data(2, text=" "), "line 2: data.text must not be blank"),
    (with_data(2, text="\ud800"), "line 2: this is not"),
    (with_data(2, id="msg_\0"), "line 2: data.id must be 'msg_'"),
    (with_data(2, images=[{"media_type": "image/png", "data": "AAAA"}]), "line 2: images[0].data is not a whole"),
    (with_data(6, epoch=2**63), "line 6: data.epoch must be an integer from 0"),
    (with_data(10, usage={"input_tokens": 2**63}), "line 10: data.usage.input_tokens must be"),
    (with_data(20, arguments=nested(300)), "line 20: data is nested more than"),
    (with_data(20, position=-1), "line 20: data.position must be"),
    (with_data(28, cut=True), "line 28: whole_output must be there"),
    (changed(28, whole_output="x"), "line 28: whole_output must be there"),
    (replaced(1, "updated", title="x"), "line 1: session.updated does not fit"),
    (changed(12, type="session.created", data=LINES[0]["data"]), "line 12: session.created does not fit"),
    (with_data(5, id="msg_other"), "line 5: session.prompt.promoted does not fit"),
    (with_data(10, message_id="msg_other"), "line 10: session.step.ended does not fit"),
    (with_data(13, id="msg_hello"), "line 13: msg_hello is already used on line 2"),
    (with_data(22, call_id=REFUND), "line 22: call_"),
    (changed(14, type="session.tool.called", data=LINES[19]["data"]), "line 14: session.tool.called does not fit"),
    (with_data(25, id="per_other"), "line 25: session.permission.replied does not fit"),
    (replaced(25, "tool.started", call_id=REFUND), "line 25: session.tool.started does not fit"),
    (replaced(25, "tool.failed", call_id=REFUND, error="x"), "line 25: session.tool.failed does not fit"),
    (with_data(32, through_seq=1000), "line 32: session.compaction.ended does not fit"),
]


async def test_each_fault_is_named_by_its_line_and_stores_nothing(place):
    said = []
    async with place.open() as runtime:
        for log, _ in WRONG:
            with pytest.raises((tercet.InvalidParams, tercet.Conflict, tercet.LimitExceeded)) as refusal:
                await upkeep(runtime).import_log(log)
            said.append(str(refusal.value))
    assert [(wanted, found) for (_, wanted), found in zip(WRONG, said, strict=True) if wanted not in found] == []
    assert place.query("SELECT * FROM event") == place.query("SELECT * FROM session") == []


async def test_an_id_that_this_store_has_used_is_refused(either):
    async with either.open() as runtime:
        await ask(runtime, "ses_mine", id="msg_thanks")
        with pytest.raises(tercet.Conflict, match="line 45: msg_thanks is already used by ses_mine"):
            await upkeep(runtime).import_log(LOG)
        await runtime.session("ses_mine").delete()
        await upkeep(runtime).import_log(LOG)
        copy = LOG.replace(b"ses_history", b"ses_copy")
        with pytest.raises(tercet.Conflict, match=r"line 6: msg_\w+ is already used by ses_history"):
            await upkeep(runtime).import_log(copy.replace(b"msg_hello", b"msg_other"))
        with pytest.raises(tercet.Conflict, match=r"line 21: per_\w+ is already used by ses_history"):
            await upkeep(runtime).import_log(copy.replace(b'"msg_', b'"msg_copy'))
        assert ([session.id for session in await runtime.list_sessions()], await problems(runtime)) == (
            ["ses_history"],
            [],
        )


async def test_any_difference_from_a_stored_event_is_a_conflict(place):
    async with place.open() as runtime:
        await upkeep(runtime).import_log(LOG)
        for log in (
            changed(41, id="evt_x"),
            changed(41, time=LINES[0]["time"]),
            with_data(41, output="x"),
            changed(41, whole_output="x"),
        ):
            with pytest.raises(tercet.Conflict, match="line 41: this store has a different event"):
                await upkeep(runtime).import_log(log)


@pytest.mark.parametrize(
    ("target", "limit"),
    [
        ("tercet.schema.maintenance.MAX_LOG_BYTES", 1000),
        (f"{log_format.__name__}.MAX_EVENTS", 50),
        (f"{replay.__name__}.MAX_PARTS", 2),
    ],
)
async def test_a_log_over_a_limit_is_refused(place, monkeypatch, target, limit):
    monkeypatch.setattr(target, limit)
    async with place.open() as runtime:
        with pytest.raises(tercet.LimitExceeded, match=f"{limit:,}"):
            await upkeep(runtime).import_log(LOG)


def shuffled(seed):
    """The sample with a few events dropped, repeated or moved, and with ids of its own."""
    dice, lines = random.Random(seed), LINES[1:]
    for _ in range(dice.randint(1, 3)):
        index = dice.randrange(len(lines))
        line = lines.pop(index) if dice.random() < 0.7 else lines[index]
        if dice.random() < 0.6:
            lines.insert(max(index + dice.randint(-8, 8), 0), line)
    kept = [LINES[0], *lines[: dice.randint(5, len(lines))]]
    log = unparse([line | {"seq": seq, "id": f"evt_{seq}"} for seq, line in enumerate(kept, 1)])
    for prefix in ("ses_", "msg_", "per_"):
        log = log.replace(f'"{prefix}'.encode(), f'"{prefix}{seed}-'.encode())
    return log


async def test_a_shuffled_log_is_refused_or_leaves_a_session_that_works(place):
    taken = []
    async with place.open() as runtime:
        for seed in range(80):
            with contextlib.suppress(tercet.InvalidParams):
                taken.append((await upkeep(runtime).import_log(shuffled(seed))).session_id)
        assert (await runtime.permission_requests(), place.shop.requests) == ((), [])
        for session_id in taken:
            assert (await ask(runtime, session_id, "go on")).text == "done"
            assert place.shop.requests[-1].messages[-1].text == "go on"
        assert await problems(runtime) == [] and 10 < len(taken) < 70
