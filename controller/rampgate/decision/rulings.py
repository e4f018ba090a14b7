"""The order in which a review's parts count. A live run and a logged experiment share it."""

from collections.abc import Sequence

from rampgate.decision.context import Action, Blocker, MetricResult, Review, Ruling, Words
from rampgate.messages.numbers import listed

_URGENCY = {"alert": 0, "person": 1, "fault": 2, "evidence": 3, "time": 4}
_OPENINGS = {
    "rollback": "Rolled back",
    "stop": "Stopped",
    "hold": "Holding",
    "progress": "Running",
    "promote": "Promoted",
    "finish": "Finished",
}


def rollback_of(review: Review) -> Ruling | None:
    """Guardrails outrank everything."""
    if review.ending and review.ending.verdict == "rollback":
        return review.ending
    say = _breaches(review.findings, "rollback")
    return Ruling("rollback", "GuardrailBreached", say) if say else None


def doubts_of(review: Review) -> list[Blocker]:
    """What holds a run even if it looks futile: a person should see it as it is."""
    say = _breaches(review.findings, "hold")
    return [Blocker("GuardrailHeld", say, "alert"), *review.alarms] if say else review.alarms


def waiting(waits: Sequence[Blocker], time_is_up: bool) -> Ruling:
    """The most urgent wait gives the reason, and all of them the sentence."""
    first = min(waits, key=lambda wait: _URGENCY[wait.kind])
    expected = first.kind == "time" or (first.kind == "evidence" and not time_is_up)
    if expected:
        reason = next((wait.reason for wait in waits if wait.kind == "time"), first.reason)
        return Ruling("progress", reason, lambda: clauses(waits))
    return Ruling("hold", first.reason, lambda: clauses(waits), first.kind == "alert")


def clauses(waits: Sequence[Blocker]) -> str:
    said: dict[str, dict[str, None]] = {}
    for wait in sorted(waits, key=lambda wait: _URGENCY[wait.kind]):
        names = said.setdefault(wait.say(), {})
        if wait.shared and wait.finding:
            names[wait.finding.metric.name] = None
    return "; ".join(
        f"{text} {listed(names, 'or' if text.startswith('no ') else 'and')}" if names else text
        for text, names in said.items()
        if text
    )


def sentence(ruling: Ruling, place: str, ending: str = "") -> str:
    opening = " ".join(filter(None, (_OPENINGS[ruling.verdict], place)))
    return f"{opening}: {'; '.join(filter(None, (ruling.say(), ending)))}."


def _breaches(findings: Sequence[MetricResult], action: Action) -> Words | None:
    broken = [f.breach for f in findings if f.breach and f.action == action]
    return (lambda: "; ".join(say() for say in broken)) if broken else None
