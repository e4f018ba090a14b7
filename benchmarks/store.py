"""How fast the store takes evidence and outcomes, and what a look costs.

    python -m benchmarks.store [--database sqlite] [--only writes] [--units 10000000]

Writes are durable, as in production. CPU time is this process's and PostgreSQL's together.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from rampgate.evidence.batch import SHIP_INTERVAL, CohortBatch, Increment, Prediction
from rampgate.spec.resources import Key
from rampgate.spec.status import MetricStatus
from rampgate.store.store import Store
from tests.support.postgres import Postgres
from tests.support.store import ERRORS, StoredRun, T, key_of, outcome_metric, posted

RATE = 30_000
"""Rows a second on the simulated clock."""
BATCH = int(RATE * SHIP_INTERVAL)
GUARDRAILS = [
    ERRORS,
    {"name": "latency", "latency": {}, "margin": "15%"},
    {"name": "refusals", "check": {"refusal": {}}, "margin": "2pp"},
]
# The window is short, so that units fall due, and are settled, as fast as they come.
SALES = outcome_metric(outcome={"event": "sale", "window": "2s"})
RIGHT = {"name": "right", "label": {"jsonPath": "$.class"}, "margin": "2pp"}


class Bench:
    def __init__(self, name, url, server=None):
        self.name = name
        self.store = Store(url)
        self._server = server
        self._names = (Key("bench", f"r{number}") for number in itertools.count())
        self.chance = random.Random(1)

    def new_run(self, primary):
        return StoredRun(self.store, next(self._names), primary=primary, guardrails=GUARDRAILS)

    def server_cpu(self):
        seconds = Counter()
        for pid in self._server.pids() if self._server else ():
            with contextlib.suppress(OSError):
                seconds[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
        return seconds

    def timed(self, calls):
        """Wall and CPU seconds."""
        server, cpu, wall = self.server_cpu(), time.process_time(), time.perf_counter()
        for call in calls:
            call()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        return wall, cpu + (self.server_cpu() - server).total()

    def rate(self, what, rounds):
        """Each round is its rows and its calls, made ready outside the timing."""
        totals = [(rows, *self.timed(calls)) for rows, calls in rounds]
        rows, wall, cpu = map(sum, zip(*totals, strict=True))
        self.show(what, f"{rows / wall:9,.0f} a second  {rows / cpu:9,.0f} a CPU second")

    def show(self, what, figures):
        print(f"{self.name:10} {what:44} {figures}", flush=True)

    def batch(self, stored, keys, at):
        values = [0.0, 0.0] * bool(stored.run.plan.primary) + [1.0, 0.0] * len(GUARDRAILS)
        step = SHIP_INTERVAL / len(keys)
        increments = [
            Increment(key, key & 1, T + at - step * place, values) for place, key in enumerate(keys)
        ]
        latency = len(stored.run.plan.metrics) - 2
        histograms = {latency: {arm: dict.fromkeys(range(2400, 2700), 5) for arm in (0, 1)}}
        part = CohortBatch("canary", increments, histograms=histograms)
        return stored.batch(at, cohorts=[part], matched=len(keys))


def steps(rows):
    """The simulated time of each batch, and its rows' numbers."""
    for step in range(rows // BATCH):
        yield (step + 1) * SHIP_INTERVAL, range(step * BATCH, (step + 1) * BATCH)


def evidence(bench, rows, primary, users=None):
    stored = bench.new_run(primary)
    for at, numbers in steps(rows):
        drawn = bench.chance.sample(range(users), BATCH) if users else numbers
        batch = bench.batch(stored, [key_of(user) for user in drawn], at)
        stored.post(posted("anyone", at))
        yield BATCH, [lambda batch=batch, at=at: stored.ingest(batch, at)]


def posts(bench, rows, ids, size=BATCH):
    """Prompt outcomes about 100,000 enrolled units, whose windows are open."""
    stored = bench.new_run(outcome_metric())
    for _, numbers in steps(100_000):
        stored.ingest(bench.batch(stored, [key_of(user) for user in numbers], 0))
    for at, numbers in steps(rows):
        outcomes = [
            posted(bench.chance.randrange(100_000), at, id=str(n) if ids else None) for n in numbers
        ]
        parts = [outcomes[start : start + size] for start in range(0, BATCH, size)]
        yield BATCH, [lambda part=part: stored.post(*part) for part in parts]


def labels(bench, rows):
    """A row is a prediction and its label, stored, joined and scored."""
    stored = bench.new_run(RIGHT)
    for at, numbers in steps(rows):
        predictions = [
            Prediction(str(n), "canary", key_of(n % 100_000), T + at, 0, {n & 1: n % 3})
            for n in numbers
        ]
        truths = [posted(None, at, 1.0, "label", request=str(n)) for n in numbers]
        batch = stored.batch(at, predictions=predictions)
        yield BATCH, [lambda b=batch, t=truths, at=at: (stored.ingest(b, at), stored.post(*t))]


def writes(bench, options):
    rows = options.rows
    bench.rate("evidence, 100,000 units", evidence(bench, rows, SALES, 100_000))
    bench.rate("evidence, every unit new", evidence(bench, rows, None))
    bench.rate("evidence, every unit new and settled", evidence(bench, rows, SALES))
    bench.rate("outcomes", posts(bench, rows, ids=False))
    bench.rate("outcomes with ids", posts(bench, rows, ids=True))
    bench.rate("outcomes with ids, 500 a call", posts(bench, rows, ids=True, size=500))
    bench.rate("predictions with their labels", labels(bench, rows // 2))


def filled(bench, units):
    """A run whose units have all been settled. They come in key order, which loads faster."""
    stored = bench.new_run(SALES)
    size = min(units, 50_000)
    spacing = (2**64 // units - 2) | 1
    for at, start in enumerate(range(0, units, size), 1):
        stored.post(posted("anyone", at))
        keys = [n * spacing - 2**63 for n in range(start, start + size)]
        stored.ingest(bench.batch(stored, keys, at), at)
    stored.post(posted("anyone", 1000))
    while stored.gather(1000).feeds["sales"].unheard:
        pass
    assert stored.totals(1000, arm=0)[0] + stored.totals(1000, arm=1)[0] == units
    return stored


def busy_look(bench, stored, at):
    """The CPU time of a look at which 100 units fall due."""
    users = [bench.chance.getrandbits(60) for _ in range(100)]
    stored.post(*(posted(user, at) for user in users[:40]))
    stored.ingest(bench.batch(stored, [key_of(user) for user in users], at), at)
    return bench.timed([lambda: stored.gather(at + 5)])[1]


def size(bench, options):
    runs = [filled(bench, units) for units in (10_000, options.units)]
    for what, measure in (
        ("look, nothing due", lambda s, _: bench.timed([lambda: s.gather(1000)] * 20)[1] / 20),
        ("look, 100 units due", lambda s, turn: busy_look(bench, s, 1010 + 10 * turn)),
    ):
        turns = [[measure(stored, turn) for stored in runs] for turn in range(31)]
        small, large = (1000 * statistics.median(costs) for costs in zip(*turns, strict=True))
        figures = f"{small:.2f} ms CPU at 10,000 units, {large:.2f} at {options.units:,}"
        bench.show(what, f"{figures}: {large / small:.2f}x")


def fleet(bench, _):
    """One round of looks at 500 rollouts, each with new units and outcomes since its last."""
    runs = [bench.new_run(SALES) for _ in range(500)]
    shown = [MetricStatus(name=f"m{n}", role="guardrail", verdict="clear") for n in range(4)]
    for at in (5, 10, 15):
        batches = [bench.batch(s, [key_of((at, n)) for n in range(20)], at) for s in runs]
        for stored in runs:
            stored.post(posted((at, 0), at))
        pairs = zip(runs, batches, strict=True)
        work = {
            "a batch of 20 units": [lambda s=s, b=b, at=at: s.ingest(b, at) for s, b in pairs],
            "gather": [lambda s=s, at=at: s.gather(at + 3) for s in runs],
            "looks.add": [
                lambda s=s: s.store.looks.add(s.key, s.run.id, T, 0, shown) for s in runs
            ],
        }
        costs = {what: bench.timed(calls)[1] for what, calls in work.items()}
    for what, cpu in costs.items():
        figures = f"{cpu / len(runs) * 1000:.2f} ms CPU each, {cpu / 5:.0%} of a core every 5 s"
        bench.show(f"500 rollouts, {what}", figures)


PARTS = {"writes": writes, "size": size, "fleet": fleet}


@contextlib.contextmanager
def opened(database):
    with contextlib.ExitStack() as stack:
        if database == "sqlite":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            bench = Bench(database, f"sqlite:///{folder}/bench.db")
        else:
            server = stack.enter_context(Postgres())
            bench = Bench(database, server.database(), server)
        stack.callback(bench.store.close)
        yield bench


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["sqlite", "postgresql"])
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rows", type=int, default=600_000, help="for each kind of write")
    parser.add_argument("--units", type=int, default=10_000_000, help="of the large run")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that PostgreSQL is stopped too.
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for database in [options.database] if options.database else ["sqlite", "postgresql"]:
        for part in [options.only] if options.only else PARTS:
            with opened(database) as bench:
                PARTS[part](bench, options)


if __name__ == "__main__":
    main()
