"""The bound on an unbounded mean, such as cost or revenue, when the values have heavy tails.

    python -m benchmarks.heavy_tails

Every mean is 1 and the margin 10%. A candidate at the margin is worse either in every value, or
only in the largest twentieth. "Plain" is the same bound without the variance added for unseen harm.
"""

import numpy as np

from rampgate.decision.conclude import conclude
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.spec.state import Limit
from rampgate.stats.accumulate import add_units
from rampgate.stats.estimate import compare
from rampgate.stats.sequential import radius
from rampgate.stats.sums import Sums
from tests.support.decisions import plan_of

MARGIN, RUNS = 0.1, 400
BATCHES = np.diff(np.geomspace(100, 100_000, 50).astype(int), prepend=0)


def lognormal(sigma):
    return lambda random, n: random.lognormal(-(sigma**2) / 2, sigma, n)


def revenue(random, n):
    return np.where(random.random(n) < 0.05, 20 * lognormal(1)(random, n), 0)


SHAPES = {
    "lognormal, sigma 0.5": (lognormal(0.5), "lower"),
    "lognormal, sigma 1": (lognormal(1), "lower"),
    "lognormal, sigma 2": (lognormal(2), "lower"),
    "Pareto, index 2.5": (lambda random, n: (1 + random.pareto(2.5, n)) * 0.6, "lower"),
    "Pareto, index 1.5": (lambda random, n: (1 + random.pareto(1.5, n)) / 3, "lower"),
    "revenue from 5% of users": (revenue, "higher"),
}


def in_the_tail(draw, sign):
    sample = draw(np.random.default_rng(0), 10_000_000)
    cut = np.quantile(sample[sample > 0], 0.95)
    factor = 1 + sign * MARGIN / (1 - np.mean(sample * (sample <= cut)))
    return lambda random, values: np.where(values > cut, factor * values, values)


def on_a_few(share):
    return lambda random, values: values + (random.random(len(values)) < share) * MARGIN / share


def one_run(random, plan, draw, harm):
    """The decision, the units that it took, and whether the plain bound had cleared by then."""
    cohort = CohortSums.empty(plan)
    plain = False
    control, candidate = (cohort.metrics[0].arms.setdefault(arm, Sums()) for arm in (0, 1))
    for batch in BATCHES:
        add_units(control, np.ones(batch), draw(random, batch))
        add_units(candidate, np.ones(batch), harm(random, draw(random, batch)))
        estimate = compare(control, candidate)
        worse = plan.metrics[0].harm(estimate.difference)
        plain |= worse + radius(estimate.variance, MARGIN, plan.alpha) <= MARGIN
        decision = conclude(plan, {"value": Limit(amount=MARGIN)}, cohort).decision.kind
        if decision != "hold":
            break
    return decision == "promote", decision == "rollback", candidate.units, plain


def row(name, draw, better, harm):
    guardrail = {
        "name": "value",
        "response": {"jsonPath": "$.v"},
        "better": better,
        "margin": MARGIN,
    }
    random = np.random.default_rng(4)
    plan = plan_of(guardrails=[guardrail])
    cleared, broken, units, plain = np.array(
        [one_run(random, plan, draw, harm) for _ in range(RUNS)]
    ).T
    print(
        f"{name:<56} cleared {cleared.mean():6.1%} (plain {plain.mean():6.1%}), rolled back "
        f"{broken.mean():6.1%}, median units {np.median(units):7,.0f}"
    )


def main():
    for name, (draw, better) in SHAPES.items():
        sign = 1 if better == "lower" else -1
        row(f"{name}: no harm", draw, better, lambda _, values: values)
        row(f"{name}: margin, all", draw, better, lambda _, v, s=sign: v * (1 + s * MARGIN))
        row(f"{name}: margin, tail", draw, better, in_the_tail(draw, sign))
    for share in (0.01, 0.001):
        row(
            f"lognormal, sigma 1: margin, on {share:.1%} of units",
            lognormal(1),
            "lower",
            on_a_few(share),
        )


if __name__ == "__main__":
    main()
