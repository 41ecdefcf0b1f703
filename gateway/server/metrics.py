"""`/metrics`. The runtime keeps plain counters, and they become Prometheus metrics only when they are scraped."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tercet.gateway.server.http import Response
from tercet.gateway.server.listener import Listener
from tercet.runtime.runtime import Runtime, backend_of
from tercet.runtime.tenants import Tenants

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_GAUGES = {
    "session_actors": "Sessions that have an actor.",
    "drains": "Sessions that are executing here.",
    "subscriptions": "Subscriptions to sessions.",
}


def render_metrics(runtime: Runtime, listener: Listener, tenants: Tenants | None) -> Response:
    registry = CollectorRegistry()
    registry.register(_Collector(runtime, listener, tenants))
    return Response(200, generate_latest(registry), CONTENT_TYPE)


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
    family: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, label: str, values: Mapping[str, int]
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
