"""What one round of each row runs. A row's subjects run back to back, so a slow minute slows them alike."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from attrs import frozen

from benchmarks.environments import (
    AGENT_PEERS,
    DBOS_QUEUE,
    DBOS_STEPS,
    FASTAPI,
    LIVE_PEERS,
    PYKKA,
    STREAMING_PEERS,
    Peer,
)
from benchmarks.launch import Launcher
from benchmarks.live.load import has_postgres
from benchmarks.live.search import MOST_USERS, most_users
from benchmarks.workload import Figures

Round: TypeAlias = dict[str, Figures]
"""Figures by subject."""

BUILD_TIMEOUT_SECONDS = 1200
WAYS = {
    "tls": {"tls": True},
    "websocket": {"front": "websocket"},
    "postgres": {"postgres": True},
}
"""Other ways to run `tercet serve` under the load of the first row."""
LOADS = {"queued": 1, "subscribers": 1, "children": 10, "signals": 1, "schedules": 10}
"""What `Sizes.many_things` is divided by, to stay within the limit of each."""


@frozen
class Sizes:
    single_turns: int = 50
    many_sessions: int = 100
    many_turns: int = 5
    long_turns: int = 5000
    idle_sessions: int = 100_000
    cut_sessions: int = 1000
    streams: int = 1000
    deltas: int = 20
    delta_interval_seconds: float = 0.25
    keys: int = 1000
    messages: int = 20_000
    timers: int = 10_000
    idle_seconds: float = 10
    forked_turns: int = 5000
    searched_messages: int = 100_000
    long_history: int = 500
    streamed_turns: int = 5
    steps: int = 500
    many_things: int = 1000
    frame_bytes: int = 16 * 2**20
    tokens: int = 250
    most_users: int = MOST_USERS


TINY = Sizes(3, 4, 2, 20, 10, 10, 4, 3, 0.01, 10, 100, 10, 0.05, 20, 1000, 12, 1, 10, 100, 2**16, 5, 2)


class Bench:
    def __init__(self, launcher: Launcher, sizes: Sizes, peers: tuple[Peer, ...]) -> None:
        self._launcher, self._sizes, self._peers = launcher, sizes, peers
        self._carried: dict[str, int] = {}

    def capacity(self) -> Round:
        found = {"tercet": self._carry("tercet", 400)}
        if FASTAPI in self._peers:
            found["mounted"] = self._carry(
                "mounted", 250, server="benchmarks.live.mounted", libraries=FASTAPI.libraries
            )
        for peer in filter(self._peers.__contains__, LIVE_PEERS):
            found[peer.name] = self._carry(peer.name, 40, server=peer.module, interpreter=peer.python)
        return found

    def capacity_ways(self) -> Round:
        found = {"tercet": self._carry("tercet", 400)}
        for way, options in WAYS.items():
            if way != "postgres" or has_postgres():
                found[way] = self._carry(way, max(round(0.8 * found["tercet"]["users"]), 1), **options)
        return found

    def single(self) -> Round:
        return self._race(1, self._sizes.single_turns)

    def many(self) -> Round:
        return self._race(self._sizes.many_sessions, self._sizes.many_turns)

    def growth(self) -> Round:
        return {"tercet": self._probe("growth", turns=self._sizes.long_turns)}

    def served(self) -> Round:
        return self._stream(10)

    def served_long(self) -> Round:
        return self._stream(self._sizes.long_history)

    def steps(self) -> Round:
        steps = self._sizes.steps
        return {"tercet": self._probe("steps", steps=steps), **self._on_peers((DBOS_STEPS,), steps=steps)}

    def maps(self) -> Round:
        items = self._sizes.many_things
        ours = {"tercet": self._probe("maps", items=items), "many": self._probe("maps", items=10 * items)}
        return ours | self._on_peers((DBOS_QUEUE,), items=items)

    def scale(self) -> Round:
        return {
            load: self._probe("scale", load=load, count=self._sizes.many_things // by) for load, by in LOADS.items()
        }

    def frames(self) -> Round:
        return {"tercet": self._probe("frames", frame_bytes=self._sizes.frame_bytes)}

    def neighbours(self) -> Round:
        shape = {"sessions": self._sizes.many_sessions, "turns": 4 * self._sizes.single_turns}
        return {"tercet": self._probe("neighbours", **shape)}

    def websocket(self) -> Round:
        shape = {"sessions": self._sizes.many_sessions, "turns": self._sizes.many_turns}
        return {"embedded": self._probe("turns", **shape), "remote": self._probe("websocket", **shape)}

    def asyncio(self) -> Round:
        sizes = self._sizes
        shapes = {"single": (1, 4 * sizes.single_turns), "many": (sizes.many_sessions, 2 * sizes.many_turns)}
        return {
            f"{name} {probe}": self._probe(probe, sessions=sessions, turns=turns)
            for name, (sessions, turns) in shapes.items()
            for probe in ("turns", "on_asyncio")
        }

    def feed(self) -> Round:
        shape = {"sessions": self._sizes.many_sessions, "turns": 4 * self._sizes.many_turns}
        return {"without": self._probe("turns", **shape), "with": self._probe("feed", **shape)}

    def owners(self) -> Round:
        return {name: self._probe("owners", stage="measure", **store) for name, store in self._owned_stores.items()}

    def caps(self) -> Round:
        return {name: self._probe("caps", stage="measure", **store) for name, store in self._capped_stores.items()}

    def restart(self) -> Round:
        return {
            name: self._probe("restart", stage="start", directory=directory, sessions=sessions, dies=True)
            for name, (directory, sessions) in self._idle_stores.items()
        }

    def recovery(self) -> Round:
        return {"few": self._recover(self._sizes.cut_sessions // 10), "many": self._recover(self._sizes.cut_sessions)}

    def parked(self) -> Round:
        idle = {"stage": "start", "idle_seconds": self._sizes.idle_seconds}
        return {name: self._probe("waiting", **idle, **store) for name, store in self._parked_stores.items()}

    def timers(self) -> Round:
        sizes = {"few": self._sizes.timers // 10, "many": self._sizes.timers}
        return {name: self._probe("waiting", stage="fire", **self._park(calls)) for name, calls in sizes.items()}

    def fork(self) -> Round:
        sizes = {"few": self._sizes.forked_turns // 10, "many": self._sizes.forked_turns}
        return {name: self._probe("history", stage="fork", turns=turns) for name, turns in sizes.items()}

    def search(self) -> Round:
        sizes = self._sizes
        counts = {"few": sizes.searched_messages // 10, "many": sizes.searched_messages}
        indexing = self._probe("history", stage="indexing", sessions=sizes.many_sessions, turns=sizes.many_turns)
        searches = {name: self._probe("history", stage="search", messages=count) for name, count in counts.items()}
        return {"indexing": indexing, **searches}

    def streams(self) -> Round:
        sizes = self._sizes
        pace = {"deltas": sizes.deltas, "interval_seconds": sizes.delta_interval_seconds}
        return {"tercet": self._probe("streams", sessions=sizes.streams, **pace)}

    def state(self) -> Round:
        return {"tercet": self._probe("state", keys=self._sizes.keys)}

    def sandbox(self) -> Round:
        return {"tercet": self._probe("sandbox", commands=self._sizes.single_turns)}

    def actors(self) -> Round:
        messages = self._sizes.messages
        return {
            "tercet": self._probe("messages", through="actor", messages=messages),
            "channel": self._probe("messages", through="channel", messages=messages),
            **self._on_peers((PYKKA,), messages=messages),
        }

    @cached_property
    def _idle_stores(self) -> dict[str, tuple[Path, int]]:
        """Built once for all the rounds, and never kept: another day's store would be another version's."""
        sizes = {"empty": 0, "full": self._sizes.idle_sessions}
        stores = {name: (self._launcher.new_directory(), sessions) for name, sessions in sizes.items()}
        for directory, sessions in stores.values():
            store = {"directory": directory, "sessions": sessions}
            self._probe("restart", stage="build", dies=True, timeout_seconds=BUILD_TIMEOUT_SECONDS, **store)
        return stores

    @cached_property
    def _owned_stores(self) -> dict[str, dict[str, object]]:
        sizes = {"few": max(10, self._sizes.idle_sessions // 100), "many": self._sizes.idle_sessions}
        stores = {name: {"directory": self._launcher.new_directory(), "sessions": size} for name, size in sizes.items()}
        for store in stores.values():
            self._probe("owners", stage="build", timeout_seconds=BUILD_TIMEOUT_SECONDS, **store)
        return stores

    @cached_property
    def _capped_stores(self) -> dict[str, dict[str, object]]:
        sizes = {"few": max(10, self._sizes.idle_sessions // 100), "many": self._sizes.idle_sessions}
        stores = {name: {"directory": self._launcher.new_directory(), "owners": size} for name, size in sizes.items()}
        for store in stores.values():
            self._probe("caps", stage="build", timeout_seconds=BUILD_TIMEOUT_SECONDS, **store)
        return stores

    @cached_property
    def _parked_stores(self) -> dict[str, dict[str, object]]:
        return {"empty": self._park(0), "full": self._park(self._sizes.idle_sessions)}

    def _park(self, calls: int) -> dict[str, object]:
        store = {"directory": self._launcher.new_directory(), "calls": calls, "dies": True}
        self._probe("waiting", stage="build", timeout_seconds=BUILD_TIMEOUT_SECONDS, **store)
        return store

    def _carry(self, subject: str, guess: int, **options: object) -> Figures:
        def load(users: int) -> Figures:
            return self._launcher.run("benchmarks.live.load", users=users, tokens=self._sizes.tokens, **options)

        most = self._sizes.most_users
        figures = most_users(load, min(self._carried.get(subject) or guess, most), most)
        self._carried[subject] = int(figures["users"])
        return figures

    def _race(self, sessions: int, turns: int) -> Round:
        ours, total = self._probe("turns", sessions=sessions, turns=turns), sessions * turns
        commits = round(ours["commits"] * total)
        floor = self._probe("floor", turns=total, commits=commits, bytes_each=round(ours["bytes"] * total / commits))
        return {"tercet": ours, "floor": floor, **self._on_peers(AGENT_PEERS, sessions=sessions, turns=turns)}

    def _stream(self, history: int) -> Round:
        shape = {"history": history, "turns": self._sizes.streamed_turns}
        return {"tercet": self._probe("served", **shape), **self._on_peers(STREAMING_PEERS, **shape)}

    def _recover(self, sessions: int) -> Figures:
        directory = self._launcher.new_directory()
        self._probe("recovery", stage="cut", directory=directory, sessions=sessions, dies=True)
        return self._probe("recovery", stage="recover", directory=directory, sessions=sessions)

    def _probe(self, name: str, **arguments: object) -> Figures:
        return self._launcher.run(f"benchmarks.probes.{name}", **arguments)

    def _on_peers(self, peers: tuple[Peer, ...], **arguments: int) -> Round:
        present = [peer for peer in peers if peer in self._peers]
        return {peer.name: self._launcher.run(peer.module, python=peer.python, **arguments) for peer in present}


@frozen
class Row:
    run: Callable[[Bench], Round]
    peers: tuple[Peer, ...] = ()


ROWS = {
    "capacity": Row(Bench.capacity, (*LIVE_PEERS, FASTAPI)),
    "capacity-ways": Row(Bench.capacity_ways),
    "single": Row(Bench.single, AGENT_PEERS),
    "many": Row(Bench.many, AGENT_PEERS),
    "growth": Row(Bench.growth),
    "served": Row(Bench.served, STREAMING_PEERS),
    "served-long": Row(Bench.served_long, STREAMING_PEERS),
    "steps": Row(Bench.steps, (DBOS_STEPS,)),
    "maps": Row(Bench.maps, (DBOS_QUEUE,)),
    "scale": Row(Bench.scale),
    "frames": Row(Bench.frames),
    "neighbours": Row(Bench.neighbours),
    "websocket": Row(Bench.websocket),
    "asyncio": Row(Bench.asyncio),
    "feed": Row(Bench.feed),
    "owners": Row(Bench.owners),
    "caps": Row(Bench.caps),
    "restart": Row(Bench.restart),
    "recovery": Row(Bench.recovery),
    "parked": Row(Bench.parked),
    "timers": Row(Bench.timers),
    "fork": Row(Bench.fork),
    "search": Row(Bench.search),
    "streams": Row(Bench.streams),
    "state": Row(Bench.state),
    "sandbox": Row(Bench.sandbox),
    "actors": Row(Bench.actors, (PYKKA,)),
}
