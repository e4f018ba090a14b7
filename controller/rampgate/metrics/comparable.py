"""The part of a policy that can be judged from two arms' values alone."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from rampgate.errors import UserError
from rampgate.spec.base import Empty
from rampgate.spec.checks import Check
from rampgate.spec.metrics import Guardrail, Metric, Primary
from rampgate.spec.policy import PolicySpec
from rampgate.stats.accumulate import Floats

M = TypeVar("M", bound=Metric)


def comparable(plan: PolicySpec) -> tuple[PolicySpec, list[Metric]]:
    """Also the metrics that had to go: queries with fixed bounds, and those of mirrored pairs."""
    gone = [metric for metric in plan.metrics if metric.is_threshold or metric.shadow_only]
    kept = [_counted_here(metric) for metric in plan.metrics if metric not in gone]
    if not kept:
        raise UserError("the policy has no metric that compares two arms; add a guardrail")
    return with_metrics(plan, kept), gone


def with_metrics(plan: PolicySpec, metrics: Iterable[Metric]) -> PolicySpec:
    metrics = list(metrics)
    return plan.replace(
        primary=next((metric for metric in metrics if isinstance(metric, Primary)), None),
        guardrails=tuple(metric for metric in metrics if isinstance(metric, Guardrail)),
    )


def _counted_here(metric: M) -> M:
    """A ratio of Prometheus counters is a rate like any check's."""
    if not metric.prometheus:
        return metric
    better = "higher" if metric.higher_is_better else "lower"
    return metric.replace(prometheus=None, check=Check(empty=Empty()), better=better)


def has_bad_event(metric: Metric, n: Floats, y: Floats) -> NDArray[np.bool_]:
    """All false for a metric that has no tripwire."""
    watched = metric.margin is not None and metric.is_rate and not metric.outcome
    return (y < n if metric.higher_is_better else y > 0) & watched
