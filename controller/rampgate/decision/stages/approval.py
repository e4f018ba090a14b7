"""Waiting for a person. A canary or a shadow stage before it goes on, and so do its guardrails."""

from rampgate.decision.stages.base import Review, StageKind
from rampgate.decision.stages.canary import CanaryKind
from rampgate.decision.stages.shadow import ShadowKind
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import AwaitingApproval
from rampgate.spec.state import Run


class ApprovalKind(StageKind):
    exposes = False

    def review(self, run: Run, context: LookContext) -> Review:
        before = run.replace(stage=run.traffic_stage)
        review = Review()
        if before.current.canary:
            review = CanaryKind().review(before, context)
        elif before.current.shadow:
            review = ShadowKind().review(before, context)
        if run.approved != run.stage:
            passed = None if review.blockers or review.ending else review.passed
            review.blockers.insert(0, AwaitingApproval(passed))
        return review
