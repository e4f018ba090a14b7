"""One look at a run. The first of these that applies is its verdict:

1. A guardrail is breached: roll back, or hold, as its action says.
2. The evidence is in doubt, or a person has paused or vetoed the run: hold.
3. The stage has ended the run, with a null result say: stop.
4. The stage's time is up and its gates are passed: go on, once the candidate has the capacity.
5. The deadline has passed, and no person is awaited: stop.
6. Otherwise wait, and say for what.
"""

from dataclasses import dataclass, field

from rampgate.decision import alarms, cautions, display, forecast, queries, rulings
from rampgate.decision.context import Blocker, LookContext, MetricResult, Review, Ruling
from rampgate.decision.evaluate import Comparison, evaluate
from rampgate.decision.limits import PendingLimit, baseline_wait, with_limits
from rampgate.decision.result import Look
from rampgate.decision.stages import (
    approval,
    bandit,
    canary,
    capacity,
    holdback,
    interleave,
    preflight,
    shadow,
)
from rampgate.decision.stages.rules import Rules
from rampgate.evidence.look_context import Evidence
from rampgate.spec.quantities import format_duration, roughly
from rampgate.spec.stages import VERDICT_PERCENT, Stage
from rampgate.spec.state import Run

_KINDS = {
    "preflight": preflight.RULES,
    "shadow": shadow.RULES,
    "interleave": interleave.RULES,
    "bandit": bandit.RULES,
    "canary": canary.RULES,
    "approval": approval.RULES,
    "holdback": holdback.RULES,
}
_WAITED = "waited"
"""The note of the seconds spent awaiting approval, which the deadline does not count."""


@dataclass(slots=True)
class _Step:
    run: Run
    ruling: Ruling
    waits: list[Blocker] = field(default_factory=list)
    entered: bool = False


def look(run: Run, evidence: Evidence, now: float, *, explain: bool = True) -> Look:
    """Without `explain` the run, verdict, reason and alert are the same, and the rest is empty."""
    run, pending = with_limits(_with_time_waited(run, now), evidence)
    entered_at = now if run.entered_at is None else run.entered_at
    scene = LookContext(run.plan, run.limits, evidence, now, run.started_at, entered_at, run.notes)
    review = Review() if run.entered_at is None else _rules(run.current).review(run, scene)
    step = _step(review.run or run, scene, review, pending)
    if explain:
        return _explained(step, scene, review, run)
    return Look(step.run, step.ruling.verdict, step.ruling.reason, "", alert=step.ruling.alert)


def _with_time_waited(run: Run, now: float) -> Run:
    """Noted as the approval comes, since the next stage may yet have to wait for its pods."""
    if run.approved != run.stage or run.entered_at is None or "stage/approved" in run.notes:
        return run
    waited = run.notes.get(_WAITED, 0.0) + now - run.entered_at
    return run.replace(notes=run.notes | {_WAITED: waited, "stage/approved": now})


def _rules(stage: Stage) -> Rules:
    above_half = stage.canary and stage.canary.percent > VERDICT_PERCENT
    return capacity.RULES if above_half else _KINDS[stage.kind]


def _step(run: Run, scene: LookContext, review: Review, pending: dict[str, PendingLimit]) -> _Step:
    if ruling := rulings.rollback_of(review):
        return _Step(run, ruling)
    doubts = rulings.doubts_of(review) + _commands(run)
    # A holdback has no verdict left to protect, so a gap must not keep it going for ever.
    if not (run.by_weights or run.current.holdback):
        doubts += alarms.coverage_alarms(scene)
    if review.ending and not doubts:
        return _Step(run, review.ending)
    waits = doubts + review.waits
    time_is_up = run.entered_at is None or scene.now - scene.entered_at >= run.current.step.duration
    if not time_is_up:
        waits.append(Blocker("StageRunning", str, "time"))
    if not waits:
        run, waits = _make_ready(run, scene, pending)
        if not waits:
            return _advance(run, scene, review)
    elif pending and any(wait.reason == "MeasuringBaseline" for wait in waits):
        waits = [wait for wait in waits if wait.reason != "MeasuringBaseline"]
        waits.append(baseline_wait(pending.values(), scene.now - run.started_at))
    if _out_of_time(run, scene, waits):
        return _Step(run, _deadline(run, waits))
    if notes := forecast.census(run, scene) | queries.window_marks(scene):
        run = run.replace(notes=run.notes | notes)
    return _Step(run, review.news or rulings.waiting(waits, time_is_up), waits)


def _commands(run: Run) -> list[Blocker]:
    waits = []
    if run.veto is not None:
        reason = f" ({run.veto})" if run.veto else ""
        text = f"a veto stands{reason} until `rampgate veto --lift`"
        waits.append(Blocker("Vetoed", lambda: text, "person"))
    if run.paused:
        waits.append(Blocker("Paused", lambda: "it is paused until `rampgate resume`", "person"))
    return waits


def _following(run: Run) -> int:
    return 0 if run.entered_at is None else run.stage + 1


def _make_ready(
    run: Run, scene: LookContext, pending: dict[str, PendingLimit]
) -> tuple[Run, list[Blocker]]:
    """The stage has passed. Ask for what the next needs, and say what is not there yet."""
    plan, index, waits = run.plan, _following(run), []
    stage = plan.stages[index] if index < len(plan.stages) else None
    demand = _rules(stage).demand(stage) if stage else float(plan.verdict_stage is not None)
    if run.entered_at is not None and run.stage == plan.verdict_stage and not run.won:
        run = run.replace(won=True)
    if demand > run.wanted:
        run = run.replace(wanted=demand)
    if pending and stage and _rules(stage).exposes:
        waits.append(baseline_wait(pending.values(), scene.now - run.started_at))
    if run.entered_at is None:
        waits += queries.unreachable(scene)
    if demand and not run.current.holdback:
        waits += _unready(run, scene.evidence)
    return run, waits


def _unready(run: Run, evidence: Evidence) -> list[Blocker]:
    if (ready := evidence.capacity) < run.wanted - 1e-9:
        text = f"is ready for {ready:.0%} of the traffic, and needs {run.wanted:.0%}"
        text = text if ready else "has no ready capacity yet"
        return [Blocker("AwaitingCapacity", lambda: f"{run.candidate.name} {text}", "fault")]
    if awaited := evidence.unrouted:
        return [
            Blocker("AwaitingRouting", lambda: awaited.why, "time" if awaited.usual else "fault")
        ]
    return []


def _advance(run: Run, scene: LookContext, review: Review) -> _Step:
    index, passed = _following(run), review.passed or str
    if index == len(run.plan.stages):
        if run.current.holdback:
            return _Step(run, Ruling("finish", "HoldbackEnded", passed))
        if run.plan.verdict_stage is None:
            return _Step(run, Ruling("stop", "ShadowPassed", lambda: _no_canary(passed())))
        return _Step(run, Ruling("promote", "Promoted", passed))
    if review.leave:
        run = review.leave(run)
    notes = {key: value for key, value in run.notes.items() if not key.startswith("stage/")}
    if units := forecast.enrolled(scene):
        notes["stage/before"] = float(units)
    run = run.replace(stage=index, entered_at=scene.now, notes=notes)
    run = _rules(run.current).enter(run)
    if run.current.holdback:
        return _Step(run, Ruling("promote", "Promoted", passed), entered=True)
    return _Step(run, Ruling("progress", "StageStarted", passed), entered=True)


def _no_canary(passed: str) -> str:
    return "; ".join(filter(None, (passed, "the plan has no canary stage, so it ends here")))


def _out_of_time(run: Run, scene: LookContext, waits: list[Blocker]) -> bool:
    if scene.now - run.started_at - run.notes.get(_WAITED, 0.0) < run.plan.deadline:
        return False
    decided = run.won and all(wait.kind in ("time", "evidence") for wait in waits)
    running = decided and any(wait.kind == "time" for wait in waits)
    return not (running or run.current.holdback or any(wait.kind == "person" for wait in waits))


def _deadline(run: Run, waits: list[Blocker]) -> Ruling:
    def say() -> str:
        missing = rulings.clauses(waits) or "the stage had not run its time"
        return f"the deadline of {format_duration(run.plan.deadline)} passed while {missing}"

    return Ruling("stop", "DeadlineExceeded", say)


def _explained(step: _Step, scene: LookContext, review: Review, before: Run) -> Look:
    run, ruling, findings = step.run, step.ruling, _shown(before, scene, review)
    left = progress = None
    if step.entered:
        left, progress = run.current.step.duration or None, 0.0
    elif step.waits and run.entered_at is not None:
        left, age = forecast.seconds_left(run, scene, step.waits), scene.now - scene.entered_at
        progress = max(age, 0) / (max(age, 0) + left) if left else None
    warnings = [
        *cautions.about_traffic(scene),
        *cautions.about_metrics(scene, findings),
        *cautions.hopeless(before, scene, findings),
        *(review.warnings() if review.warnings else ()),
    ]
    metrics = tuple(display.status_of(scene, finding) for finding in findings)
    message = _message(step, scene, left)
    return Look(
        run, ruling.verdict, ruling.reason, message, metrics, tuple(warnings),
        progress, left or None, ruling.alert,
    )  # fmt: skip


def _shown(run: Run, scene: LookContext, review: Review) -> list[MetricResult]:
    """A metric that only a shadow stage measures goes on showing what the last one found."""
    findings = review.findings or evaluate(scene, Comparison(None))
    shadows = [i for i, stage in enumerate(run.plan.stages[: run.stage]) if stage.shadow]
    if not shadows or run.current.shadow or not any(f.metric.shadow_only for f in findings):
        return findings
    paired = shadow.paired_findings(scene, shadows[-1])
    return [then if f.metric.shadow_only else f for f, then in zip(findings, paired, strict=True)]


def _message(step: _Step, scene: LookContext, left: float | None) -> str:
    run, ruling, rules = step.run, step.ruling, _rules(step.run.current)
    if ruling.verdict == "promote":
        return rulings.sentence(ruling, run.candidate.name, rules.opening(run) * step.entered)
    if ruling.verdict == "finish":
        return rulings.sentence(ruling, "the holdback")
    if step.entered:
        return ": ".join(filter(None, (rules.opening(run), ruling.say()))) + "."
    ending = ""
    if left and all(wait.reason == "StageRunning" for wait in step.waits):
        ending = f"{roughly(left)} of the stage is left"
    elif left:
        ending = f"about {roughly(left)} more at this traffic"
    elif (until := scene.entered_at + run.current.step.duration - scene.now) > 0 and step.waits:
        ending = f"at least {roughly(until)} more" * (run.entered_at is not None)
    place = "before the first stage" if run.entered_at is None else rules.place(run)
    return rulings.sentence(ruling, place, ending)
