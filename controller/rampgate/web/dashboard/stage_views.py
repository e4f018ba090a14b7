"""Where a run stands in its plan, where the traffic goes, and which arm leads in a stage."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from rampgate.decision.stages.kinds import stage_kind
from rampgate.messages import bake_status, numbers, tables
from rampgate.routing import Allocation, routing_of, shares_by_arm, stage_cohort
from rampgate.spec.quantities import format_duration, roughly
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.stages import Stage
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, ArmStatus, Run
from rampgate.spec.status import StageStatus, Status
from rampgate.store.evidence import CohortTotals, read_cohort_totals
from rampgate.store.store import Store

PURPOSES = {
    "preflight": "Fixed cases are put to both models",
    "shadow": "Copies of live requests; no user sees the answers",
    "interleave": "Both rankers' lists are merged, and clicks vote",
    "bandit": "Candidates compete, and one is picked",
    "canary": "The candidate serves a share of users",
    "approval": "A person must approve",
    "holdback": "A few users stay on the old version",
}


@dataclass(frozen=True, slots=True)
class StageView:
    title: str
    state: Literal["passed", "current", "failed", "ended", "ahead", "unreached"]
    detail: str
    progress: float | None = None
    purpose: str = ""
    """Without the database an ended run has no plan to tell it."""


@dataclass(frozen=True, slots=True)
class BarSection:
    name: str
    percent: float
    arm: int
    detail: str = ""


@dataclass(frozen=True, slots=True)
class ArmBar:
    """A whole, such as the traffic or the votes, divided among the arms."""

    title: str
    sections: list[BarSection]
    explanation: str = ""


def of_run(status: Status, run: Run | None, ended: bool) -> list[StageView]:
    current = status.stage
    if current is None:
        return []
    planned = dict(enumerate(run.plan.stages)) if run else {}
    views = []
    for index, title in enumerate(status.stages):
        if index < current.index:
            views.append(StageView(title, "passed", "passed"))
        elif index == current.index:
            views.append(_last(title, status) if ended else _current(title, status, current))
        elif ended:
            views.append(StageView(title, "unreached", "not reached"))
        else:
            views.append(StageView(title, "ahead", _requirement(planned.get(index))))
    purposes = {index: PURPOSES[stage.kind] for index, stage in planned.items()}
    return [replace(view, purpose=purposes.get(index, "")) for index, view in enumerate(views)]


def of_bake(status: Status, now: float) -> list[StageView]:
    """A bake that is under way or rolled back, drawn as one more stage."""
    purpose = "The errors guardrails go on acting after the promotion"
    if bake_status.rolled_back(status):
        return [StageView("bake", "failed", "rolled back", None, purpose)]
    if not (status.bake and status.state and status.state.bake):
        return []
    left = bake_status.time_left(status.bake, now)
    detail = f"about {left} left" if left else "under way"
    progress = min((now - status.state.bake.started_at) / status.state.bake.plan.bake, 1)
    if status.bake.alert:
        return [StageView("bake", "failed", bake_status.label(status.bake).lower(), None, purpose)]
    return [StageView("bake", "current", detail, progress, purpose)]


def _current(title: str, status: Status, stage: StageStatus) -> StageView:
    waiting = "holding" if status.phase == "Holding" else "under way"
    detail = f"about {roughly(stage.seconds_left)} left" if stage.seconds_left else waiting
    return StageView(title, "current", detail, stage.progress)


def _last(title: str, status: Status) -> StageView:
    if status.reason == Reason.FORCED_PROMOTION:
        return StageView(title, "ended", "overridden")
    promoted = status.phase == "Promoted" or bake_status.rolled_back(status)
    if promoted or status.reason == Reason.SHADOW_PASSED:
        return StageView(title, "passed", "passed")
    if status.phase == "RolledBack":
        return StageView(title, "failed", "rolled back")
    return StageView(title, "ended", "ended here")


def _requirement(stage: Stage | None) -> str:
    if stage and stage.step.duration:
        return f"at least {format_duration(stage.step.duration)}"
    return "needs a person" if stage and stage.approval else "to come"


def traffic(status: Status) -> ArmBar | None:
    routing = routing_of(status)
    if routing is None:
        return None
    run = routing.run
    if not (run and routing.allocation) or status.bake:
        return ArmBar("Traffic", [BarSection(routing.stable.name, 100, CONTROL)])
    serves_unenrolled = CANDIDATE if stage_kind(run.current).follows_promotion else CONTROL
    served: dict[int, float] = defaultdict(float)
    for arm, share in shares_by_arm(routing).items():
        served[serves_unenrolled if arm == UNENROLLED else arm] += 100 * share
    arms = [arm for arm in sorted(served) if served[arm] > 1e-7]
    sections = [BarSection(run.arms[arm].name, served[arm], arm) for arm in arms]
    return ArmBar("Traffic", sections, _traffic_note(run, routing.allocation))


def _traffic_note(run: Run, allocation: Allocation) -> str:
    if allocation.mode == "split":
        return "" if run.plan.unit.request else "A user stays with one version."
    percent = numbers.planned_percent(allocation.slices[0].end)
    if allocation.mode == "shadow":
        return f"{percent} is also mirrored to {run.candidate.name}, whose answers reach nobody."
    return f"{percent} get lists in which {run.candidate.name}'s items are merged with stable's."


def read_comparisons(store: Store, key: Key, status: Status, run: Run) -> list[ArmBar]:
    """For each stage that ranks the arms in a way of its own, and has evidence."""
    bars = []
    for index, stage in enumerate(run.plan.stages):
        compare = _COMPARISONS.get(stage.kind)
        if compare is None:
            continue
        totals = read_cohort_totals(store.database, key, run.id, stage_cohort(index))
        if totals and (bar := compare(status, run, index, totals)):
            bars.append(bar)
    return bars


def interleaving_votes(status: Status, run: Run, index: int, totals: CohortTotals) -> ArmBar | None:
    votes = {arm: totals.votes.get(arm, 0) for arm in (CONTROL, CANDIDATE)}
    total = sum(votes.values())
    if not total:
        return None
    sections = []
    for arm, count in votes.items():
        detail = f"with {numbers.counted(count, 'vote')}"
        sections.append(BarSection(run.arms[arm].name, 100 * count / total, arm, detail))
    explanation = "Each user votes for the ranker whose items they chose more often."
    return ArmBar("Interleaving", sections, explanation)


def bandit_arms(status: Status, run: Run, index: int, totals: CohortTotals) -> ArmBar | None:
    # The pick renumbers the arms. From then on the history names the winner, with its numbers.
    under_way = status.stage and status.stage.index == index
    enrolled = {arm: totals.sums.enrolled.get(arm, 0) for arm in range(CANDIDATE, len(run.arms))}
    total = sum(enrolled.values())
    if not (under_way and status.metrics and total):
        return None
    primary = status.metrics[0]
    sections = []
    for arm, units in enrolled.items():
        sums = totals.sums.metrics[0].arm(arm)
        value = tables.value(primary, ArmStatus(value=sums.mean))
        detail = f"of those tried; {primary.name} is {value} among {sums.units:,.0f}"
        if run.arms[arm].identity in run.removed:
            detail += ", taken out by a guardrail"
        sections.append(BarSection(run.arms[arm].name, 100 * units / total, arm, detail))
    explanation = "New users go to the arms that lead. The metrics below are the leader's."
    return ArmBar("Bandit", sections, explanation)


_COMPARISONS = {"interleave": interleaving_votes, "bandit": bandit_arms}
