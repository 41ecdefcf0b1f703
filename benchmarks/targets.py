"""The targets, and whether a row's medians hold them."""

from collections.abc import Callable, Iterator
from functools import partial

from attrs import frozen

from benchmarks.environments import PI_DURABLE
from benchmarks.results import Results, duration, megabytes, number, times
from benchmarks.rows import LOADS


@frozen
class Verdict:
    measure: str
    result: str
    target: str
    held: bool | None
    """`None` where the target needs peers, and none ran."""


def judge(results: Results) -> list[Verdict]:
    return [verdict for row, rule in _RULES.items() if row in results.rounds for verdict in rule(results)]


def _capacity(results: Results) -> Iterator[Verdict]:
    peers = results.peers("capacity", "users")
    for subject, where, factor in (("tercet", "`tercet serve`", 8), ("mounted", "mounted in FastAPI", 4)):
        if subject not in results.subjects("capacity"):
            continue
        ours, title = results.median("capacity", subject, "users"), max(peers, key=peers.__getitem__, default="")
        best = max(peers.get(title, 0), 1)
        result = f"{times(ours / best)} {title} ({ours:.0f} against {best:.0f})" if peers else f"{ours:.0f}"
        held = ours >= factor * best if peers else None
        yield Verdict(f"Users on a core, {where}", result, f"{times(factor)} the best peer", held)


def _capacity_ways(results: Results) -> Iterator[Verdict]:
    names = {"tls": "with TLS to the provider", "websocket": "over the WebSocket", "postgres": "on PostgreSQL"}
    plain = max(results.median("capacity-ways", "tercet", "users"), 1)
    for way in results.subjects("capacity-ways")[1:]:
        users = results.median("capacity-ways", way, "users")
        result = f"{users / plain:.0%} ({users:.0f} against {plain:.0f})"
        yield Verdict(f"Users on a core, {names[way]}", result, "at least 70%", users >= 0.7 * plain)


def _single(results: Results) -> Iterator[Verdict]:
    yield _lead(results, "single", 3)
    yield from _footprint(results, "Launch to first answer", "launch_seconds", duration, 1.2)
    yield from _footprint(results, "Peak memory, 1 session", "megabytes", megabytes, 1.3)


def _many(results: Results) -> Iterator[Verdict]:
    yield _lead(results, "many", 12)


def _growth(results: Results) -> Iterator[Verdict]:
    figure, turns = partial(results.median, "growth", "tercet"), results.sizes.long_turns
    early, late = figure("early_seconds"), figure("late_seconds")
    result = f"{times(late / early)} ({duration(late)} against {duration(early)})"
    yield Verdict(f"Turn {turns} against turn 10", result, f"at most {times(1.3)}", late <= 1.3 * early)
    early, late = figure("early_bytes"), figure("late_bytes")
    result = f"{number(early)} up to turn {turns // 2}, {number(late)} from there to {turns}"
    held = max(early, late) <= 2000 and late <= 1.1 * early
    yield Verdict("SQLite bytes a turn", result, "at most 2,000, and linear", held)


def _served(results: Results, row: str) -> Iterator[Verdict]:
    ours, peers = results.median(row, "tercet", "cpu_seconds"), results.peers(row, "cpu_seconds")
    history = 10 if row == "served" else results.sizes.long_history
    others = "".join(f"; {title} {duration(seconds)}" for title, seconds in peers.items())
    result = f"{duration(ours)} (its client {duration(results.median(row, 'tercet', 'client_seconds'))}){others}"
    held = ours <= min(peers.values()) / 5 if peers else None
    yield Verdict(f"CPU for a streamed turn, after {history} turns", result, "a fifth of the better peer's", held)


def _steps(results: Results) -> Iterator[Verdict]:
    ours, peers = results.median("steps", "tercet", "rate"), results.peers("steps", "rate")
    result = number(ours) + "".join(f"; {title} {number(rate)}" for title, rate in peers.items())
    yield Verdict("Durable steps a second", result, "ahead of DBOS", ours > max(peers.values()) if peers else None)


def _maps(results: Results) -> Iterator[Verdict]:
    items, of = results.sizes.many_things, partial(results.median, "maps")
    few, many = of("tercet", "seconds"), of("many", "seconds")
    result = f"{duration(many)} against {duration(few)}; peak memory {megabytes(of('many', 'megabytes'))}"
    result += f" against {megabytes(of('tercet', 'megabytes'))}"
    yield Verdict(f"A map of {10 * items:,}, against {items:,}", result, "12 times the time at most", many <= 12 * few)
    ours, theirs = of("tercet", "rate"), of("dbos_queue", "rate") if "dbos_queue" in results.subjects("maps") else None
    result = number(ours) + (f"; a DBOS queue {number(theirs)}" if theirs else "")
    yield Verdict("Items a second in a map", result, "twice a DBOS queue", ours >= 2 * theirs if theirs else None)


def _scale(results: Results) -> Iterator[Verdict]:
    names = {"queued": "queued prompts, each with a `wait`", "signals": "pending signals"}
    for load, by in LOADS.items():
        count = results.sizes.many_things // by
        many, few = (results.median("scale", load, figure) for figure in ("seconds", "few_seconds"))
        measure = f"{count:,} {names.get(load, load)}, against {count // 10:,}"
        result = f"{times(many / few)} ({duration(many)} against {duration(few)})"
        yield Verdict(measure, result, f"at most {times(12)}", many <= 12 * few)


def _neighbours(results: Results) -> Iterator[Verdict]:
    figure = partial(results.median, "neighbours", "tercet")
    alone, beside = figure("alone_seconds"), figure("beside_seconds")
    noise = f"the other gets {number(figure('noisy_rate'))} jobs/s done"
    result = f"{times(beside / alone)} ({duration(beside)} against {duration(alone)}); {noise}"
    yield Verdict("A quiet user's p99 beside a noisy one", result, f"at most {times(3)}", beside <= 3 * alone)


def _frames(results: Results) -> Iterator[Verdict]:
    alone, beside, worst = (results.median("frames", "tercet", f"{x}_seconds") for x in ("alone", "beside", "worst"))
    result = f"p99 {duration(beside)} against {duration(alone)}; the worst {duration(worst)}"
    yield Verdict("Others' delay beside 16 MiB frames", result, f"within {times(3)} their p99", worst <= 3 * alone)


def _websocket(results: Results) -> Iterator[Verdict]:
    remote, embedded = (results.median("websocket", subject, "rate") for subject in ("remote", "embedded"))
    measure = f"{results.sizes.many_sessions} sessions through the WebSocket"
    result = f"{remote / embedded:.0%} of embedded ({number(remote)} against {number(embedded)} turns/s)"
    yield Verdict(measure, result, "at least 50%", remote >= embedded / 2)


def _asyncio(results: Results) -> Iterator[Verdict]:
    for shape, sessions in (("single", "1 session"), ("many", f"{results.sizes.many_sessions} sessions")):
        ours, native = (results.median("asyncio", f"{shape} {probe}", "rate") for probe in ("on_asyncio", "turns"))
        result = f"{ours / native:.0%} of Trio ({number(ours)} against {number(native)} turns/s)"
        yield Verdict(f"{sessions} in an asyncio host", result, "at least 80%", ours >= 0.8 * native)


def _owners(results: Results) -> Iterator[Verdict]:
    many, few = (results.median("owners", subject, "seconds") for subject in ("many", "few"))
    sessions = results.sizes.idle_sessions
    measure = f"Listing an owner among {sessions:,}, against {sessions // 100:,}"
    result = f"{times(many / few)} ({duration(many)} against {duration(few)})"
    yield Verdict(measure, result, f"at most {times(1.3)}", many <= 1.3 * few)


def _caps(results: Results) -> Iterator[Verdict]:
    many, few = (results.median("caps", subject, "seconds") for subject in ("many", "few"))
    owners = results.sizes.idle_sessions
    measure = f"A capped owner's turn among {owners:,} owners, against {owners // 100:,}"
    result = f"{times(many / few)} ({duration(many)} against {duration(few)})"
    yield Verdict(measure, result, f"at most {times(1.3)}", many <= 1.3 * few)


def _sandbox(results: Results) -> Iterator[Verdict]:
    cold, inside, outside = (results.median("sandbox", "tercet", f"{x}_seconds") for x in ("cold", "inside", "outside"))
    result = f"{duration(inside)} against {duration(outside)} outside; the first {duration(cold)}"
    yield Verdict("A command in a warm sandbox", result, "at most +10 ms", inside - outside <= 0.01)


def _restart(results: Results) -> Iterator[Verdict]:
    return _start(results, "restart", f"Restart after SIGKILL, {results.sizes.idle_sessions:,} idle sessions")


def _parked(results: Results) -> Iterator[Verdict]:
    measure = f"{results.sizes.idle_sessions:,} parked calls"
    yield from _start(results, "parked", f"Start with {measure}")
    full, empty = (results.median("parked", subject, "idle_cpu") for subject in ("full", "empty"))
    result = f"{full:.2%} of a core (an empty store: {empty:.2%})"
    yield Verdict(f"Idle with {measure}", result, "at most +0.1%", full - empty <= 0.001)


def _start(results: Results, row: str, measure: str) -> Iterator[Verdict]:
    full, empty = (results.median(row, subject, "launch_seconds") for subject in ("full", "empty"))
    result = f"{times(full / empty)} an empty store's ({duration(full)} against {duration(empty)})"
    yield Verdict(f"{measure}: time", result, f"at most {times(2)}", full <= 2 * empty)
    full, empty = (results.median(row, subject, "megabytes") for subject in ("full", "empty"))
    result = f"{full - empty:+.1f} MB ({megabytes(full)} against {megabytes(empty)})"
    yield Verdict(f"{measure}: memory", result, "at most +25 MB", full - empty <= 25)


def _recovery(results: Results) -> Iterator[Verdict]:
    sessions = results.sizes.cut_sessions
    return _tenfold(results, "recovery", f"Recovering {sessions:,} sessions, against {sessions // 10:,}")


def _timers(results: Results) -> Iterator[Verdict]:
    timers = results.sizes.timers
    return _tenfold(results, "timers", f"{timers:,} timers due at once, against {timers // 10:,}")


def _fork(results: Results) -> Iterator[Verdict]:
    turns = results.sizes.forked_turns
    return _tenfold(results, "fork", f"Forking {turns:,} turns, against {turns // 10:,}")


def _search(results: Results) -> Iterator[Verdict]:
    count = results.sizes.searched_messages
    yield from _tenfold(results, "search", f"A rare word among {count:,} messages, against {count // 10:,}", 2)
    plain, indexed = (results.median("search", "indexing", f"{name}_seconds") for name in ("plain", "indexed"))
    cost, first = 1 - plain / indexed, duration(results.median("search", "many", "first_seconds"))
    result = f"{cost:.0%} of the turn rate (a first search indexes {count:,} messages in {first})"
    yield Verdict("The cost of indexing", result, "under 10%", cost < 0.1)


def _tenfold(results: Results, row: str, measure: str, most: int = 12) -> Iterator[Verdict]:
    many, few = (results.median(row, subject, "seconds") for subject in ("many", "few"))
    result = f"{times(many / few)} ({duration(many)} against {duration(few)})"
    yield Verdict(measure, result, f"at most {times(most)}", many <= most * few)


def _streams(results: Results) -> Iterator[Verdict]:
    figure, sizes = partial(results.median, "streams", "tercet"), results.sizes
    # A median would hide a round with failures.
    failures, memory = sum(results.samples("streams", "tercet", "failures")), figure("megabytes")
    measure = f"{sizes.streams:,} streams at once, {number(sizes.streams / sizes.delta_interval_seconds)} deltas/s"
    delay = f"p50 {duration(figure('p50_seconds'))}, p99 {duration(figure('p99_seconds'))}"
    result = f"{failures:.0f} failed, {megabytes(memory)}; delay {delay}"
    yield Verdict(measure, result, "none fails, under 500 MB", failures == 0 and memory < 500)


def _feed(results: Results) -> Iterator[Verdict]:
    fed, plain = (results.median("feed", subject, "rate") for subject in ("with", "without"))
    result = f"{fed / plain:.0%} ({number(fed)} against {number(plain)} turns/s)"
    yield Verdict("Turns while a feed is read", result, "at least 90%", fed >= 0.9 * plain)
    behind, lag = (results.median("feed", "with", figure) for figure in ("behind", "lag_seconds"))
    result = f"{behind:.0f} notices, read in {duration(lag)}"
    held = behind <= 2 * results.sizes.many_sessions
    yield Verdict("A feed's backlog after the last turn", result, "at most 2 for each session", held)


def _state(results: Results) -> Iterator[Verdict]:
    hot, sql = (results.median("state", "tercet", figure) for figure in ("hot_seconds", "sql_seconds"))
    result = f"{times(sql / hot)} as fast ({duration(hot)} against {duration(sql)})"
    yield Verdict("`runtime.state.get`, with LMDB against without", result, "faster", sql > hot)


def _lead(results: Results, row: str, factor: float) -> Verdict:
    ours, peers = results.median(row, "tercet", "rate"), results.peers(row, "rate")
    target = f"{times(factor)} the fastest peer"
    if not peers:
        return Verdict(results.shape(row), f"{number(ours)} turns/s", target, None)
    title = max(peers, key=peers.__getitem__)
    result = f"{times(ours / peers[title])} {title} ({number(ours)} against {number(peers[title])} turns/s)"
    return Verdict(results.shape(row), result, target, ours >= factor * peers[title])


def _footprint(
    results: Results, measure: str, figure: str, write: Callable[[float], str], most: float
) -> Iterator[Verdict]:
    ours, peers = results.median("single", "tercet", figure), results.peers("single", figure)
    target = f"at most {times(most)} {PI_DURABLE.title}'s, and below the others'"
    if not peers:
        yield Verdict(measure, write(ours), target, None)
        return
    nearest = peers.pop(PI_DURABLE.title)
    result = (
        f"{times(ours / nearest)} ({write(ours)} against {write(nearest)}; the next is {write(min(peers.values()))})"
    )
    yield Verdict(measure, result, target, ours <= most * nearest and ours < min(peers.values()))


_RULES: dict[str, Callable[[Results], Iterator[Verdict]]] = {
    "capacity": _capacity,
    "capacity-ways": _capacity_ways,
    "single": _single,
    "many": _many,
    "growth": _growth,
    "served": partial(_served, row="served"),
    "served-long": partial(_served, row="served-long"),
    "steps": _steps,
    "maps": _maps,
    "scale": _scale,
    "frames": _frames,
    "neighbours": _neighbours,
    "websocket": _websocket,
    "asyncio": _asyncio,
    "feed": _feed,
    "owners": _owners,
    "caps": _caps,
    "restart": _restart,
    "recovery": _recovery,
    "parked": _parked,
    "timers": _timers,
    "fork": _fork,
    "search": _search,
    "streams": _streams,
    "state": _state,
    "sandbox": _sandbox,
}
