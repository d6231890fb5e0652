"""What `/metrics` shows, and the log: counts and times, never a request's content."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trueno.core.errors import StateError
from trueno.llm.model import Model
from trueno.serve.errors import log

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
#: The statistics of a model that go down as well as up.
_GAUGES = ("running", "waiting", "pages", "free_pages")
#: nginx's status for a client that left before its answer.
_LEFT = 499


class Metrics:
    def __init__(self, loaded: Callable[[], Mapping[str, Any]]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "trueno_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.seconds, self.first_token = (
            Histogram(f"trueno_{name}_seconds", about, [label], registry=registry, buckets=_SECONDS)
            for name, about, label in (
                ("request", "From a request to the end of its response", "route"),
                ("first_token", "From a request to a choice's first token", "model"),
            )
        )
        registry.register(_ModelStatistics(loaded))
        ProcessCollector(registry=registry)


class _ModelStatistics(Collector):
    def __init__(self, loaded: Callable[[], Mapping[str, Any]]) -> None:
        self._loaded = loaded

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Any] = {}
        for name, model in self._loaded().items():
            if not isinstance(model, Model):
                continue
            with suppress(StateError):
                for key, value in asdict(model.stats).items():
                    kind = GaugeMetricFamily if key in _GAUGES else CounterMetricFamily
                    family = kind(f"trueno_{key}", f"The model's stats.{key}", labels=["model"])
                    families.setdefault(key, family).add_metric([name], value)
        yield from families.values()


class Observer:
    """Middleware. It goes by the route, since a client chooses what else is in the address."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), _LEFT

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        with suppress(ClientDisconnect):
            await self._app(scope, receive, watched)
        route = getattr(scope.get("route"), "path", "other")
        seconds = time.perf_counter() - started
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(seconds)
        if route not in ("/health", "/metrics"):
            log.info("%s %d %.3f s", route, status, seconds)
