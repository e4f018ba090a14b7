"""Counters behind a gateway's weights, under a time trend: compared within stages, and pooled.

    python -m benchmarks.strata

600 requests a minute; stages of 1, 5, 25 and 50% for 15 minutes each; a look every 30 s. The base
rate climbs from 70% to 100% of its final value in the first hour, in both arms.
"""

from collections import Counter

import numpy as np

from rampgate.evidence.look_context import ProviderCounts, Stratum
from rampgate.spec.state import StageState
from tests.support.decisions import START, Gateway, canary, plan_of

COUNTED = {"name": "counted", "prometheus": {"events": "e", "total": "t"}}
SHARED = {"unit": {"request": {}}, "deadline": "3h"}
STAGES = [canary(percent, "15m") for percent in (1, 5, 25, 50)]
WIN = plan_of(
    *STAGES, primary=COUNTED | {"better": "higher", "effect": "3pp"}, guardrails=[], **SHARED
)
GUARD = plan_of(*STAGES, guardrails=[COUNTED | {"better": "lower", "margin": "1pp"}], **SHARED)
ROWS = {
    "primary 42%, equal arms": (WIN, 0.42, 0),
    "primary 42%, +4.5 pp": (WIN, 0.42, 0.045),
    "guardrail 20%, equal arms": (GUARD, 0.2, 0),
    "guardrail 5%, equal arms": (GUARD, 0.05, 0),
    "guardrail 5%, at its 1 pp margin": (GUARD, 0.05, 0.01),
}


class Trending(Gateway):
    def serve(self, count):
        base, change = final = self.rates
        base *= min(0.7 + 0.3 * (self.now - START) / 3600, 1)
        self.rates = base, base + change
        super().serve(count)
        self.rates = final


class Pooling(Trending):
    """What a look would see if the stages' counts were simply added up."""

    def serve(self, count):
        super().serve(count)
        totals = np.sum([(s.control, s.candidate) for s in self.strata.values()], axis=0).tolist()
        self.know(counters={"counted": ProviderCounts((Stratum(0.5, *map(tuple, totals)),))})
        self.command(stage_state=StageState())


def endings(kind, plan, base, change, runs):
    gateways = (kind(plan, base, change, seed=seed) for seed in range(runs))
    counts = Counter(g.until(requests=300, steps=400, explain=False).decision for g in gateways)
    return f"promoted {counts['promote'] / runs:5.1%}, rolled back {counts['rollback'] / runs:5.1%}"


def main():
    for name, row in ROWS.items():
        within, pooled = endings(Trending, *row, 400), endings(Pooling, *row, 100)
        print(f"{name:<34} within stages: {within}; pooled: {pooled}")


if __name__ == "__main__":
    main()
