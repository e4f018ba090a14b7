"""Fixed cases, put to both models before any traffic moves."""

from rampgate.decision.stages.base import Review, StageKind
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import PreflightRunning, PreflightStalled
from rampgate.facts.grounds import CasesPassed, CasesRegressed, Decision
from rampgate.facts.remarks import PreflightRemarks
from rampgate.spec.reasons import Reason
from rampgate.spec.stages import Stage
from rampgate.spec.state import Run

_ONE_POD = 0.001


class PreflightKind(StageKind):
    exposes = False

    def demand(self, stage: Stage) -> float:
        return _ONE_POD

    def review(self, run: Run, context: LookContext) -> Review:
        progress = context.evidence.preflight
        if progress is None:
            return Review(blockers=[PreflightRunning(None)])
        review = Review(passed=CasesPassed())
        if progress.remarks:
            review.warnings = [PreflightRemarks(progress.remarks)]
        if progress.regressions:
            regressed = CasesRegressed(progress.regressions)
            review.ending = Decision("rollback", Reason.PREFLIGHT_FAILED, regressed)
        elif progress.problem:
            review.blockers.append(PreflightStalled(progress.problem))
        elif progress.done < progress.total or not progress.total:
            review.blockers.append(PreflightRunning(progress))
        return review
