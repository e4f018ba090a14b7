"""Error rates and users exposed, through the live decision code, beside five other rules.

    python -m benchmarks.statistics_targets [--runs 2000] [--seed N] [--traffic usual|other]
        [--rival-runs 450] [--save FILE]

Prints Markdown tables, and exits 1 if a target is missed. With `--save`, the same command goes on
where it was stopped.
"""

import argparse
import json
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from zlib import crc32

import numpy as np

from benchmarks import statistics_rivals as rivals
from benchmarks.statistics_scenarios import FIXED_UNITS, HARMS, LEVELS, OTHER, ROWS, USUAL
from rampgate.simulate.sampled_cohort import SampledCohort
from rampgate.simulate.simulation import RunResult, run_job
from rampgate.spec.state import CANDIDATE

TRAFFIC = {"usual": USUAL, "other": OTHER}
RUNS_A_JOB = 50
LEAST_FALSE = 0.009
"""Other rules get at least this rate of false rollbacks, so that our luck cannot cramp them."""
SURVIVES = 0.1
"""A rule survives the incident if it rolls back fewer good candidates in it than this."""


def ended(decision):
    return lambda runs: 100 * np.mean([run.decision == decision for run in runs])


def exposed(runs):
    return np.mean([run.exposed for run in runs])


def of_fixed(runs):
    return exposed(runs) / FIXED_UNITS


def caught_in_time(runs):
    return 100 * np.mean([run.decision == "rollback" and run.seconds <= 900 for run in runs])


def to_alarm(runs):
    return np.median([run.alarm or np.inf for run in runs])


promoted, rolled_back = ended("promote"), ended("rollback")


@dataclass(frozen=True)
class Target:
    row: str
    what: str
    measure: object
    least: float = -np.inf
    most: float = np.inf
    anywhere: bool = False
    """An error rate, which must hold on any traffic. The rest depend on the usual traffic."""

    def met_by(self, value):
        return self.least <= value <= self.most

    def __str__(self):
        if self.least < 0 and self.most == np.inf:
            return ""
        return f">= {self.least:,g}" if self.least > 0 else f"<= {self.most:,g}"


def of_good(row):
    return [
        Target(row, "promoted, %", promoted, least=94),
        Target(row, "rolled back, %", rolled_back, most=2, anywhere=True),
    ]


def of_harmful(row):
    return [
        Target(row, "promoted, %", promoted, most=0, anywhere=True),
        Target(row, "users exposed", exposed),
    ]


def of_moving_latency(row):
    return [
        *of_good(f"{row}, good"),
        Target(f"{row}, at the margin", "promoted, %", promoted, most=2, anywhere=True),
        *of_harmful(f"{row}, 1.4x"),
    ]


TARGETS = [
    Target("A/A", "promoted, %", promoted, most=2.5, anywhere=True),
    Target("A/A, trend", "promoted, %", promoted, most=2.5, anywhere=True),
    *of_good("good"),
    Target("good, incident", "promoted, %", promoted, least=91),
    Target("good, incident", "rolled back, %", rolled_back, most=2.5, anywhere=True),
    Target("gain equal to the effect", "promoted, %", promoted, least=78),
    Target("refusals doubled", "promoted, %", promoted, most=0, anywhere=True),
    Target("refusals doubled", "users exposed", exposed, most=220),
    Target("errors 0.9%", "users exposed", exposed, most=310),
    Target("errors 2%", "users exposed", exposed, most=90),
    Target("errors 20%", "users exposed", exposed, most=10),
    Target("latency 1.4x", "users exposed", exposed, most=80),
    Target("at the margin", "promoted, %", promoted, most=2, anywhere=True),
    Target("at the margin, few users", "promoted, %", promoted, most=2, anywhere=True),
    Target("one request, A/A", "users / fixed n", of_fixed, most=0.45),
    Target("one request, at the effect", "users / fixed n", of_fixed, most=0.8),
    Target("one request, A/A, 30 s looks", "users / fixed n", of_fixed, most=0.45),
    Target("one request, at the effect, 30 s looks", "users / fixed n", of_fixed, most=0.8),
    Target("shadow alone, errors 2%", "caught in 15 minutes, %", caught_in_time, least=90),
    Target("units lost", "median users to the alarm", to_alarm, most=8000),
    *of_good("abandoned 10% in both"),
    *of_harmful("abandoned 15% against 10%"),
    *of_harmful("hangs"),
    *of_good("script in the candidate, good"),
    *of_good("small script in the candidate, good"),
    *of_good("script in the control, good"),
    *of_harmful("script in the control, errors 2%"),
    *of_harmful("large customer failed"),
    *(target for direction in LEVELS for target in of_moving_latency(f"latency {direction}")),
    *of_harmful("latency down, 1.4x, large customer"),
]


def run_rows(traffic, runs, seed, saved):
    """The rows take turns, so a benchmark that is stopped has about as many runs of each."""
    key = [repr(traffic), seed]
    results = load_runs(saved, key)
    services = {name: row.service(traffic) for name, row in ROWS.items()}
    jobs = [
        (service, numbers)
        for start in range(0, runs, RUNS_A_JOB)
        for name, service in services.items()
        if (numbers := range(max(start, len(results[name])), min(start + RUNS_A_JOB, runs)))
    ]
    with ProcessPoolExecutor() as pool:
        for done, (name, some) in enumerate(pool.map(partial(run_job, seed), jobs), 1):
            results[name] += some
            if saved:
                with saved.open("a") as file:
                    print(json.dumps([key, name, list(map(astuple, some))]), file=file)
            if done % len(ROWS) == 0:
                print(f"{done} of {len(jobs)} jobs", file=sys.stderr)
    return {name: results[name][:runs] for name in ROWS}


def load_runs(saved, key):
    results = defaultdict(list)
    for line in saved.read_text().splitlines() if saved and saved.exists() else ():
        made_with, name, some = json.loads(line)
        if made_with == key:
            results[name] += [RunResult(*run) for run in some]
    return results


def rival_runs(name, traffic, seed, numbers):
    """Each rule's scores, and the users exposed, at each look of a ramp that only time drives."""
    service = ROWS[name].service(traffic)
    length = rivals.LOOK * rivals.LOOKS_A_STAGE
    scores, users = [], []
    for number in numbers:
        rng = np.random.default_rng([seed, crc32(name.encode()), number])
        cohort = SampledCohort(service, rng, int(rng.integers(2**62)))
        for index in range(rivals.STAGES):
            allocation = service.assumptions.allocation(index, 0)
            cohort.extend(allocation, index * length, (index + 1) * length)
        guardrails = [
            rivals.Series.of(cohort.evidence(index)[0], baseline.mean, baseline.limit.amount)
            for index, baseline in enumerate(service.assumptions.baselines.values())
            if baseline.metric.margin
        ]
        scores.append(rivals.scores_of(guardrails))
        users.append(cohort.visits[cohort.visits.arm == CANDIDATE].firsts().seen(rivals.TIMES))
    return np.array(scores), np.array(users)


def run_rivals(traffic, runs, seed):
    chunks = np.array_split(np.arange(runs), 20)
    results = {}
    with ProcessPoolExecutor() as pool:
        for name in ("good", "good, incident", *HARMS):
            parts = pool.map(partial(rival_runs, name, traffic, seed), chunks)
            results[name] = [np.concatenate(each) for each in zip(*parts, strict=True)]
    return results


def table(*rows):
    for cells in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


def shown(value):
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.2f}" if value < 3 else f"{value:.1f}"


def show_targets(ours, usual):
    rows, missed = [], []
    for target in TARGETS:
        value = target.measure(ours[target.row])
        applies = usual or target.anywhere
        aim = str(target) if applies else ""
        if applies and not target.met_by(value):
            missed.append(target)
            aim += " MISSED"
        rows.append([target.row, target.what, shown(value), aim])
    table(["Scenario", "Measure", "Result", "Target"], *rows)
    return missed


def show_rivals(ours, theirs):
    false = rolled_back(ours["good"])
    limits = rivals.thresholds(theirs["good"][0], max(false / 100, LEAST_FALSE))
    found = {
        name: rivals.rollbacks_and_exposure(*arrays, limits) for name, arrays in theirs.items()
    }
    own = [exposed(ours[harm]) for harm in HARMS]
    rows = [
        ["Rampgate", shown(false), shown(rolled_back(ours["good, incident"])), *map(shown, own)]
    ]
    for index, rule in enumerate(rivals.RULES):
        good, incident = (found[name][0][index] for name in ("good", "good, incident"))
        users = [found[harm][1][index] for harm in HARMS]
        cells = [
            f"{shown(count)} ({count / our_count:.1f}x)" if incident < SURVIVES else shown(count)
            for count, our_count in zip(users, own, strict=True)
        ]
        rows.append([rule, shown(100 * good), shown(100 * incident), *cells])
    table(["Rule", "False rollbacks, %", "In an incident, %", *HARMS], *rows)


def show_shadow(ours):
    rows = []
    for name in ("good", *HARMS):
        plain, shadowed = ours[name], ours[f"shadow, {name}"]
        in_shadow = 100 * np.mean([r.decision == "rollback" and r.stage == 0 for r in shadowed])
        values = exposed(plain), exposed(shadowed), in_shadow, rolled_back(shadowed)
        rows.append([name, *map(shown, values)])
    table(
        ["Candidate", "Users exposed", "With shadow", "Ended in shadow, %", "Rolled back, %"], *rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--traffic", choices=TRAFFIC, default="usual")
    parser.add_argument("--rival-runs", type=int, default=450, help="0 leaves the other rules out")
    parser.add_argument("--save", type=Path, help="keeps the runs; delete it when the code changes")
    options = parser.parse_args()
    traffic = TRAFFIC[options.traffic]
    ours = run_rows(traffic, options.runs, options.seed, options.save)
    missed = show_targets(ours, traffic == USUAL)
    if count := min(options.rival_runs, options.runs):
        same_runs = {name: runs[:count] for name, runs in ours.items()}
        show_rivals(same_runs, run_rivals(traffic, count, options.seed))
    show_shadow(ours)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
