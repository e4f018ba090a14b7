"""How soon a failure is rolled back after three healthy days, and what that costs in false alarms.

python -m benchmarks.late_failure
"""

import copy
from dataclasses import replace

import numpy as np

from rampgate.evidence.cohort_sums import WINDOW_MINUTES, CohortSums, Window
from rampgate.routing import CANARY
from rampgate.stats.sums import Sums
from tests.support.decisions import ERRORS, REFUSALS, SimulatedService, canary, plan_of, rates

PER_MINUTE, BURST, DAY = 600, 3, 1440
RATES = {"errors": 0.001, "slow": 0.027, "refusals": 0.05}
GUARDRAILS = [
    ERRORS | {"margin": "0.5pp"},
    REFUSALS | {"name": "slow", "margin": "2.3pp"},
    REFUSALS,
]
PLAN = plan_of(canary(50, "13d"), guardrails=GUARDRAILS)


class Bursts(SimulatedService):
    def visitors(self, count):
        users = super().visitors(self.random.poisson(count / BURST))
        return np.repeat(users, self.random.geometric(1 / BURST, len(users)))


def healthy(service, minutes, step):
    for _ in range(minutes // step):
        seen = service.step(PER_MINUTE * step, 60 * step, explain=False)
        assert seen.decision == "progress", seen


def seconds_to_roll_back(service, errors, step):
    failing = copy.copy(service)
    failing.states = {CANARY: dict(service.states[CANARY])}
    failing.evidence = replace(service.evidence, cohorts=copy.deepcopy(service.evidence.cohorts))
    failing.models = {"errors": rates(RATES["errors"], errors)}
    seen = failing.until(None, PER_MINUTE * step / 60, step, steps=7200 // step, explain=False)
    return failing.now - service.now if seen.decision == "rollback" else np.inf


def late_failures(failures=200):
    service = Bursts(PLAN, seed=5, users=100_000, activity=1.25, errors=rates(RATES["errors"]))
    service.look()
    healthy(service, 3 * DAY - 600, step=60)
    healthy(service, 600, step=1)
    times = {1.0: [], 0.02: []}
    for _ in range(failures):
        # Each failure begins at another point of the windows.
        pause = service.random.uniform(30, 200)
        service.step(PER_MINUTE * pause / 60, pause, explain=False)
        times[1.0].append(seconds_to_roll_back(service, 1.0, step=2))
        times[0.02].append(seconds_to_roll_back(service, 0.02, step=20))
    for errors, seconds in times.items():
        median, high, worst = np.percentile(seconds, [50, 95, 100], method="higher")
        print(
            f"errors at {errors:.0%}: median {median:.0f} s, p95 {high:.0f} s, worst {worst:.0f} s"
        )


def fortnight(random, rate):
    """By arm and minute: users, those whose first request was bad, those with any bad request,
    requests, and bad requests. Every day has an incident that hits both arms."""
    minutes = np.arange(14 * DAY)
    rate = rate + 0.05 * (minutes % DAY < 20)
    users = random.poisson(PER_MINUTE / BURST / 2, (2, len(minutes)))
    firsts = random.binomial(users, rate)
    affected = firsts + random.binomial(users - firsts, 1 - (1 - rate) ** (BURST - 1))
    requests = users + random.negative_binomial(users, 1 / BURST)
    return np.array([users, firsts, affected, requests, affected + random.binomial(affected, 0.3)])


def suspects(counts):
    """The windows, as they stand at each minute, in which the candidate looks at all worse."""
    for size in WINDOW_MINUTES:
        whole = np.pad(counts, [(0, 0), (0, 0), (0, -counts.shape[2] % size)])
        running = whole.reshape(5, 2, -1, size).cumsum(axis=3).reshape(5, 2, -1)
        control, candidate = running[1:3, 0], running[1:3, 1]
        worse = (candidate - control > 3.5 * np.sqrt(candidate + control)).any(axis=0)
        for users, firsts, affected, requests, bad in np.moveaxis(
            running[..., worse], 2, 0
        ).tolist():
            yield Window(
                size,
                0,
                totals={arm: (requests[arm], bad[arm]) for arm in (0, 1)},
                firsts={arm: Sums.of_events(firsts[arm], users[arm]) for arm in (0, 1)},
                bad_events={0.5: dict(enumerate(affected))},
            )


def falsely_rolled_back(seed):
    service = SimulatedService(PLAN, seed=seed)
    service.look()
    for index, rate in enumerate(RATES.values()):
        for window in suspects(fortnight(service.random, rate)):
            cohort = service.evidence.cohorts[CANARY] = CohortSums.empty(PLAN)
            cohort.metrics[index].windows = [window]
            if service.look(explain=False).decision == "rollback":
                return True
    return False


def main(runs=1000):
    late_failures()
    alarms = sum(map(falsely_rolled_back, range(runs)))
    print(f"equal arms for 14 days: {alarms} of {runs} runs rolled back by a window")


if __name__ == "__main__":
    main()
