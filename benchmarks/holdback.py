"""Novelty: whether a holdback sees a gain fade, and whether a burn-in keeps it from winning.

    python -m benchmarks.holdback

Each user's gain of 8 pp decays from their own first answer by the candidate.
"""

import numpy as np

from tests.support.decisions import HELPFUL, SimulatedService, canary, plan_of, rates

USERS, HOUR = 10_000, 3600
HOLDBACK = plan_of(
    canary(50, "3h"), {"holdback": {"percent": 10, "duration": "7d"}}, primary=HELPFUL
)


def novelty(lifetime):
    met = np.full(USERS, np.inf)

    def helpful(service, arms, users):
        met[users[arms == 1]] = np.minimum(met[users[arms == 1]], service.now)
        age = np.where(arms == 1, service.now - met[users], 0)
        return service.random.random(len(arms)) < 0.4 + 0.08 * arms * np.exp(-age / lifetime)

    return helpful


def service_of(plan, seed, lifetime):
    return SimulatedService(
        plan, seed=seed, users=USERS, helpful=novelty(lifetime), errors=rates(0.001)
    )


def reported_as_faded(seed, lifetime):
    """None if the candidate was not promoted in the first place."""
    service = service_of(HOLDBACK, seed, lifetime)
    if service.until(requests=2000, seconds=HOUR, explain=False).decision != "promote":
        return None
    service.until(requests=6000, seconds=12 * HOUR, steps=13, explain=False)
    return "faded" in service.step(6000, 12 * HOUR).message


def promoted(seed, lifetime, **burn_in):
    service = service_of(plan_of(canary(50, "1h"), primary=HELPFUL | burn_in), seed, lifetime)
    return service.until(requests=2500, seconds=HOUR, explain=False).decision == "promote"


def main(runs=40):
    for name, lifetime in (("decays over a day", 24 * HOUR), ("lasts", np.inf)):
        told = [r for seed in range(runs) if (r := reported_as_faded(seed, lifetime)) is not None]
        print(f"a gain that {name}: reported as faded in {sum(told)} of {len(told)} holdbacks")
    for name, lifetime in (("decays over 20 minutes", HOUR / 3), ("lasts", np.inf)):
        plain = sum(promoted(seed, lifetime) for seed in range(runs))
        burnt = sum(promoted(seed, lifetime, burnIn="2h") for seed in range(runs))
        print(f"a gain that {name}: {plain} of {runs} promoted, and {burnt} with burnIn: 2h")


if __name__ == "__main__":
    main()
