"""What a bandit stage saves against an even split, and whether its pick can fool the canary.

    python -m benchmarks.bandit

Regret is the primary's rate on the best arm less that on the arm that served, per request that a
candidate served. An even split's is the mean gap.
"""

import numpy as np

from rampgate.routing import stage_cohort
from tests.support.decisions import HELPFUL, SimulatedService, canary, plan_of, rates

PLAN = plan_of({"bandit": {"percent": 50, "duration": "8m"}}, canary(50), primary=HELPFUL)
FIELDS = {
    "one arm 8 pp ahead": (0.40, 0.40, 0.48, 0.40, 0.40),
    "steps of 2.5 pp": (0.40, 0.45, 0.35, 0.425, 0.375),
    "one arm 3 pp ahead": (0.40, 0.40, 0.40, 0.43, 0.40),
}


def service_of(seed, arms):
    models = {"helpful": rates(0.4, *arms), "errors": rates(*[0.001] * 6)}
    return SimulatedService(PLAN, seed=seed, users=100_000, challengers=4, **models)


def one_pick(seed, arms, requests):
    service = service_of(seed, arms)
    service.look()
    service.until(lambda seen: seen.run.stage == 1, requests=requests, explain=False)
    sums = service.evidence.cohorts[stage_cohort(0)].metrics[0]
    served = np.array([sums.arm(1 + i).n for i in range(5)])
    gaps = max(arms) - np.array(arms)
    right = service.run.candidate.name == f"v{2 + np.argmax(arms)}"
    return served @ gaps / served.sum() / gaps.mean(), right, served.sum()


def main():
    for name, arms in FIELDS.items():
        for requests in (1000, 4000):
            regret, right, served = np.mean(
                [one_pick(s, arms, requests) for s in range(25)], axis=0
            )
            print(
                f"{name}, {served:,.0f} requests: {regret:.2f} of an even split's regret, "
                f"best arm picked in {right:.0%}"
            )
    runs = 400
    decisions = [
        service_of(s, [0.4] * 5).until(None, 1500, 120, explain=False).decision for s in range(runs)
    ]
    print(
        f"five arms equal to stable: promoted in {decisions.count('promote') / runs:.1%} of {runs}"
    )


if __name__ == "__main__":
    main()
