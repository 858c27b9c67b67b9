"""What `/metrics` tells Prometheus."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from dunnock.engine.stats import SchedulerStats, StepReport
from dunnock.errors import SchedulerError
from dunnock.server.models import Models, ServedModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# Each of these gives a metric's name, then its field of `SchedulerStats` and its help.
_COUNTERS = {
    "prompt_tokens": ("total_prompt_tokens", "Prompt tokens of the requests that have started."),
    "generated_tokens": ("total_tokens_generated", "Tokens generated."),
    "steps": ("total_steps", "Forward passes."),
    "prefix_cache_hits": ("cache_hits", "Requests that found some of their prompt cached."),
    "prefix_cache_hit_tokens": ("cache_hit_tokens", "Prompt tokens that were found cached."),
    "preemptions": ("preemptions", "Times that a request gave up its pages and waited again."),
}
_GAUGES = {
    "kv_used_tokens": "KV cache that requests hold.",
    "kv_cached_tokens": "KV cache that only the prefix cache holds.",
    "kv_capacity_tokens": "The KV cache's capacity.",
}
_ENDINGS = ("completed", "failed", "cancelled")


class Metrics(Collector):
    """Counts from the moment that it is made, so warming up is left out.

    A model's counters start again each time that it is loaded.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self._before: dict[str, SchedulerStats] = {}
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._replies = Counter(
            "dunnock_http_requests", "HTTP requests.", ["route", "status"], registry=registry
        )
        self._histograms = [
            Histogram(
                f"dunnock_{name}_seconds", text, ["model"], registry=registry, buckets=_SECONDS
            )
            for name, text in (
                ("time_to_first_token", "From joining the queue to the first token."),
                ("token_gap", "Between two tokens of one answer."),
                ("request_latency", "From joining the queue to the end."),
            )
        ]
        for model in models:
            self._watch(model)
        models.on_load = self._watch

    def count_reply(self, route: str, status: int) -> None:
        self._replies.labels(route, status).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        now: dict[str, SchedulerStats] = {}
        up = GaugeMetricFamily("dunnock_engine_up", "0 once the engine has died.", labels=["model"])
        for model in self._models:
            up.add_metric([model.name], model.llm.failure is None)
            with suppress(SchedulerError):  # it has been closed
                now[model.name] = model.llm.stats()
        yield up

        def total(name: str, field: str) -> float:
            return float(getattr(now[name], field) - getattr(self._before[name], field))

        labels = ["model", "state"]
        live = GaugeMetricFamily("dunnock_requests", "Unfinished requests.", labels=labels)
        ended = CounterMetricFamily("dunnock_requests_finished", "Ended requests.", labels=labels)
        for name, stats in now.items():
            live.add_metric([name, "waiting"], stats.queue_depth)
            live.add_metric([name, "prefilling"], stats.active_count - stats.decoding_count)
            live.add_metric([name, "decoding"], stats.decoding_count)
            for state in _ENDINGS:
                ended.add_metric([name, state], total(name, f"total_{state}"))
        yield from (live, ended)
        for metric, (field, text) in _COUNTERS.items():
            counter = CounterMetricFamily(f"dunnock_{metric}", text, labels=["model"])
            for name in now:
                counter.add_metric([name], total(name, field))
            yield counter
        for field, text in _GAUGES.items():
            gauge = GaugeMetricFamily(f"dunnock_{field}", text, labels=["model"])
            for name, stats in now.items():
                gauge.add_metric([name], getattr(stats, field))
            yield gauge

    def _watch(self, model: ServedModel) -> None:
        first, gap, latency = (each.labels(model.name).observe for each in self._histograms)
        self._before[model.name], activity = model.llm.stats(), model.activity

        def observe(report: StepReport) -> None:
            activity.observe(report)  # an engine has only one hook, so this passes it on
            for seconds in report.first_token_waits:
                first(seconds)
            for seconds in report.token_gaps:
                gap(seconds)
            for request in report.finished:
                latency(request.total_latency or 0)

        model.llm.engine.batcher.on_step = observe
