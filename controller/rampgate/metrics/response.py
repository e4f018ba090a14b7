"""`response`: a number or a boolean in the answer."""

from rampgate.facts.blockers import MarginTooWide
from rampgate.facts.results import Blocker, MetricResult
from rampgate.metrics.base import MetricKind
from rampgate.metrics.exchange import ExchangeReader, ResponseReader
from rampgate.responses.json_documents import Unreadable, number, unwrap
from rampgate.spec.sources import ResponseSource
from rampgate.stats.estimate import variance_of_mean

_ROUNDING = 1e-9


class ResponseMetric(MetricKind[ResponseSource]):
    def value(self, response: ResponseReader, exchange: ExchangeReader) -> float | None:
        if not response.succeeded:
            return None
        value = number(unwrap(response.answer.at(self.source.json_path)))
        if value is None or abs(value) > 1e100:  # Its square must be finite too.
            raise Unreadable(f"it has no single finite number at {self.source.json_path}")
        return value

    def could_not_fail(self, result: MetricResult) -> Blocker | None:
        """A model whose score never varies is dead, however good the score. A count or a yes-or-no
        may rightly be constant, so only fractions are taken for scores."""
        stable, estimate, limit = result.control, result.estimate, result.limit
        if stable and estimate and limit and result.sums and result.enough_units:
            is_score = abs(stable.total - round(stable.total)) > _ROUNDING * stable.n
            spread = variance_of_mean(stable)
            varies = spread * stable.units > _ROUNDING * estimate.control**2
            constant = variance_of_mean(result.sums.arm(result.arm)) < _ROUNDING * spread
            passes = self.metric.harm(estimate.difference) <= limit.amount
            if is_score and varies and constant and passes:
                return MarginTooWide(result, sure=True, dead=estimate.candidate)
        return super().could_not_fail(result)
