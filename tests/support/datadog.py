"""A stand-in for Datadog's metrics API, written from its documentation.

It has the two keys, the rate limit's headers, metadata, and queries with commas between them.
Buckets are aligned to the epoch and widen with the window. Time with no submission has no point,
the last bucket is given while it fills, and a query's fault comes inside a 200.
"""

import math
import re
import time
from fnmatch import fnmatchcase
from urllib.parse import parse_qs, urlsplit

from tests.support.models import ModelServer, Reply

KEYS = {"DD_API_KEY": "0123apikey4567", "DD_APP_KEY": "89abapplicationkeycdef"}
_TERM = re.compile(
    r"(sum|avg|max):([\w.]+)\{([^{}]*)\}( by \{\w+\})?(\.as_count\(\))?(?:\.rollup\(\w+, (\d+)\))?"
)
_MOST_POINTS = 300


class DatadogStandIn(ModelServer):
    def __init__(self, clock=time.time):
        super().__init__(self._answer)
        self.clock = clock
        self.points = []
        self.metadata = {}
        self.limit, self.period, self.used = 100_000, 3600, {}
        self.tamper = lambda reply: reply

    def settings(self, **more):
        """As the controller's configuration names it."""
        keys = {"apiKey": {"env": "DD_API_KEY"}, "applicationKey": {"env": "DD_APP_KEY"}}
        return {"url": self.url} | keys | more

    def submit(self, metric, value, at=None, kind="count", **tags):
        self.metadata.setdefault(metric, {"type": kind, "statsd_interval": None})
        named = {f"{key}:{text}" for key, text in tags.items()}
        self.points.append((metric, named, self.clock() if at is None else at, value))

    def _answer(self, request):
        given = [request.headers.get(name) for name in ("dd-api-key", "dd-application-key")]
        if given != [*KEYS.values()]:
            return Reply({"errors": ["Forbidden"]}, 403)
        url = urlsplit(request.path)
        if url.path != "/api/v1/query":
            found = self.metadata.get(url.path.removeprefix("/api/v1/metrics/"))
            return found or Reply({"errors": ["Not found"]}, 404)
        period, elapsed = divmod(self.clock(), self.period)
        used = self.used[period] = self.used.get(period, 0) + 1
        headers = {
            "X-RateLimit-Limit": self.limit,
            "X-RateLimit-Period": self.period,
            "X-RateLimit-Remaining": max(self.limit - used, 0),
            "X-RateLimit-Reset": math.ceil(self.period - elapsed),
        }
        if used > self.limit:
            return Reply({"errors": ["Too many requests"]}, 429, headers=headers)
        asked = {name: values[0] for name, values in parse_qs(url.query).items()}
        reply = self.tamper(self._query(asked["query"], int(asked["from"]), int(asked["to"])))
        return reply if isinstance(reply, Reply) else Reply(reply, headers=headers)

    def _query(self, text, start, end):
        series = []
        for index, query in enumerate(re.split(r",(?=(?:sum|avg|max):)", text)):
            terms = [_TERM.fullmatch(part) for part in query.split(" / ")]
            if not all(terms):
                return {"status": "error", "error": f"Error parsing query: \n{query}", "series": []}
            interval = max(int(terms[0][6] or 1), math.ceil((end - start) / _MOST_POINTS))
            groups, *divisors = (self._groups(term, start, end, interval) for term in terms)
            for divisor in divisors:  # Counts are aligned as zero.
                above = groups.get("", {})
                groups = {
                    name: {at: above.get(at, 0) / value for at, value in below.items()}
                    for name, below in divisor.items()
                }
            for buckets in groups.values():
                points = [[at * 1000.0, value] for at, value in sorted(buckets.items())]
                shape = {"interval": interval, "length": len(points), "query_index": index}
                series.append({"pointlist": points, "expression": query} | shape)
        # The series of one reply share their times, with null where one has no value.
        times = {at for each in series for at, _ in each["pointlist"]}
        for each in series:
            each["pointlist"] = [[at, dict(each["pointlist"]).get(at)] for at in sorted(times)]
            each["length"] = len(times)
        return {"status": "ok", "res_type": "time_series", "series": series, "message": ""}

    def _groups(self, term, start, end, interval):
        aggregator, metric, scope, by, *_ = term.groups()
        groups = {}
        for name, tags, at, value in self.points:
            bucket = int(at // interval) * interval
            if name == metric and start <= bucket and at <= end and _matches(scope, tags):
                group = groups.setdefault(str(sorted(tags)) if by else "", {})
                group.setdefault(bucket, []).append(value)
        combine = {"sum": sum, "max": max, "avg": lambda v: sum(v) / len(v)}[aggregator]
        return {
            name: {at: combine(values) for at, values in group.items()}
            for name, group in groups.items()
        }


def _matches(scope, tags):
    return all(
        any(fnmatchcase(tag, wanted.lstrip("!")) for tag in tags) != wanted.startswith("!")
        for wanted in map(str.strip, scope.split(","))
    )
