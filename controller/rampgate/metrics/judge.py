"""`judge`: the share of answers that a judge passes. The `judge` package asks for the grades."""

from collections.abc import Iterator
from hashlib import blake2b

from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.look_context import JudgeState, LookContext
from rampgate.facts.blockers import JudgeUncalibrated, NoGrades
from rampgate.facts.remarks import GradesToReview, JudgeOnlyWarns, Remark
from rampgate.facts.results import Blocker, MetricResult
from rampgate.metrics.base import MetricKind
from rampgate.spec.metrics import Primary
from rampgate.spec.sources import JudgeSource


class JudgeMetric(MetricKind[JudgeSource]):
    def draws_for_judge(self, request_id: str) -> bool:
        """By the request alone, so that the arms are drawn alike."""
        draw = int.from_bytes(blake2b(request_id.encode(), digest_size=6).digest()) / 2**48
        return draw < self.source.sampled_share

    def distrust(
        self, result: MetricResult, sums: MetricSums, context: LookContext
    ) -> Blocker | None:
        state = self._state(context)
        if not state.agreement.calibrated:
            result.action = "warn"
            if isinstance(self.metric, Primary):
                return JudgeUncalibrated(result)
        return NoGrades(result, state.problem) if state.problem else None

    def warnings(self, result: MetricResult, context: LookContext) -> Iterator[Remark]:
        agreement = self._state(context).agreement
        if not agreement.calibrated:
            yield JudgeOnlyWarns(result, self.source, agreement.labels)
        yield from super().warnings(result, context)

    def notes(self, result: MetricResult, context: LookContext) -> Iterator[Remark]:
        if unsure := self._state(context).unsure:
            yield GradesToReview(unsure)

    def _state(self, context: LookContext) -> JudgeState:
        return context.evidence.judges.get(self.metric.name) or JudgeState()
