"""How often a worker trips on a candidate that is as good as stable, in a run of 14 days.

    python -m benchmarks.false_trips [--runs 25] [--seed 0]

A run has a million requests, a fifth of them in busy periods of 20 a second. Each run that trips is
counted, though a trip that the next probe ends adds few failures, so the share bounds the false
rollbacks that trips add. Only the requests around 4 failures of the candidate in 5 are played,
since the rule suspects nothing short of that.
"""

import argparse
import heapq
from itertools import product

import numpy as np

from rampgate.router.trip import Trip

REQUESTS = 1_000_000
SECONDS = 14 * 86_400
UNITS = 20_000
BEFORE, AFTER = 10, 25
"""The candidate's requests that are played on each side of a cluster of failures."""


def trips(random: np.random.Generator, rate: float, share: float) -> bool:
    busy = np.repeat(random.random(REQUESTS // 1000) < 0.2, 1000)
    gaps = np.where(busy, 0.05, SECONDS / REQUESTS / 0.8)
    times = np.cumsum(gaps * random.exponential(size=REQUESTS))
    units = random.integers(UNITS, size=REQUESTS)
    ours = units < share * UNITS
    rates = np.full((2, REQUESTS), rate, dtype=np.float32)
    for arm, start in product((0, 1), range(14)):  # A burst a day, in each arm by itself.
        first = (start * REQUESTS + random.integers(REQUESTS)) // 14
        rates[arm, first : first + 200] = max(0.3, rate)
    for first in random.integers(REQUESTS, size=5):  # Incidents that both share.
        rates[:, first : first + 300] = random.choice([0.5, 0.8, 1])
    failed = random.random(REQUESTS) < np.where(ours, rates[1], rates[0])

    places = np.flatnonzero(ours)
    clusters = np.flatnonzero(np.convolve(failed[places], np.ones(5), "same") >= 4)
    played = np.zeros(REQUESTS, dtype=bool)
    for at in clusters:
        played[places[max(at - BEFORE, 0)] : places[min(at + AFTER, len(places) - 1)]] = True
    rows = zip(*(each[played].tolist() for each in (times, units, ours, *rates)), strict=True)
    return _play(rows, failed[played].tolist(), random)


def _play(rows, failures: list[bool], random: np.random.Generator) -> bool:
    """A failure takes a tenth of the time of an answer, so failures are seen first."""
    trip, ending = Trip(), []
    for (now, unit, ours, stable_rate, _), fails in zip(rows, failures, strict=True):
        while ending and ending[0][0] <= now:
            end, began, ticket, whose, failed = heapq.heappop(ending)
            if ticket and failed:
                trip.failed(ticket, whose, end)
            elif ticket:
                trip.succeeded(ticket)
            elif trip.watching and failed:
                trip.stable_failed(began, whose, end)
            elif trip.watching:
                trip.stable_succeeded(began, end)
            if trip.tripped:
                return True
        ticket = trip.admit(unit, now) if ours else 0
        if not ticket:
            trip.stable_began()
        failed = random.random() < stable_rate if ours and not ticket else fails
        heapq.heappush(ending, (now + (0.05 if failed else 0.5), now, ticket, unit, failed))
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=25, help="for each row")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    runs = options.runs
    random = np.random.default_rng(options.seed)
    print("| Error rate | Share | Runs that tripped |\n|---|---|---|")
    for rate, share in product((0.001, 0.01, 0.1), (0.01, 0.1, 0.5)):
        tripped = sum(trips(random, rate, share) for _ in range(runs))
        print(f"| {rate:.1%} | {share:.0%} | {tripped} of {runs} |", flush=True)


if __name__ == "__main__":
    main()
