"""A router's second port: /healthz, /readyz and Prometheus's /metrics."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from http import HTTPStatus
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from rampgate.router.counters import BUCKETS, RESULTS, WorkerStats
from rampgate.router.exchange import HttpError
from rampgate.router.http1.parse import parse_request
from rampgate.spec.resources import Key

_PREFIX = "rampgate_router_"
_LABELS = ["namespace", "rollout"]


class _RouterCollector(Collector):
    def __init__(self, key: Key, stats: WorkerStats) -> None:
        self._key = list(key)
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        yield from self._calls()
        stats = self._stats
        counters = self._stats.counters
        totals = (
            ("refused_requests", counters.refused, "Requests that broke HTTP's rules or a limit."),
            ("anonymous_requests", counters.anonymous, "Matched requests with no unit id."),
            ("shed_mirrors", counters.shed, "Mirrored calls that were not made."),
            ("lost_evidence", counters.lost, "Requests whose evidence was lost."),
            ("failed_deliveries", counters.failed_deliveries, "Failed tries to deliver evidence."),
            ("trips", counters.trips, "Times that a worker took a failing candidate's users away."),
            ("diverted_requests", counters.diverted, "The candidate's requests that stable got."),
            ("relayed_connections", counters.relayed, "Connections that were passed on unread."),
            ("failed_relays", counters.failed_relays, "Those that did not reach the backend."),
            ("dropped_log_lines", counters.dropped_log_lines, "Lines that found the log blocked."),
        )
        levels = (
            ("ready", stats.ready, "1 while the router has a routing and is not stopping."),
            ("connections", stats.connections, "Open client connections."),
            ("calls_in_flight", stats.calls, "Calls to backends that have not ended."),
            ("evidence_backlog_bytes", stats.backlog, "Evidence that waits for the controller."),
            ("last_delivery_timestamp_seconds", stats.delivered_at, "When evidence last arrived."),
            ("tripped_workers", stats.tripped, "Workers that keep users from the candidate."),
            ("scoring_delay_seconds", stats.scoring_delay, "The longest wait for the scorer."),
        )
        for kind, rows in ((CounterMetricFamily, totals), (GaugeMetricFamily, levels)):
            for name, value, meaning in rows:
                family = kind(_PREFIX + name, meaning, labels=_LABELS)
                family.add_metric(self._key, value)
                yield family

    def _calls(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            _PREFIX + "requests", "Calls to backends.", labels=[*_LABELS, "arm", "result"]
        )
        durations = HistogramMetricFamily(
            _PREFIX + "request_duration_seconds",
            "From a request's last byte to its answer's.",
            labels=[*_LABELS, "arm"],
        )
        bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
        for role, calls in self._stats.counters.calls.items():
            results: Counter[str] = Counter()
            for result, count in zip(RESULTS, calls.results, strict=True):
                results[result] += count
            for result, count in results.items():
                requests.add_metric([*self._key, role, result], count)
            buckets = list(zip(bounds, accumulate(calls.durations), strict=True))
            durations.add_metric([*self._key, role], buckets, calls.seconds)
        yield from (requests, durations)


def _page(path: bytes, key: Key, stats: WorkerStats) -> tuple[int, bytes]:
    if path == b"/metrics":
        return 200, generate_latest(_RouterCollector(key, stats))
    if path == b"/healthz" or (path == b"/readyz" and stats.ready):
        return 200, b"ok\n"
    if path == b"/readyz":
        return 503, b"not ready: it has no usable routing, or is stopping\n"
    return 404, b"try /healthz, /readyz or /metrics\n"


async def serve_metrics(
    listener: socket.socket, key: Key, total: Callable[[], WorkerStats]
) -> asyncio.Server:
    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError, HttpError):
            request = parse_request(await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 10))
            status, body = _page(request.target.partition(b"?")[0], key, total())
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
                "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                f"Content-Length: {len(body)}\r\n\r\n"
            )
            writer.write(head.encode() + (b"" if request.method == b"HEAD" else body))

    return await asyncio.start_server(respond, sock=listener)
