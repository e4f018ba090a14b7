"""One look at a run. The first of these that applies is its decision:

1. A guardrail is breached: roll back, or hold, as its action says.
2. The evidence is in doubt, or a person has paused, vetoed or suspended the run: hold.
3. The stage has ended the run, with a null result say: stop.
4. The stage's time is up and nothing blocks it: go on, once the candidate has the capacity.
5. The deadline has passed, and no person is awaited: stop.
6. Otherwise wait, and say for what.

Where the candidate gets more pods only once it has more users, as under `maxSurge`, its share ramps
up with its capacity. A canary stage's time runs from when it has the whole of its share.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rampgate.decision import breaches, forecast, gates
from rampgate.decision.limits import baseline_blocker, freeze_limits
from rampgate.decision.stages.base import Review, waiting
from rampgate.decision.stages.kinds import stage_kind
from rampgate.evidence.look_context import Evidence, LookContext
from rampgate.facts.blockers import (
    AwaitingApproval,
    AwaitingCapacity,
    AwaitingRouting,
    NoLimit,
    Paused,
    PendingLimit,
    RouterCutOff,
    StageRunning,
    Suspended,
    Vetoed,
)
from rampgate.facts.grounds import DeadlinePassed, Decision
from rampgate.facts.results import Blocker
from rampgate.metrics.kinds import kinds_of
from rampgate.spec.reasons import Reason, Urgency
from rampgate.spec.stages import Stage
from rampgate.spec.state import Run, StageState


@dataclass(slots=True)
class Look:
    run: Run
    """The run after the look: the same object if nothing about it changed."""
    decision: Decision
    context: LookContext
    review: Review
    blockers: Sequence[Blocker] = ()
    """All that keeps the run where it is, if it waits."""
    entered: bool = False
    """The run has just entered its stage."""


def look(run: Run, evidence: Evidence, now: float) -> Look:
    run, pending = freeze_limits(_with_approval_wait(run, now), evidence)
    context = LookContext.of(run, evidence, now)
    review = Review() if run.entered_at is None else stage_kind(run.current).review(run, context)
    run = review.run = review.run or run

    if rollback := review.rollback():
        return Look(run, rollback, context, review)

    doubts = review.doubts() + _commands(run) + _bypassed(evidence)
    time_is_up = run.entered_at is None or context.stage_age >= run.current.step.duration
    if stage_kind(run.current).follows_promotion:
        # No verdict is left to protect, so no doubt keeps the run going past its time.
        doubts = [each for each in doubts if not time_is_up or isinstance(each, Suspended)]
    elif not run.by_weights:
        doubts += gates.coverage_alarms(context)
    if review.ending and not doubts:
        return Look(run, review.ending, context, review)

    blockers = doubts + review.blockers
    if not time_is_up:
        blockers.append(StageRunning())
    run = _noting_passed_shadow(run, blockers)
    if run.is_ramping:
        run = run if doubts or evidence.unrouted else _ramped_within_stage(run, context)
        blockers = [*doubts, _awaiting_capacity(run, context) if run.is_ramping else StageRunning()]
    elif not blockers:
        run = _asking_for_next_stage(run)
        blockers = _not_ready(run, context, pending)
        if not blockers and _lacks_pods_for_promotion(run, evidence):
            run = run.replace(share=max(run.share, evidence.capacity))
            blockers = [_awaiting_capacity(run, context)]
        if not blockers:
            return _advance(run, context, review)
    elif pending and any(isinstance(blocker, NoLimit) for blocker in blockers):
        blockers = [blocker for blocker in blockers if not isinstance(blocker, NoLimit)]
        blockers.append(baseline_blocker(pending, context))

    if _out_of_time(run, now, blockers):
        stop = Decision("stop", Reason.DEADLINE_EXCEEDED, DeadlinePassed(blockers))
        return Look(run, stop, context, review)

    run = breaches.restart_windows(forecast.take_census(run, context), context)
    return Look(run, review.news or waiting(blockers, time_is_up), context, review, blockers)


def _with_approval_wait(run: Run, now: float) -> Run:
    """Added as the approval comes, since the next stage may yet have to wait for its pods."""
    if run.approved != run.stage or run.entered_at is None or run.stage_state.approved_at:
        return run
    return run.replace(
        approval_wait=run.approval_wait + now - run.entered_at,
        stage_state=run.stage_state.replace(approved_at=now),
    )


def _noting_passed_shadow(run: Run, blockers: list[Blocker]) -> Run:
    """Mirroring, and its bill, stop while a shadow that has passed waits for a person or for pods.
    It begins again if late evidence puts the pass in doubt."""
    in_shadow = run.entered_at is not None and run.plan.stages[run.traffic_stage].shadow
    passed = in_shadow and all(isinstance(each, AwaitingApproval) for each in blockers)
    return (
        run
        if bool(passed) == bool(run.shadow_passed)
        else run.replace(shadow_passed=passed or None)
    )


def _commands(run: Run) -> list[Blocker]:
    blockers: list[Blocker] = []
    if run.veto is not None:
        blockers.append(Vetoed(run.veto))
    if run.paused:
        blockers.append(Paused())
    if run.suspended_at is not None:
        blockers.append(Suspended())
    return blockers


def _bypassed(evidence: Evidence) -> list[Blocker]:
    """It holds the run before more pods are asked for, since they would meet clients at once."""
    delay = evidence.unrouted
    return [AwaitingRouting(delay)] if delay and delay.bars_pods else []


def _next_index(run: Run) -> int:
    return 0 if run.entered_at is None else run.stage + 1


def _next_stage(run: Run) -> Stage | None:
    index = _next_index(run)
    return run.plan.stages[index] if index < len(run.plan.stages) else None


def _next_demand(run: Run) -> float:
    """The share of all traffic that the candidate takes in the next stage, or once promoted."""
    if stage := _next_stage(run):
        return stage_kind(stage).demand(stage)
    return 0.0 if run.plan.verdict_stage is None else 1.0


def _asking_for_next_stage(run: Run) -> Run:
    """The stage has passed. That stands while the pods for the next one start."""
    if run.entered_at is not None and run.stage == run.plan.verdict_stage and not run.won:
        run = run.replace(won=True)
    demand = _next_demand(run)
    return run.replace(wanted=demand) if demand > run.wanted else run


def _not_ready(run: Run, context: LookContext, pending: list[PendingLimit]) -> list[Blocker]:
    """What the next stage needs that is not there yet."""
    blockers: list[Blocker] = []
    evidence = context.evidence
    stage = _next_stage(run)
    if pending and stage and stage_kind(stage).exposes:
        blockers.append(baseline_blocker(pending, context))
    if run.entered_at is None:
        guards = (kind for kind in kinds_of(run.plan) if not kind.metric.only_warns)
        blockers += filter(None, (kind.blocks_start(evidence) for kind in guards))
    if _next_demand(run) and not stage_kind(run.current).follows_promotion:
        if evidence.capacity < min(run.wanted, evidence.room) - 1e-9:
            blockers.append(_awaiting_capacity(run, context))
        elif evidence.unrouted:
            blockers.append(AwaitingRouting(evidence.unrouted))
        elif evidence.coverage.router_cut_off:
            blockers.append(RouterCutOff())
    return blockers


def _awaiting_capacity(run: Run, context: LookContext) -> Blocker:
    return AwaitingCapacity(run.candidate.name, context.evidence.capacity, run.wanted)


def _ramped_within_stage(run: Run, context: LookContext) -> Run:
    run = stage_kind(run.current).enter(run, context.evidence.capacity)
    return run if run.is_ramping else _with_stage_begun(run, context)


def _lacks_pods_for_promotion(run: Run, evidence: Evidence) -> bool:
    """Whether a promotion comes next, and would give the candidate more than it can take."""
    stage = _next_stage(run)
    if stage_kind(run.current).follows_promotion or run.plan.verdict_stage is None:
        return False
    if stage and not stage_kind(stage).follows_promotion:
        return False
    return evidence.capacity < 1 - (stage.fraction if stage else 0) - 1e-9


def _with_stage_begun(run: Run, context: LookContext) -> Run:
    stage_state = StageState(units_before=forecast.enrolled(context))
    return run.replace(entered_at=context.now, stage_state=stage_state)


def _advance(run: Run, context: LookContext, review: Review) -> Look:
    leaving = stage_kind(run.current)
    promotion = Decision("promote", Reason.PROMOTED, review.passed)
    stage = _next_stage(run)
    if stage is None:
        ending = promotion
        if leaving.follows_promotion:
            ending = Decision("finish", Reason.HOLDBACK_ENDED, review.passed)
        elif run.plan.verdict_stage is None:
            ending = Decision("stop", Reason.SHADOW_PASSED, review.passed)
        return Look(run, ending, context, review)
    entering = stage_kind(stage)
    if run.entered_at is not None:
        run = leaving.leave(run, review)
    run = run.replace(
        stage=_next_index(run),
        wanted=max(entering.demand(stage), run.share) if entering.demand(stage) else run.wanted,
        shadow_passed=run.shadow_passed if stage.approval else None,
    )
    run = entering.enter(_with_stage_begun(run, context), context.evidence.capacity)
    progress = Decision("progress", Reason.STAGE_STARTED, review.passed)
    decision = promotion if entering.follows_promotion else progress
    return Look(run, decision, context, review, entered=True)


def _out_of_time(run: Run, now: float, blockers: list[Blocker]) -> bool:
    if now - run.started_at - run.approval_wait < run.plan.deadline:
        return False
    urgencies = {blocker.urgency for blocker in blockers}
    if Urgency.PERSON in urgencies or stage_kind(run.current).follows_promotion:
        return False
    # A run that has won may finish the stage that it is in.
    finishing = Urgency.TIME in urgencies and urgencies <= {Urgency.TIME, Urgency.EVIDENCE}
    return not (run.won and finishing)
