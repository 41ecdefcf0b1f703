"""`/metrics`. The runtime keeps plain counters, and they become Prometheus metrics only when they are scraped."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import trio
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tercet.actors.storage.feed import taking
from tercet.gateway.server.http import Response
from tercet.gateway.server.listener import Listener
from tercet.runtime.runtime import Runtime, backend_of
from tercet.runtime.tenants import Tenants
from tercet.schema.errors import Unavailable
from tercet.schema.times import seconds_until

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
FEEDS_SECONDS = 2
"""The other metrics are given without the feeds' if the store takes longer."""
BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_GAUGES = {
    "session_actors": "Sessions that have an actor.",
    "drains": "Sessions that are executing here.",
    "subscriptions": "Subscriptions to sessions.",
}


async def render_metrics(runtime: Runtime, listener: Listener, tenants: Tenants | None) -> Response:
    registry = CollectorRegistry()
    registry.register(_Collector(runtime, listener, tenants))
    with suppress(Unavailable), trio.move_on_after(FEEDS_SECONDS):
        store = backend_of(runtime).core.store
        registry.register(_Feeds(await store.scan(taking.depths), store.placement.now()))
    return Response(200, generate_latest(registry), CONTENT_TYPE)


class _Feeds(Collector):
    """They are read from the store, so each node gives the same."""

    def __init__(self, depths: Sequence[taking.Depth], now: str) -> None:
        self._depths, self._now = depths, now

    def collect(self) -> Iterator[Metric]:
        depths = {each.feed: each.notices for each in self._depths}
        ages = {each.feed: max(seconds_until(self._now, each.oldest or self._now), 0) for each in self._depths}
        yield _by(GaugeMetricFamily, "tercet_feed_depth", "Notices that are not acknowledged.", "feed", depths)
        yield _by(GaugeMetricFamily, "tercet_feed_age_seconds", "The age of the oldest of those.", "feed", ages)


class _Collector(Collector):
    def __init__(self, runtime: Runtime, listener: Listener, tenants: Tenants | None) -> None:
        self._backend, self._listener, self._tenants = backend_of(runtime), listener, tenants

    def collect(self) -> Iterator[Metric]:
        counts = self._backend.counters
        events = counts.event_counts
        yield CounterMetricFamily("tercet_commits", "Transactions committed.", counts.batch_sizes.total())
        yield _batch_sizes(counts.batch_sizes)
        yield _by(CounterMetricFamily, "tercet_events", "Events committed.", "type", events)
        steps = {outcome: events[f"step.{outcome}"] for outcome in ("ended", "failed", "interrupted")}
        yield _by(CounterMetricFamily, "tercet_steps", "Model steps that are over.", "outcome", steps)
        yield CounterMetricFamily("tercet_recoveries", "Steps recovered after a crash.", events["step.recovered"])
        kinds = ("input", "output", "cache_read", "cache_write")
        tokens = {kind: getattr(counts, f"{kind}_tokens") for kind in kinds}
        yield _by(CounterMetricFamily, "tercet_tokens", "Tokens that providers reported.", "kind", tokens)
        yield CounterMetricFamily("tercet_cost", "What those tokens cost, where a price is known.", float(counts.cost))

        loads = [self._backend.load(), *(self._tenants.loads() if self._tenants else ())]
        restarts, depths = Counter[str](), Counter[str]()
        for actor in (actor for load in loads for actor in load.actors):
            restarts[actor.name] += actor.restarts
            depths[actor.name] += actor.mailbox_depth
        if self._tenants:
            restarts.update(self._tenants.past_restarts)
            yield from _of_tenants(self._tenants)
        yield _by(CounterMetricFamily, "tercet_actor_restarts", "Restarts after a crash.", "actor", restarts)
        yield _by(GaugeMetricFamily, "tercet_mailbox_depth", "Messages that wait.", "actor", depths)
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"tercet_{name}", text, sum(getattr(load, name) for load in loads))
        yield GaugeMetricFamily(
            "tercet_connections", "Connections that showed the token.", len(self._listener.authenticated)
        )


def _of_tenants(tenants: Tenants) -> Iterator[Metric]:
    yield GaugeMetricFamily("tercet_tenants_open", "Tenants whose runtime is open.", len(tenants.cores))
    yield GaugeMetricFamily("tercet_tenants_open_limit", "How many may be.", tenants.max_open)
    yield CounterMetricFamily("tercet_tenant_openings", "Times that a tenant was opened.", tenants.openings)
    yield CounterMetricFamily("tercet_tenant_refusals", "Times that there was no room for one.", tenants.refusals)
    yield CounterMetricFamily("tercet_tenant_failures", "Times that one crashed or did not open.", tenants.failures)


def _by(
    family: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, label: str, values: Mapping[str, float]
) -> Metric:
    metric = family(name, text, labels=[label])
    for key, value in sorted(values.items()):
        metric.add_metric([key], value)
    return metric


def _batch_sizes(sizes: Counter[int]) -> Metric:
    buckets = [(f"{bound}.0", sum(sizes[size] for size in sizes if size <= bound)) for bound in BATCH_BOUNDS]
    return HistogramMetricFamily(
        "tercet_commit_batch_size",
        "Requests in one transaction.",
        buckets=[*buckets, ("+Inf", sizes.total())],
        sum_value=sum(size * commits for size, commits in sizes.items()),
    )
