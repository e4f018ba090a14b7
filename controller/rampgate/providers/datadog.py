"""Datadog: the timeseries query of its API v1, within the account's rate limit.

Datadog keeps counts as sums in buckets of time, and has no point where nothing happened. A point
may come late. So recent buckets are read again at each poll and are stored with the counts, which
take only what a bucket has gained.
"""

import asyncio
import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

import httpx
import msgspec
from msgspec import Struct, field

from rampgate.providers.base import CounterQueries, MetricsProvider, QueryFailed
from rampgate.providers.counts import StoredCounts
from rampgate.spec.config import DatadogConfig, url_below
from rampgate.spec.providers import DATADOG_TERM, is_tag_list
from rampgate.spec.quantities import roughly
from rampgate.spec.state import CANDIDATE, CONTROL

_QUERY = "/api/v1/query"
_BUCKET = 10
"""The Agent's flush interval for DogStatsD. This and the following times are in seconds."""
_LATE = 600
"""A point still counts if it comes this much later than `delay` allows."""
_LEAD_IN = 300
"""Read before that, to see how long an arm had been silent. It is the longest silence, too."""
_LONGEST_STEP = 1800
"""With those two it makes 270 buckets. Past about 300, Datadog may widen them."""
_VALUE_WINDOW = 600
_STALE = 120
_HISTORY = 7 * 86_400
"""How far back a filter is tried, to see that it can match at all."""
_SHORTEST_GAP = 60
_MISSED_REQUESTS = 20
"""An arm is unseen once it has been silent for that gap, and the other's traffic says that it
served about this many."""

Bucket = list[list[float]]
"""Events and total, by arm."""
AnyReply = TypeVar("AnyReply")


class _Timeseries(Struct):
    pointlist: list[tuple[float, float | None]]
    """Each bucket's start, in milliseconds, and its value."""
    interval: int
    length: int | None = None
    query_index: int = 0

    def points(self, start: float, end: float) -> list[tuple[float, float]]:
        """Of the buckets that lie wholly between the times, so not of one that is still filling."""
        timed = ((time / 1000, value) for time, value in self.pointlist if value is not None)
        return [(time, value) for time, value in timed if start <= time <= end - self.interval]


class _QueryReply(Struct):
    status: str
    series: list[_Timeseries] | None = None


class _Metadata(Struct):
    type: str | None = None
    statsd_interval: int | None = None


class _Complaint(Struct):
    """A query's fault comes as `error` with a 200, and a request's as `errors`."""

    error: str | None = None
    errors: list[Any] | None = None


class BucketCounts(StoredCounts):
    width: int = 0
    """The seconds in a bucket. It is 0 until the metrics are known to be counts."""
    recent: dict[int, Bucket] = field(default_factory=dict)
    """What has been counted of each bucket that may still gain points, by its start."""

    def next_window(self, until: float) -> tuple[int, float]:
        end = min(until, self.read + _LONGEST_STEP)
        start = min(self.read, end) - _LATE - _LEAD_IN
        return int(start // self.width) * self.width, end

    def has_lost_points(self, buckets: Mapping[int, Bucket], end: float) -> bool:
        return any(
            now < before - 0.5
            for time, counted in self.recent.items()
            if time + self.width <= end
            for arm in (CONTROL, CANDIDATE)
            for before, now in zip(counted[arm], buckets.get(time, _empty())[arm], strict=True)
        )

    def add_window(self, buckets: Mapping[int, Bucket], totals: list[str], end: float) -> None:
        """`totals` are the queries, for messages."""
        unseen = dict(self._unseen_arms(buckets))
        for time, bucket in buckets.items():
            stage = self.stage_during(time, time + self.width)
            if stage is None or time in unseen or time < self.read - _LATE:
                continue
            counted = self.recent.setdefault(time, _empty())
            for arm, (events, total) in enumerate(bucket):
                before = counted[arm]
                counted[arm] = [max(events, before[0]), max(total, before[1])]
                stage.add(arm, counted[arm][0] - before[0], counted[arm][1] - before[1])
        self.read = max(self.read, end)
        self.recent = {t: bucket for t, bucket in self.recent.items() if t >= self.read - _LATE}
        self.problem = self._silence(buckets, unseen.get(max(buckets, default=0)), totals, end)

    def _unseen_arms(self, buckets: Mapping[int, Bucket]) -> Iterator[tuple[int, int]]:
        """Each bucket in which an arm is unseen, with that arm. An incident at such a time would
        count against the other arm alone."""
        for arm, other in ((CONTROL, CANDIDATE), (CANDIDATE, CONTROL)):
            heard = min(buckets, default=0)
            missed = 0.0
            for time, bucket in sorted(buckets.items()):
                stage = self.stage_during(time, time + self.width)
                if bucket[arm][1]:
                    heard = time + self.width
                    missed = 0.0
                elif stage and 0 < stage.share < 1:
                    shares = (1 - stage.share, stage.share)
                    missed += bucket[other][1] * shares[arm] / shares[other]
                    gap = time - max(heard, stage.start)
                    if gap >= _SHORTEST_GAP and missed >= _MISSED_REQUESTS:
                        yield time, arm

    def _silence(
        self, buckets: Mapping[int, Bucket], unseen: int | None, totals: list[str], end: float
    ) -> str | None:
        stage = self.stages[-1]
        heard = [
            max((time + self.width for time in buckets if buckets[time][arm][1]), default=0)
            for arm in (CONTROL, CANDIDATE)
        ]
        # The candidate has no points before its first request.
        due = [heard[CONTROL], max(heard[CANDIDATE], stage.start)]
        stalled = end - max(due[arm] for arm in stage.arms) > _STALE
        for arm in stage.arms:
            if stalled or arm == unseen or end - due[arm] > _LEAD_IN:
                if not heard[arm]:
                    return f"{totals[arm]} matches no recent points"
                return f"{totals[arm]} has had no point for {roughly(end - heard[arm])}"
        return None


class _RateLimit:
    """Spreads the requests that are left evenly over the rest of Datadog's period. They are the
    whole organisation's, so what other clients use slows the polls too."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._queue = asyncio.Lock()
        self._spacing = 0.0
        self._last_turn = 0.0
        self.spent_until = 0.0

    async def wait_for_turn(self) -> None:
        async with self._queue:
            await asyncio.sleep(self._last_turn + self._spacing - self._clock())
            self._last_turn = self._clock()

    def update(self, headers: Mapping[str, str], refused: bool) -> None:
        remaining = _number(headers, "x-ratelimit-remaining")
        reset = _number(headers, "x-ratelimit-reset")
        if reset is None:
            reset = _number(headers, "x-ratelimit-period") or 60
        seconds = min(max(reset, 1), 3600)
        if refused or remaining == 0:
            self.spent_until = self._clock() + seconds
            self._spacing = 0.0  # Until then a poll sends nothing, and says why.
        elif remaining:
            self._spacing = seconds / remaining


class Datadog(MetricsProvider[DatadogConfig, BucketCounts]):
    counts_type = BucketCounts
    shortest_interval = _BUCKET

    def __init__(self, name: str, config: DatadogConfig, clock: Callable[[], float]) -> None:
        super().__init__(name, config, clock)
        self._rate_limit = _RateLimit(clock)
        self._known_to_match: set[str] = set()

    async def wait_for_turn(self) -> None:
        await self._rate_limit.wait_for_turn()

    async def value(self, query: str, namespace: str, since: float) -> float | None:
        """That of the last whole bucket, unless it is stale."""
        end = self._clock() - self.config.delay
        found = await self._query(query, end - _VALUE_WINDOW, end)
        if len(found) > 1:
            raise QueryFailed(f"it gave {len(found):,} series; make one of them, with no `by`")
        # In arithmetic, Datadog takes a count that matches nothing for zero.
        terms = list(DATADOG_TERM.finditer(query))
        if found and len(terms) > 1:
            for term in terms:
                if problem := await self._never_matches(term, terms):
                    raise QueryFailed(problem)
        points = found[0].points(since, end) if found else []
        if not points:
            return None
        time, value = max(points)
        interval = found[0].interval
        return value if end - (time + interval) <= max(_STALE, interval) else None

    async def count(self, queries: CounterQueries, counts: BucketCounts, until: float) -> None:
        if len(set(queries.totals)) < 2 or len(set(queries.events)) < 2:
            raise QueryFailed("its queries are the same for both arms, once names are made tags")
        terms = list(DATADOG_TERM.finditer(f"{queries.events[CONTROL]},{queries.totals[CONTROL]}"))
        if not counts.width:
            widths = [await self._bucket_width(name) for name in {term["metric"] for term in terms}]
            counts.width = math.lcm(*widths)
        start, end = counts.next_window(until)
        buckets = await self._buckets(queries, counts.width, start, end)
        partial = counts.has_lost_points(buckets, end)
        lost = "gave less than it had given for the same time, so its answer may be partial"
        if partial and end < until:  # Most of a backlog's step is never read again.
            raise self._failure(lost)
        counts.add_window(buckets, queries.totals, end)
        has_events = any(events for stage in counts.stages for events, _ in stage.counts)
        if partial:
            counts.problem = f"{self.title} {lost}"
        elif end >= until and not (counts.problem or has_events):
            counts.problem = await self._never_matches(terms[0], terms)

    async def _bucket_width(self, metric: str) -> int:
        """`as_count()` leaves a gauge as it is, and no query's reply says that it is one."""
        metadata = await self._get(f"/api/v1/metrics/{metric}", {}, _Metadata)
        if metadata.type not in ("count", "rate"):
            raise self._failure(
                f"does not list {metric} as a count or a rate, so its sum is no number of "
                "events; use a metric that is submitted as one"
            )
        return math.lcm(_BUCKET, metadata.statsd_interval or _BUCKET)

    async def _buckets(
        self, queries: CounterQueries, width: int, start: int, end: float
    ) -> dict[int, Bucket]:
        """One request has all four queries, so they see the same points and cost one call."""
        asked = [query for arm in zip(queries.events, queries.totals, strict=True) for query in arm]
        joined = ",".join(f"{query}.rollup(sum, {width})" for query in asked)
        found = await self._query(joined, start, end)
        indices = sorted(series.query_index for series in found)
        if indices != sorted(set(indices) & set(range(len(asked)))):
            raise self._failure("gave several series for one sum")
        buckets: dict[int, Bucket] = {}
        for series in found:
            arm, part = divmod(series.query_index, 2)
            for time, value in series.points(start, end):
                if series.interval != width or time % width:
                    raise self._failure(
                        f"gave buckets of {series.interval} s where {width} s were asked for; "
                        "set the metric's interval in Datadog, then `rampgate retry`"
                    )
                if value < 0:
                    raise QueryFailed(f"{asked[series.query_index]} reads {value:g}, no count")
                # A rate times its interval is a whole number only nearly.
                buckets.setdefault(int(time), _empty())[arm][part] = round(value, 3)
        return buckets

    async def _never_matches(self, term: re.Match[str], terms: list[re.Match[str]]) -> str | None:
        """A misspelt name gives no points, just as good news does. So the term must have had one
        at some time, for any version: the tags that all terms share may have any value."""
        scope = term["scope"]
        if is_tag_list(scope):
            shared = set.intersection(*(set(_tags(each["scope"])) for each in terms))
            scope = ",".join(_any_value(tag) if tag in shared else tag for tag in _tags(scope))
        query = f"{term['aggregator'] or ''}{term['metric']}{{{scope}}}"
        if query not in self._known_to_match:
            now = self._clock()
            found = await self._query(query, now - _HISTORY, now)
            if not any(series.points(0, math.inf) for series in found):
                return (
                    f"{query} has matched nothing for {roughly(_HISTORY)}, so no event could be "
                    "seen; check the names, or submit a count of zero with those tags"
                )
            self._known_to_match.add(query)
        return None

    async def _query(self, query: str, start: float, end: float) -> list[_Timeseries]:
        window = {"from": math.floor(start), "to": math.ceil(end), "query": query}
        reply = await self._get(_QUERY, window, _QueryReply)
        if reply.status != "ok":
            raise self._failure("refused the query, and gave no reason")
        found = reply.series or []
        if any(series.length not in (None, len(series.pointlist)) for series in found):
            raise self._failure("gave only a part of a series")
        return found

    async def _get(self, path: str, params: dict[str, Any], shape: type[AnyReply]) -> AnyReply:
        if self._clock() < self._rate_limit.spent_until:
            raise self._spent()
        keys = {
            "dd-api-key": self._credential(self.config.api_key, "API key"),
            "dd-application-key": self._credential(self.config.application_key, "application key"),
        }
        url = httpx.URL(url_below(self.config.address, path)).copy_merge_params(params)
        response, body = await self._send("GET", str(url), headers=keys)
        code = response.status_code
        if path == _QUERY or code == 429:  # Other endpoints have limits of their own.
            self._rate_limit.update(response.headers, refused=code == 429)
        if code == 429:
            raise self._spent()
        if code in (401, 403):
            permission = "timeseries_query" if path == _QUERY else "metrics_read"
            raise self._refused(code, f"; check the site, the keys and the {permission} permission")
        if code == 404 and path != _QUERY:
            raise self._failure(f"has no metric {path.rpartition('/')[2]}; check the name")
        if code in (200, 400) and (complaint := _complaint(body)):
            for key in keys.values():
                complaint = complaint.replace(key, "[redacted]")
            raise self._failure(f"refused the query ({complaint[:300]})")
        if code != 200:
            raise self._refused(code)
        try:
            return msgspec.json.decode(body, type=shape)
        except (ValueError, RecursionError):
            raise self._failure("gave an answer that is not a query's result") from None

    def _spent(self) -> QueryFailed:
        reset = datetime.fromtimestamp(self._rate_limit.spent_until, UTC)
        return self._failure(
            f"has spent its rate limit, and is asked again at {reset:%H:%M:%S} UTC"
        )


def _empty() -> Bucket:
    return [[0.0, 0.0], [0.0, 0.0]]


def _number(headers: Mapping[str, str], name: str) -> int | None:
    text = headers.get(name, "")
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None


def _tags(scope: str) -> list[str]:
    return [tag.strip() for tag in scope.split(",")]


def _any_value(tag: str) -> str:
    key, colon, _ = tag.partition(":")
    return f"{key}:*" if colon and not key.startswith("!") else tag


def _complaint(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body, type=_Complaint)
    except (ValueError, RecursionError):
        return ""
    return " ".join((found.error or "; ".join(map(str, found.errors or ()))).split())
