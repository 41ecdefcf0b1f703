"""The rounds that were measured, and the way that figures are written."""

from statistics import median

from attrs import field, frozen

from benchmarks.environments import AGENT_PEERS, DBOS_QUEUE, DBOS_STEPS, LIVE_PEERS, PYKKA, STREAMING_PEERS
from benchmarks.rows import Round, Sizes

TITLES = {
    "tercet": "Tercet",
    "mounted": "Tercet in FastAPI",
    "floor": "Bare SQLite commits",
    "channel": "Raw Trio channel",
    **{peer.name: peer.title for peer in (*AGENT_PEERS, *LIVE_PEERS, *STREAMING_PEERS, DBOS_STEPS, DBOS_QUEUE, PYKKA)},
}


@frozen
class Results:
    sizes: Sizes
    rounds: dict[str, list[Round]] = field(factory=dict)
    """By row."""

    def samples(self, row: str, subject: str, figure: str) -> list[float]:
        return [each[subject][figure] for each in self.rounds[row]]

    def median(self, row: str, subject: str, figure: str) -> float:
        return median(self.samples(row, subject, figure))

    def subjects(self, row: str) -> list[str]:
        return list(self.rounds[row][0])

    def peers(self, row: str, figure: str) -> dict[str, float]:
        """The medians of the peers that ran, by title."""
        present = [name for name in self.subjects(row) if name not in ("tercet", "mounted", "floor")]
        return {TITLES[name]: self.median(row, name, figure) for name in present}

    def shape(self, row: str) -> str:
        if row == "single":
            return f"1 session, {self.sizes.single_turns} turns"
        return f"{self.sizes.many_sessions} sessions, {self.sizes.many_turns} turns each"


def number(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{number(seconds * scale)} {unit}"


def megabytes(value: float) -> str:
    return f"{value:,.0f} MB"


def times(ratio: float) -> str:
    return f"{number(ratio)}\N{MULTIPLICATION SIGN}"
