"""The kinds of metric, by the field of a policy's metric that names one."""

from typing import Any

from rampgate.metrics.base import MetricKind
from rampgate.metrics.checks.faults import CheckMetric
from rampgate.metrics.disagreement import DisagreementMetric
from rampgate.metrics.drift import DriftMetric
from rampgate.metrics.errors import ErrorsMetric
from rampgate.metrics.judge import JudgeMetric
from rampgate.metrics.label import LabelMetric
from rampgate.metrics.latency import LatencyMetric
from rampgate.metrics.outcome import OutcomeMetric
from rampgate.metrics.queries import CounterMetric, ThresholdMetric
from rampgate.metrics.response import ResponseMetric
from rampgate.metrics.usage import CostMetric, TokensMetric
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec

KINDS: dict[str, type[MetricKind[Any]]] = {
    "errors": ErrorsMetric,
    "latency": LatencyMetric,
    "outcome": OutcomeMetric,
    "label": LabelMetric,
    "response": ResponseMetric,
    "check": CheckMetric,
    "tokens": TokensMetric,
    "cost": CostMetric,
    "judge": JudgeMetric,
    "disagreement": DisagreementMetric,
    "drift": DriftMetric,
}


def kind_of(metric: Metric, index: int = 0) -> MetricKind[Any]:
    """`index` is the metric's place in its plan. All providers share the two forms of query."""
    if metric.provider:
        return (ThresholdMetric if metric.is_threshold else CounterMetric)(metric, index)
    return KINDS[metric.kind](metric, index)


def kinds_of(plan: PolicySpec) -> list[MetricKind[Any]]:
    return [kind_of(metric, index) for index, metric in enumerate(plan.metrics)]
