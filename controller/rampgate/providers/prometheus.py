"""Prometheus: instant queries, and exact counts from the raw samples of counters.

A sample counts once however often it is read, so windows overlap. Two rules keep the arms
comparable: what was added between two scrapes counts only if both lie in one stage, and neither
arm counts while the other is unseen.
"""

import contextlib
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise
from statistics import median_low
from typing import Any

from msgspec import Struct, field

from rampgate.providers.base import CounterQueries, MetricsProvider, QueryFailed
from rampgate.providers.counts import StoredCounts
from rampgate.spec.config import PrometheusConfig, url_below
from rampgate.spec.providers import family_of, narrowing_labels
from rampgate.spec.quantities import roughly
from rampgate.spec.state import CANDIDATE, CONTROL

_MOST_SERIES = 5000
_TRIES = 4
_MISSED_SCRAPES = 3
_LEAST_PATIENCE = 5.0
_LONGEST_WINDOW = 40
"""In scrapes. A longer backlog is read in steps."""
_FORGET_AFTER = 3600.0
"""Seconds for which a target may be silent while others of its arm are heard."""
_RESET_SHARE = 0.9
"""If series that held this much of the total have fallen, all were reset. Some exporters expire
a rare series by itself."""
_FEWEST_UNCOUNTED = 10
_UNCOUNTED_SHARE = 0.01
_NOTE = re.compile(r"PromQL info:|\d+ more info annotations omitted")
"""Advice about a sound answer, which Thanos and Prometheus 2 send among the warnings."""

Values = dict[bytes, float]
"""By a hash of the series' labels."""


@dataclass(frozen=True, slots=True)
class RawSeries:
    labels: Mapping[str, str]
    samples: list[tuple[float, float]]
    """Times and values, as they were scraped."""

    @property
    def id(self) -> bytes:
        return blake2b(repr(sorted(self.labels.items())).encode(), digest_size=8).digest()


@dataclass(frozen=True, slots=True)
class ArmSeries:
    """What one arm's two selectors gave."""

    events: Sequence[RawSeries]
    total: Sequence[RawSeries]


class Scrape(Struct, array_like=True):
    """The values that one target showed for one arm. Stored, it has the last of each series."""

    time: float
    events: Values = field(default_factory=dict)
    total: Values = field(default_factory=dict)

    def advance(self, scrape: "Scrape") -> tuple[float, float]:
        """Take the next scrape, and give the events and the total that it adds.

        A series that appears beside known ones began at zero, as an error counter does at the
        first error. Where all are new, their labels may only have changed, and they add nothing.
        """
        known = [(value, self.total[id]) for id, value in scrape.total.items() if id in self.total]
        continues = bool(known) or not scrape.events.keys().isdisjoint(self.events)
        fallen = sum(then for now, then in known if now < then)
        if fallen > _RESET_SHARE * sum(then for _, then in known):
            # The process restarted, so its rare counters did too, even one that is higher now.
            self.events = dict.fromkeys(self.events, 0)
            self.total = dict.fromkeys(self.total, 0)
        added = _increase(self.events, scrape.events), _increase(self.total, scrape.total)
        self.time = scrape.time
        self.events |= scrape.events
        self.total |= scrape.total
        return added if continues else (0.0, 0.0)


Scrapes = list[tuple[str, Scrape]]
"""Each with its target's name, in the order of time."""


class ScrapeCounts(StoredCounts):
    scrape_interval: float = field(default=60.0, name="pace")
    resumed: float = 0.0
    """Nothing before this is counted any more, because only one arm was seen then."""
    targets: list[dict[str, Scrape]] = field(default_factory=lambda: [{}, {}])

    @property
    def patience(self) -> float:
        """Seconds without a sample after which an arm is taken to be unseen."""
        return max(_MISSED_SCRAPES * self.scrape_interval, _LEAST_PATIENCE)

    @property
    def has_events(self) -> bool:
        return any(target.events for arm in self.targets for target in arm.values())

    def next_window(self, until: float) -> tuple[float, float]:
        end = min(until, self.read + max(_LONGEST_WINDOW * self.scrape_interval, 60))
        return min(self.read, end) - 2 * self.patience, end

    def add_window(self, arms: list[ArmSeries], selectors: list[str], end: float) -> None:
        """`selectors` are those of the totals, for messages."""
        self.scrape_interval = _scrape_interval(arms) or self.scrape_interval
        stage = self.stages[-1]
        scrapes = [_scrapes_in(arm) for arm in arms]
        heard = {arm: self._last_heard(arm, scrapes[arm]) for arm in stage.arms}
        both, either = min(heard.values()), max(heard.values())
        self._count(scrapes, both)
        if either - max(both, stage.start) > self.patience:
            self.resumed = either
            self._count(scrapes, either)
        self._forget_silent_targets()
        self.read = max(self.read, end)
        faults = (self._fault(arm, arms[arm], selectors[arm], heard[arm], end) for arm in heard)
        self.problem = next(filter(None, faults), None)

    def _last_heard(self, arm: int, scrapes: Scrapes) -> float:
        known = (*self.targets[arm].values(), *(scrape for _, scrape in scrapes))
        return max((scrape.time for scrape in known if scrape.total), default=0.0)

    def _count(self, scrapes: list[Scrapes], until: float) -> None:
        for arm, targets in enumerate(self.targets):
            for name, scrape in scrapes[arm]:
                if scrape.time > until:
                    break
                last = targets.setdefault(name, Scrape(0.0))
                since = last.time
                if since < scrape.time:
                    added = last.advance(scrape)
                    stage = self.stage_during(since, scrape.time)
                    if stage and since >= self.resumed:
                        stage.add(arm, *added)

    def _forget_silent_targets(self) -> None:
        for arm, targets in enumerate(self.targets):
            oldest = max((each.time for each in targets.values()), default=0) - _FORGET_AFTER
            self.targets[arm] = {name: each for name, each in targets.items() if each.time > oldest}

    def _fault(
        self, arm: int, found: ArmSeries, selector: str, heard: float, end: float
    ) -> str | None:
        for series in (*found.events, *found.total):
            time, value = series.samples[-1]
            if not _is_count(value) and end - time <= self.patience:
                name = series.labels.get("__name__", "a counter")
                return f"{name} reads {'NaN' if math.isnan(value) else value}, which is no count"
        # The candidate's series may not exist before its first request.
        expected = self.stages[-1].start if arm == CANDIDATE else 0.0
        if end - max(heard, expected) <= self.patience:
            return None
        if not heard:
            return f"{selector} matches no series"
        return f"{selector} has had no sample for {roughly(end - heard)}"


class Prometheus(MetricsProvider[PrometheusConfig, ScrapeCounts]):
    counts_type = ScrapeCounts

    async def value(self, query: str, namespace: str, since: float = 0.0) -> float | None:
        """An instant query is evaluated now, which is never before `since`."""
        kind, result = await self._query({"query": query}, namespace)
        if kind not in ("scalar", "vector"):
            what = "a range of values" if kind == "matrix" else "text"
            raise QueryFailed(f"it gave {what}, where one number is needed")
        if kind == "vector" and len(result) > 1:
            raise QueryFailed(f"it gave {len(result):,} series; make one of them with sum or max")
        with self._understood():
            samples = [result] if kind == "scalar" else [each["value"] for each in result]
            return float(samples[0][1]) if samples else None

    async def count(self, queries: CounterQueries, counts: ScrapeCounts, until: float) -> None:
        start, end = counts.next_window(until)
        arms = [await self.read_arm(queries, arm, start, end) for arm in (CONTROL, CANDIDATE)]
        control, candidate = ({each.id for each in (*arm.events, *arm.total)} for arm in arms)
        if control & candidate:
            raise QueryFailed(f"{' and '.join(queries.totals)} have series in common")
        counts.add_window(arms, queries.totals, end)
        if end < until or counts.problem or counts.has_events:
            return
        # That no event has been seen is good news only if one could have been.
        family = family_of(queries.events[CONTROL])
        if not await self.value(f"count({family})", queries.namespace):
            counts.problem = (
                f"nothing matches {family}, so no event could be seen; check the names, "
                "or export that counter from zero"
            )
        labels = narrowing_labels(queries.events[CANDIDATE], queries.totals[CANDIDATE])
        counts.problem = counts.problem or _uncounted_excess(arms, labels)

    async def read_arm(
        self, queries: CounterQueries, arm: int, start: float, end: float
    ) -> ArmSeries:
        """A scrape that arrived between two queries would be in the total and not the events, and
        look like a burst of failures. So the total is read before the events and after them."""

        async def read(selector: str) -> list[RawSeries]:
            """Raw samples, with nothing interpolated and none repeated."""
            query = f"{selector}[{max(round((end - start) * 1000), 1)}ms]"
            _, result = await self._query({"query": query, "time": f"{end:.3f}"}, queries.namespace)
            if len(result) > _MOST_SERIES:
                raise QueryFailed(f"{selector} matches over {_MOST_SERIES:,} series; narrow it")
            with self._understood():
                return [
                    RawSeries(each["metric"], [(float(t), float(v)) for t, v in each["values"]])
                    for each in result
                ]

        before = await read(queries.totals[arm])
        for _ in range(_TRIES):
            events = await read(queries.events[arm])
            total = await read(queries.totals[arm])
            if sum(len(s.samples) for s in before) == sum(len(s.samples) for s in total):
                return ArmSeries(events, total)
            before = total
        raise QueryFailed(f"samples keep arriving late; raise the delay of {self.name}")

    async def _query(self, form: dict[str, str], namespace: str) -> tuple[str, list[Any]]:
        config = self.config
        headers = {}
        if config.tenant:
            headers[config.tenant_header] = config.tenant.replace("{{namespace}}", namespace)
        if config.token:
            headers["authorization"] = f"Bearer {self._credential(config.token, 'token')}"
        url = url_below(config.url, "/api/v1/query")
        response, body = await self._send("POST", url, data=form, headers=headers)
        code = response.status_code
        if code != 200 and not (code in (400, 422, 503) and body.startswith(b"{")):
            raise self._refused(code)
        with self._understood():
            answer = json.loads(body)
            if answer["status"] != "success":
                raise self._failure(f"refused the query ({str(answer['error'])[:300]})")
            for warning in answer.get("warnings") or ():  # How Thanos marks a partial answer.
                if not _NOTE.match(warning):
                    raise self._failure(f"doubts its own answer ({warning[:300]})")
            return answer["data"]["resultType"], list(answer["data"]["result"] or ())

    @contextlib.contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._failure("gave an answer that is not a query's result") from None


def _uncounted_excess(arms: list[ArmSeries], labels: list[str]) -> str | None:
    """A selector with a misspelt value matches nothing, as that of a faultless service does. They
    differ where the candidate has far more requests than stable with some value of its labels."""
    control, candidate = (_requests_by(labels, arm.total) for arm in arms)
    for values, requests in candidate.items():
        share = requests / (candidate.total() or 1)
        usual = control[values] / (control.total() or 1)
        if control and requests >= _FEWEST_UNCOUNTED and share > 2 * usual + _UNCOUNTED_SHARE:
            return (
                f"{share:.0%} of the candidate's requests have {values[:200]}, against {usual:.0%} "
                "of stable's, and `events` has matched nothing; check its values, or export that "
                "counter from zero"
            )
    return None


def _requests_by(labels: list[str], found: Sequence[RawSeries]) -> Counter[str]:
    requests = Counter[str]()
    for series in found:
        values = ", ".join(f'{label}="{series.labels.get(label, "")}"' for label in labels)
        if _is_count(latest := series.samples[-1][1]):
            requests[values] += round(latest)
    return requests


def _increase(before: Values, after: Values) -> float:
    pairs = ((before.get(id, 0), now) for id, now in after.items())
    return sum(now - then if now >= then else now for then, now in pairs)


def _is_count(value: float) -> bool:
    return 0 <= value < math.inf


def _scrapes_in(arm: ArmSeries) -> Scrapes:
    """One with a NaN is left out whole: the next makes up for it."""
    scrapes: dict[tuple[float, str], Scrape] = {}
    for part, found in (("events", arm.events), ("total", arm.total)):
        for series in found:
            id = series.id
            target = f"{series.labels.get('job', '')}/{series.labels.get('instance', '')}"
            for time, value in series.samples:
                getattr(scrapes.setdefault((time, target), Scrape(time)), part)[id] = value
    return [
        (target, scrape)
        for (_, target), scrape in sorted(scrapes.items())
        if all(map(_is_count, (*scrape.events.values(), *scrape.total.values())))
    ]


def _scrape_interval(arms: Iterable[ArmSeries]) -> float | None:
    """That of the slowest target, if any has been scraped twice."""
    gaps: dict[str | None, list[float]] = defaultdict(list)
    for series in (series for arm in arms for series in arm.total):
        times = [time for time, _ in series.samples]
        gaps[series.labels.get("job")] += [b - a for a, b in pairwise(times)]
    return max((median_low(each) for each in gaps.values() if each), default=None)
