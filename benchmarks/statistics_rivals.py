"""Five other rules for rolling back, re-implemented, on the same traffic and the same ramp.

Each rule turns a run into one score a look, and rolls back when the score passes a threshold. The
threshold is set afterwards, so that the rule rolls back as many good candidates as Rampgate does.
All see the same three guardrails, with latency as the share of slow requests.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.stats import mannwhitneyu

from rampgate.simulate.sampled_rows import SampledRows
from rampgate.simulate.sampled_sums import unit_sums
from rampgate.spec.state import CANDIDATE, CONTROL

LOOK = 30
LOOKS_A_STAGE = 30
STAGES = 4
TIMES = LOOK * np.arange(1, STAGES * LOOKS_A_STAGE + 1, dtype=float)
NEVER = -1e9


@dataclass(frozen=True)
class Series:
    """One guardrail in one run. Each array holds the totals so far at each look."""

    baseline: float
    margin: float
    candidate: np.ndarray
    """Units, n, y, nn, yy and ny."""
    control: np.ndarray
    stable: np.ndarray
    """All that stable served, enrolled or not."""

    @classmethod
    def of(cls, rows: SampledRows, baseline: float, margin: float) -> "Series":
        parts = rows.arm == CANDIDATE, rows.arm == CONTROL, rows.arm != CANDIDATE
        return cls(baseline, margin, *(unit_sums(rows[part], TIMES).T[:6] for part in parts))


def rate(sums):
    return sums[2] / sums[1]


def by_minute(sums):
    return rate(np.diff(sums[:, 1::2], prepend=0))


def absolute_threshold(guardrails):
    """Flagger and Argo Rollouts: each minute, the candidate's own values against fixed limits.
    The score is the number of failed checks."""
    failed = np.any([by_minute(g.candidate) > g.baseline + g.margin for g in guardrails], axis=0)
    return np.repeat(np.append(0, np.cumsum(failed)), 2)[1:-1]


def mann_whitney(guardrails):
    """Kayenta: at the end of each stage, the two arms' per-minute values by rank."""
    arms = [
        np.array([by_minute(getattr(g, arm)) for g in guardrails]).reshape(-1, LOOKS_A_STAGE // 2)
        for arm in ("candidate", "control")
    ]
    p = [
        mannwhitneyu(*pair, alternative="greater", method="asymptotic").pvalue
        if min(map(len, pair := (ours[ours == ours], theirs[theirs == theirs])))
        else 1.0
        for ours, theirs in zip(*arms, strict=True)
    ]
    ends = slice(LOOKS_A_STAGE - 1, None, LOOKS_A_STAGE)
    scores = np.full((len(guardrails), len(TIMES)), NEVER)
    scores[:, ends] = -np.log(p).reshape(len(guardrails), STAGES)
    return worst(guardrails, scores)


def confidence_sequence(guardrails, tuning=5000, gate=0):
    """GrowthBook's gbstats: a two-sided asymptotic confidence sequence on the difference, with
    its default tuning. The score is minus the log of the alpha at which it leaves out zero."""
    rho2 = (-2 * np.log(0.05) + np.log(1 - 2 * np.log(0.05))) / tuning
    scores = []
    for g in guardrails:
        x = (g.candidate[0] + g.control[0]) * rho2
        scores.append(clustered_z(g) ** 2 * x / (2 * (x + 1)) - np.log1p(x) / 2)
    return worst(guardrails, scores, gate=gate)


def repeated_z_test(guardrails):
    """A dashboard's test: the candidate's requests against all of stable's, at every look."""
    scores = []
    for g in guardrails:
        pooled = rate(g.candidate + g.stable)
        variance = pooled * (1 - pooled) * (1 / g.candidate[1] + 1 / g.stable[1])
        scores.append((rate(g.candidate) - rate(g.stable)) / np.sqrt(variance))
    return worst(guardrails, scores, against="stable")


def fixed_horizon(guardrails):
    """One test, when the ramp ends."""
    return worst(
        guardrails, [np.where(TIMES[-1] == TIMES, clustered_z(g), NEVER) for g in guardrails]
    )


def clustered_z(g):
    def variance(sums):
        units, n, _, nn, yy, ny = sums
        return (yy - 2 * rate(sums) * ny + rate(sums) ** 2 * nn) / n**2 * units / (units - 1)

    return (rate(g.candidate) - rate(g.control)) / np.sqrt(
        variance(g.candidate) + variance(g.control)
    )


def worst(guardrails, scores, against="control", gate=1):
    """Like Rampgate, a rule acts only on an estimate past `gate` margins. That spares it
    false rollbacks, and so lets it have a lower threshold."""
    past = [rate(g.candidate) - rate(getattr(g, against)) > gate * g.margin for g in guardrails]
    return np.where(np.array(past) & np.isfinite(scores), scores, NEVER).max(axis=0)


RULES = {
    "Absolute threshold, N failed checks (Flagger, Argo Rollouts)": absolute_threshold,
    "Mann-Whitney on per-minute series (Kayenta)": mann_whitney,
    "Two-sided confidence sequence (gbstats)": confidence_sequence,
    "The same, tuned to this traffic and given the margins": partial(
        confidence_sequence, tuning=500, gate=1
    ),
    "z-test at every look": repeated_z_test,
    "One test at a fixed horizon": fixed_horizon,
}


def scores_of(guardrails):
    with np.errstate(all="ignore"):
        return np.array([rule(guardrails) for rule in RULES.values()], dtype=np.float32)


def thresholds(good_scores, false_rollbacks):
    """For each rule, the threshold that this share of good runs pass, rounded up to a whole run."""
    passing = math.ceil(round(false_rollbacks * len(good_scores), 6))
    return np.sort(good_scores.max(axis=2), axis=0)[-1 - passing]


def rollbacks_and_exposure(scores, exposed, limits):
    """For each rule, the share of runs that it rolled back and the mean users exposed. A run that
    it misses counts only the users of the ramp's one hour."""
    passed = scores > limits[:, None]
    last = np.where(passed.any(axis=2), passed.argmax(axis=2), len(TIMES) - 1)
    return passed.any(axis=2).mean(axis=0), np.take_along_axis(exposed, last, axis=1).mean(axis=0)
