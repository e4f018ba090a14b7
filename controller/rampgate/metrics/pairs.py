"""What `disagreement` and `drift` share: the ways in which a dead model could look like stable."""

from typing import Any

from rampgate.facts.blockers import MarginTooWide
from rampgate.facts.results import Blocker, MetricResult
from rampgate.metrics.base import AnySource, MetricKind
from rampgate.responses.incidental import without_envelope
from rampgate.responses.json_documents import is_blank
from rampgate.spec.state import CANDIDATE, CONTROL

_LEAST_OTHERS = 10
"""A model like stable would hardly miss this many of its rarer predictions by chance."""


class PairMetric(MetricKind[AnySource]):
    _stable_predicts = False

    def stable_is_blank(self, prediction: Any) -> bool:
        """Whether stable has given only blanks so far. To match those proves nothing."""
        if not self._stable_predicts:
            self._stable_predicts = not is_blank(without_envelope(prediction))
        return not self._stable_predicts

    def could_not_fail(self, result: MetricResult) -> Blocker | None:
        """Where stable's other predictions are rarer than the margin, a constant is within it."""
        histograms = result.sums.histograms if result.sums else {}
        stable, candidate = histograms.get(CONTROL, {}), histograms.get(CANDIDATE, {})
        if len(candidate) == 1 and len(stable) > 1 and result.estimate and result.limit:
            others = sum(stable.values()) - max(stable.values())
            within = result.estimate.difference <= result.limit.amount
            if others >= _LEAST_OTHERS and within:
                return MarginTooWide(result, sure=True, dead=result.estimate.candidate)
        return super().could_not_fail(result)
