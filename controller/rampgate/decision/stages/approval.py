"""Waiting for a person. The stage before goes on, and so do its guardrails."""

from rampgate.decision.context import Blocker, LookContext, Review
from rampgate.decision.stages import canary, capacity, shadow
from rampgate.decision.stages.rules import Rules
from rampgate.spec.state import Run


def review(run: Run, scene: LookContext) -> Review:
    result = _stage_before(run, scene)
    if run.approved != run.stage:
        reasons = result.passed if not (result.waits or result.ending) else None

        def say() -> str:
            return (f"{reasons()}, and " if reasons else "") + "it waits for `rampgate approve`"

        result.waits.insert(0, Blocker("AwaitingApproval", say, "person"))
    return result


def _stage_before(run: Run, scene: LookContext) -> Review:
    index = max((i for i in range(run.stage) if not run.plan.stages[i].approval), default=run.stage)
    stage, before = run.plan.stages[index], run.replace(stage=index)
    if stage.canary and run.share > 0.5:
        return capacity.review(before, scene)
    if stage.canary:
        return canary.review(before, scene)
    return shadow.review(before, scene) if stage.shadow else Review()


RULES = Rules(
    review,
    opening=lambda run: "Waiting for `rampgate approve`",
    place=lambda run: canary.RULES.place(run) if run.share else "before the canary",
    demand=lambda stage: 0.0,
    exposes=False,
)
