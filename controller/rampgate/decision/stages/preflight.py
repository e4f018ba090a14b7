"""Fixed cases, put to both models before any traffic moves."""

from rampgate.decision.context import Blocker, LookContext, Review, Ruling
from rampgate.decision.stages.rules import Rules
from rampgate.messages.numbers import counted
from rampgate.spec.state import Run

_NAMED = 5
_ONE_POD = 0.001


def review(run: Run, scene: LookContext) -> Review:
    gate = scene.evidence.preflight
    if gate is None:
        return Review(waits=[Blocker("PreflightRunning", lambda: "no case has run yet", "time")])
    result = Review(passed=lambda: "no case regressed", warnings=lambda: _remarks(gate.remarks))
    if regressions := gate.regressions:
        found = f"{counted(len(regressions), 'case')} regressed ({_some(regressions)})"
        result.ending = Ruling("rollback", "PreflightFailed", lambda: found)
    elif gate.problem:
        problem = f"the cases cannot finish: {gate.problem}"
        result.waits.append(Blocker("PreflightStalled", lambda: problem, "fault"))
    elif gate.done < gate.total or not gate.total:
        done = f"{gate.done:,} of {gate.total:,} are done"
        result.waits.append(Blocker("PreflightRunning", lambda: done, "time"))
    return result


def _some(phrases: tuple[str, ...]) -> str:
    more = f"; and {len(phrases) - _NAMED} more" if len(phrases) > _NAMED else ""
    return "; ".join(phrase.rstrip(".") for phrase in phrases[:_NAMED]) + more


def _remarks(remarks: tuple[str, ...]) -> list[str]:
    return [f"Preflight: {_some(remarks)}."] if remarks else []


RULES = Rules(
    review,
    opening=lambda run: f"Putting the preflight cases to {run.candidate.name}",
    place=lambda run: "in preflight",
    demand=lambda stage: _ONE_POD,
    exposes=False,
)
