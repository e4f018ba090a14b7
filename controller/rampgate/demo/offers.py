"""Models that choose an offer: a bandit among four, and a holdback that sees a gain fade."""

import itertools
from collections.abc import Callable
from random import Random

from rampgate.demo.script import DemoRun, DemoScenario, FakeModel, Json, UserExchange

_COMMON = """
hypothesis: More people take the new model's offers.
unit: {header: x-user-id}
primary:
  {name: taken, outcome: {event: taken, window: 1s}, better: higher, baseline: 0.3, effect: 10pp}
guardrails:
- {name: errors, errors: {}, margin: 2pp}
- {name: unfit, response: {jsonPath: $.unfit}, better: lower, margin: 3pp}
interval: 500ms
deadline: 10m
stages:
"""
_NOVEL_FOR = 1500
"""The answers for which a novel model's offers still surprise people."""


def _model(name: str, appeal: Callable[[], float], unfit: float = 0.0) -> FakeModel:
    def answer(request: Json, random: Random) -> Json:
        return {"appeal": appeal(), "unfit": random.random() < unfit}

    return FakeModel(name, answer, milliseconds=10)


def _novelty() -> Callable[[], float]:
    answers = itertools.count()
    return lambda: 0.55 if next(answers) < _NOVEL_FOR else 0.3


def _react(visit: UserExchange, random: Random) -> list[Json]:
    taken = random.random() < visit.answer["appeal"]
    return [{"unit": visit.user, "event": "taken"}] if taken else []


def _scenario(name: str, summary: str, stages: str, act: DemoRun) -> DemoScenario:
    stable = _model("offers-v1", lambda: 0.3)
    return DemoScenario(name, summary, _COMMON + stages, stable, (act,), "/offer", _ask, _react)


def _ask(random: Random) -> Json:
    return {"basket": random.randrange(1, 200)}


BANDIT = _scenario(
    "bandit",
    "Four models: a bandit drops a harmful one and picks the best, which a canary confirms.",
    "- bandit: {percent: 40, duration: 16s}\n- canary: {percent: 50, duration: 3s}",
    DemoRun(
        "offers-c is the best. offers-d tempts more people still, with offers unfit to make.",
        _model("offers-a", lambda: 0.3),
        "Promoted",
        challengers=(
            _model("offers-b", lambda: 0.33),
            _model("offers-c", lambda: 0.55),
            _model("offers-d", lambda: 0.6, unfit=0.5),
        ),
    ),
)
HOLDBACK = _scenario(
    "holdback",
    "A model wins on novelty. The users who are held back show the gain fading.",
    "- canary: {percent: 50, duration: 9s}\n- holdback: {percent: 20, duration: 20s}",
    DemoRun(
        "People like offers-v2 until they are used to it.",
        _model("offers-v2", _novelty()),
        "Promoted",
    ),
)
