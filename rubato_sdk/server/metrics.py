"""The server's Prometheus metrics."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

_FIRST_AUDIO_BUCKETS = (0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass(eq=False)
class _TotalCollector(Collector):
    name: str
    description: str
    get_value: Callable[[], float]

    def collect(self) -> list[CounterMetricFamily]:
        return [CounterMetricFamily(self.name, self.description, self.get_value())]


class ServerMetrics:
    """One app's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._add_counter("requests", "Finished requests.", "route", "status")
        self.utterances = self._add_counter("utterances", "Admitted utterances.", "outcome")
        self.rejections = self._add_counter("rejections", "Streams refused by a full server.")
        self.audio_seconds = self._add_counter("audio_seconds", "Generated speech that was sent.")
        self.first_audio_seconds = Histogram(
            "rubato_first_audio_seconds",
            "The time from an utterance's first text to its first audio.",
            buckets=_FIRST_AUDIO_BUCKETS,
            registry=self.registry,
        )

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        """Export `get_value()` as `rubato_NAME`."""
        Gauge(f"rubato_{name}", description, registry=self.registry).set_function(get_value)

    def add_total(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        """Export `get_value()`, which never decreases, as `rubato_NAME_total`."""
        self.registry.register(_TotalCollector(f"rubato_{name}", description, get_value))

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"rubato_{name}", description, labels, registry=self.registry)
