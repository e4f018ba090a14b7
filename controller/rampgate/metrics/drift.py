"""`drift`: the distance between the two models' distributions of predictions in shadow."""

from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from rampgate.evidence.batch import bin_of
from rampgate.evidence.cohort_sums import MAX_CLASSES
from rampgate.evidence.look_context import LookContext
from rampgate.facts.results import Comparison, MetricResult
from rampgate.metrics.exchange import NO_VALUE, ExchangeReader, Scores
from rampgate.metrics.label import class_digest
from rampgate.metrics.pairs import PairMetric
from rampgate.responses.json_documents import Unreadable, leaves, number
from rampgate.spec.metrics import Metric
from rampgate.spec.sources import DriftSource
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.distributions import distance_noise, kolmogorov, total_variation
from rampgate.stats.estimate import Estimate
from rampgate.stats.sample_size import LEAST_UNITS

MOST_ROWS = 256
"""How many predictions of one batch request enter a distribution."""


class DriftMetric(PairMetric[DriftSource]):
    def __init__(self, metric: Metric, index: int) -> None:
        super().__init__(metric, index)
        self._classes: set[int | str] = set()

    def score(self, exchange: ExchangeReader, scores: Scores) -> None:
        """The histograms carry the measure. The values only count the pairs."""
        bins: dict[int, list[int | str]] = {}
        for response in exchange.pair:
            try:
                predicted = response.answer.at(self.source.json_path)
                if response.arm == CONTROL and self.stable_is_blank(predicted):
                    scores.unreadable += [(self.index, CONTROL), (self.index, CANDIDATE)]
                    return
                bins[response.arm] = self._bins(predicted)
            except NO_VALUE:
                scores.unreadable.append((self.index, response.arm))
        empty = [arm for arm, names in bins.items() if not names]
        if len(bins) == 2 and len(empty) == 1:  # A histogram would not show what is missing.
            scores.unreadable.append((self.index, empty[0]))
        elif len(bins) == 2:
            for arm, names in bins.items():
                scores.values[arm][self.index] = 0.0
                scores.bins += [(self.index, arm, name) for name in names]

    def _bins(self, predicted: Any) -> list[int | str]:
        """One for each prediction in an answer."""
        if self.source.of == "numbers":
            figures = [number(value) for value in islice(leaves(predicted), MOST_ROWS)]
            if None in figures:
                raise Unreadable("its prediction is not a finite number")
            return [bin_of(figure) for figure in figures if figure is not None]
        rows = predicted if isinstance(predicted, list) and predicted else [predicted]
        names: list[int | str] = [class_digest(row) for row in rows[:MOST_ROWS]]
        if len(self._classes) + len(set(names) - self._classes) > MAX_CLASSES:
            raise Unreadable(f"its predictions fall in more than {MAX_CLASSES} classes")
        self._classes.update(names)
        return names

    def measure(self, result: MetricResult, context: LookContext, comparison: Comparison) -> None:
        if comparison.sums is None:
            return
        result.sums = comparison.sums.metrics[self.index]
        result.problem = self.count_unread(result, result.sums)
        stable, candidate = (result.sums.histograms.get(arm, {}) for arm in (CONTROL, CANDIDATE))
        values = min(sum(stable.values()), sum(candidate.values()))
        if not (result.limit and values):
            return
        distance, classes = self._distance(stable, candidate)
        units = min(comparison.sums.enrolled.get(CANDIDATE) or values, values)
        result.estimate = Estimate(0.0, distance, distance, 0.0, units, units)
        result.noise = distance_noise(units, classes, context.breach_alpha)
        result.enough = result.enough_units = values >= LEAST_UNITS

    def _distance(self, *histograms: Mapping[int | str, int]) -> tuple[float, int]:
        """With the number of classes, each of which adds noise."""
        numbers = [{key: n for key, n in h.items() if isinstance(key, int)} for h in histograms]
        if self.source.of == "numbers" and numbers == list(histograms):
            return kolmogorov(*numbers), 0
        return total_variation(*histograms), len(set(chain(*histograms)))
