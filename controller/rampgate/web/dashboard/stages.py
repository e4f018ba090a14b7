"""Where a run stands in its plan, where the traffic goes, and who leads in a contest."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from rampgate.messages import tables
from rampgate.messages.numbers import counted
from rampgate.routing import Allocation, routing_of, shares_by_arm
from rampgate.spec.quantities import format_duration, roughly
from rampgate.spec.stages import Stage
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Run
from rampgate.spec.status import ArmStatus, StageStatus, Status
from rampgate.store.evidence import CohortTotals

Place = Literal["passed", "current", "failed", "ended", "ahead", "unreached"]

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
    place: Place
    detail: str
    progress: float | None = None

    @property
    def purpose(self) -> str:
        return PURPOSES.get(self.title.partition(" ")[0], "")


@dataclass(frozen=True, slots=True)
class BarSection:
    """A piece of a bar."""

    name: str
    percent: float
    arm: int
    detail: str = ""


@dataclass(frozen=True, slots=True)
class TrafficView:
    parts: list[BarSection]
    aside: str = ""


@dataclass(frozen=True, slots=True)
class ArmComparison:
    title: str
    explanation: str
    parts: list[BarSection]


def steps(status: Status, run: Run | None, ended: bool) -> list[StageView]:
    if (now := status.stage) is None:
        return []
    planned = dict(enumerate(run.plan.stages)) if run else {}
    found = []
    for index, title in enumerate(status.stages):
        if index < now.index:
            found.append(StageView(title, "passed", "passed"))
        elif index == now.index:
            found.append(_last(title, status) if ended else _current(title, status, now))
        elif ended:
            found.append(StageView(title, "unreached", "not reached"))
        else:
            found.append(StageView(title, "ahead", _least(planned.get(index))))
    return found


def _current(title: str, status: Status, now: StageStatus) -> StageView:
    waiting = "holding" if status.phase == "Holding" else "under way"
    detail = f"about {roughly(now.seconds_left)} left" if now.seconds_left else waiting
    return StageView(title, "current", detail, now.progress)


def _last(title: str, status: Status) -> StageView:
    if status.reason == "ForcedPromotion":
        return StageView(title, "ended", "overridden")
    if status.phase == "Promoted" or status.reason == "ShadowPassed":
        return StageView(title, "passed", "passed")
    if status.phase == "RolledBack":
        return StageView(title, "failed", "rolled back")
    return StageView(title, "ended", "ended here")


def _least(stage: Stage | None) -> str:
    if stage and stage.step.duration:
        return f"at least {format_duration(stage.step.duration)}"
    return "needs a person" if stage and stage.approval else "to come"


def traffic(status: Status) -> TrafficView | None:
    if (routing := routing_of(status)) is None:
        return None
    run, trial = routing.run, routing.allocation
    if not (run and trial):
        return TrafficView([BarSection(routing.stable.name, 100, CONTROL)])
    served: dict[int, float] = defaultdict(float)
    for arm, share in shares_by_arm(routing).items():
        outside = CANDIDATE if run.current.holdback else CONTROL
        served[outside if arm == UNENROLLED else arm] += 100 * share
    parts = [
        BarSection(run.arms[arm].name, p, arm) for arm, p in sorted(served.items()) if p > 1e-7
    ]
    return TrafficView(parts, _aside(run, trial))


def _aside(run: Run, trial: Allocation) -> str:
    percent, name = f"{100 * trial.slices[0].end:g}%" if trial.slices else "", run.candidate.name
    if trial.mode == "shadow":
        return f"{percent} is also mirrored to {name}, whose answers reach nobody."
    if trial.mode == "interleave":
        return f"{percent} get lists in which {name}'s items are merged with stable's."
    return "" if run.plan.unit.request else "A user stays with one version."


def contest(status: Status, run: Run, index: int, standing: CohortTotals) -> ArmComparison | None:
    """An interleaving's votes, or a bandit's arms."""
    if run.plan.stages[index].interleave:
        return _votes(run, standing)
    # The pick renumbers the arms. From then on the history names the winner, with its numbers.
    return _arms(status, run, standing) if status.stage and status.stage.index == index else None


def _votes(run: Run, standing: CohortTotals) -> ArmComparison | None:
    votes = {arm: standing.votes.get(arm, 0) for arm in (CONTROL, CANDIDATE)}
    if not (total := sum(votes.values())):
        return None
    parts = [
        BarSection(run.arms[arm].name, 100 * count / total, arm, f"with {counted(count, 'vote')}")
        for arm, count in votes.items()
    ]
    explanation = "Each user votes for the ranker whose items they chose more often."
    return ArmComparison("Interleaving", explanation, parts)


def _arms(status: Status, run: Run, standing: CohortTotals) -> ArmComparison | None:
    ledger, arms = standing.ledger, range(CANDIDATE, len(run.arms))
    if not (status.metrics and (total := sum(ledger.enrolled.get(arm, 0) for arm in arms))):
        return None
    primary, parts = status.metrics[0], []
    for arm in arms:
        units, sums = ledger.enrolled.get(arm, 0), ledger.metrics[0].arm(arm)
        value = tables.value(primary, ArmStatus(value=sums.mean))
        removed = ", taken out by a guardrail" if run.arms[arm].identity in run.removed else ""
        detail = f"of those tried; {primary.name} is {value} among {sums.units:,.0f}{removed}"
        parts.append(BarSection(run.arms[arm].name, 100 * units / total, arm, detail))
    explanation = "New users go to the arms that lead. The metrics below are the leader's."
    return ArmComparison("Bandit", explanation, parts)
