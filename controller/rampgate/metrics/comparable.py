"""What `analyze` and `simulate` share: the part of a policy that two arms' values can decide."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampgate.errors import UserError
from rampgate.spec.base import Empty
from rampgate.spec.checks import Check
from rampgate.spec.compatibility import plan_for
from rampgate.spec.metrics import Guardrail, Metric, Primary
from rampgate.spec.policy import Match, PolicySpec
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.accumulate import Floats

ARMS = (CONTROL, CANDIDATE)


def comparable(plan: PolicySpec) -> tuple[PolicySpec, list[Metric]]:
    """Also the metrics that had to go: queries with fixed bounds, and those of mirrored pairs."""
    left_out = [metric for metric in plan.metrics if metric.is_threshold or metric.shadow_only]
    kept = [metric for metric in plan.metrics if metric not in left_out]
    if not kept:
        raise UserError("the policy has no metric that compares two arms; add a guardrail")
    return with_metrics(plan, [_as_check(m) if m.provider else m for m in kept]), left_out


def suits_weights(policy: PolicySpec) -> bool:
    """Whether it asks nothing of a router, as a policy for `traffic.mode: weights` must."""
    needs_router = any(
        stage.preflight or stage.interleave or stage.bandit for stage in policy.stages
    )
    if needs_router or policy.unit.request is None or policy.match != Match():
        return False
    can_stop = any(not metric.only_warns for metric in policy.metrics)
    return can_stop and all(metric.provider for metric in policy.metrics)


def expected_plan(policy: PolicySpec, rollout: RolloutSpec | None) -> PolicySpec:
    """The plan that a run will have. With no rollout to say, one that suits weights is for them."""
    return policy if rollout is None and suits_weights(policy) else plan_for(policy, rollout)


def with_metrics(plan: PolicySpec, metrics: list[Metric]) -> PolicySpec:
    return plan.replace(
        primary=next((metric for metric in metrics if isinstance(metric, Primary)), None),
        guardrails=tuple(metric for metric in metrics if isinstance(metric, Guardrail)),
    )


def _as_check(metric: Metric) -> Metric:
    """A ratio of a provider's counters is a rate like any check's."""
    sources: dict[str, Any] = {metric.kind: None, "check": Check(empty=Empty())}
    return metric.replace(better=metric.direction, **sources)


def has_bad_event(metric: Metric, n: Floats, y: Floats) -> NDArray[np.bool_]:
    """For each unit with `n` values that total `y`. All false for a metric with no tripwire."""
    watched = metric.margin is not None and metric.is_rate and not metric.source.once_per_unit
    return (y < n if metric.higher_is_better else y > 0) & watched
