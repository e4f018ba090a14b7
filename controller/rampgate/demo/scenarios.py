"""The scenarios that `rampgate demo` can show: a policy, made-up models, and how users react."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from rampgate.spec.status import Phase

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class FakeModel:
    name: str
    respond: Callable[[Json, Random], Json]
    """From the request's body to the response's."""
    milliseconds: float = 30
    """Its median time to answer."""


@dataclass(frozen=True, slots=True)
class UserExchange:
    """One user's request and what came back, as the application sees it."""

    user: str
    request_id: str
    request: Json
    response: Json


@dataclass(frozen=True, slots=True)
class DemoRun:
    description: str
    candidate: FakeModel
    expected: Phase
    """The phase in which it should end."""
    challengers: tuple[FakeModel, ...] = ()


@dataclass(frozen=True, slots=True)
class DemoScenario:
    name: str
    summary: str
    policy: str
    """The policy's spec, as YAML."""
    stable: FakeModel
    runs: tuple[DemoRun, ...]
    path: str
    request: Callable[[Random], Json]
    outcomes: Callable[[UserExchange, Random], list[Json]] = lambda exchange, random: []
    """What the application posts after an exchange."""
    served_note: str = ""
    """What the count of a candidate's users leaves out."""


# Three new prompts for a support bot, of which only the last is an improvement.

_SUPPORT_POLICY = """
hypothesis: The new prompt resolves more conversations, with no more refusals or refunds.
unit: {header: x-user-id}
protocol: openai
primary:
  name: resolved
  outcome: {event: resolved, window: 1s}
  better: higher
  baseline: 0.42
  effect: 10pp
guardrails:
- {name: errors, errors: {}, margin: 2pp}
- {name: refusals, check: {refusal: {}}, margin: 3pp}
- {name: refunds, outcome: {event: refund, window: 7s}, better: lower, margin: 4pp}
stages:
- shadow: {percent: 25, duration: 4s}
- canary: {percent: 5, duration: 2s}
- canary: {percent: 25, duration: 3s}
- canary: {percent: 50, duration: 3s}
interval: 500ms
deadline: 10m
"""
_QUESTIONS = ("Where is my order?", "I was charged twice.", "How do I change my address?")
_REFUSAL = "I'm sorry, but I can't help with that request."
_REFUND = "That should not have happened, so I have refunded your order."
_FIX = "Open Orders, choose the order and press Manage. That settles it."
_VAGUE = "Our help pages may have something on this."


def _prompt(name: str, refuses: float, refunds: float, fixes: float) -> FakeModel:
    weights = (refuses, refunds, fixes, 1 - refuses - refunds - fixes)

    def respond(request: Json, random: Random) -> Json:
        [text] = random.choices((_REFUSAL, _REFUND, _FIX, _VAGUE), weights)
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return {"object": "chat.completion", "model": name, "choices": [choice]}

    return FakeModel(name, respond)


def _support_request(random: Random) -> Json:
    return {"model": "bot", "messages": [{"role": "user", "content": random.choice(_QUESTIONS)}]}


def _support_outcomes(exchange: UserExchange, random: Random) -> list[Json]:
    text = exchange.response["choices"][0]["message"]["content"]
    events = {_REFUND: ("resolved", "refund"), _FIX: ("resolved",)}.get(text, ())
    return [{"unit": exchange.user, "event": event} for event in events]


_SUPPORT_BOT = DemoScenario(
    name="support-bot",
    summary="Three prompts: one stopped in shadow, one rolled back by a guardrail, one promoted.",
    policy=_SUPPORT_POLICY,
    stable=_prompt("prompt-v1", refuses=0.02, refunds=0.04, fixes=0.38),
    runs=(
        DemoRun(
            "prompt-v2 is over-cautious. It answers 200 OK, but refuses far more often.",
            _prompt("prompt-v2", refuses=0.2, refunds=0.04, fixes=0.3),
            "RolledBack",
        ),
        DemoRun(
            "prompt-v3 resolves more conversations, by giving refunds. Shadow cannot see that.",
            _prompt("prompt-v3", refuses=0.01, refunds=0.3, fixes=0.38),
            "RolledBack",
        ),
        DemoRun(
            "prompt-v4 really is better.",
            _prompt("prompt-v4", refuses=0.01, refunds=0.03, fixes=0.6),
            "Promoted",
        ),
    ),
    path="/v1/chat/completions",
    request=_support_request,
    outcomes=_support_outcomes,
)


# Two new search rankers, screened by interleaving.

_SEARCH_POLICY = """
hypothesis: The new ranker puts what people want nearer the top.
unit: {header: x-user-id}
primary:
  {name: found, outcome: {event: found, window: 1s}, better: higher, baseline: 0.6, effect: 10pp}
guardrails:
- {name: errors, errors: {}, margin: 2pp}
stages:
- interleave: {percent: 30, jsonPath: $.items, window: 1s, wait: 500ms, duration: 6s}
- canary: {percent: 50, duration: 3s}
interval: 500ms
deadline: 10m
"""
_CATALOGUE = 30
_SHOWN = 6


def _relevance(query: int, item: int) -> float:
    return Random(query * _CATALOGUE + item).random() ** 4


def _ranker(name: str, noise: float) -> FakeModel:
    def respond(request: Json, random: Random) -> Json:
        def guess(item: int) -> float:
            return random.gauss(_relevance(request["query"], item), noise)

        return {"items": sorted(range(_CATALOGUE), key=guess, reverse=True)[:_SHOWN]}

    return FakeModel(name, respond)


def _search_outcomes(exchange: UserExchange, random: Random) -> list[Json]:
    """People look less the further down an item is, and take the first that they want."""
    for position, item in enumerate(exchange.response["items"], 1):
        if random.random() < _relevance(exchange.request["query"], item) / position:
            click = {"event": "click", "request": exchange.request_id, "item": item}
            return [{"unit": exchange.user} | event for event in (click, {"event": "found"})]
    return []


_INTERLEAVE = DemoScenario(
    name="interleave",
    summary="Two rankers: merged lists stop one within seconds, and send the other to a canary.",
    policy=_SEARCH_POLICY,
    stable=_ranker("ranker-v1", noise=0.6),
    runs=(
        DemoRun(
            "ranker-v2 is little better than chance.", _ranker("ranker-v2", noise=5), "Stopped"
        ),
        DemoRun("ranker-v3 knows what people want.", _ranker("ranker-v3", noise=0.05), "Promoted"),
    ),
    path="/search",
    request=lambda random: {"query": random.randrange(200)},
    outcomes=_search_outcomes,
    served_note=", besides merged lists",
)


# Models that choose an offer: a bandit among four, and a holdback that sees a gain fade.

_OFFERS_POLICY = """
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


def _offer_model(name: str, appeal: Callable[[], float], unfit: float = 0.0) -> FakeModel:
    def respond(request: Json, random: Random) -> Json:
        return {"appeal": appeal(), "unfit": random.random() < unfit}

    return FakeModel(name, respond, milliseconds=10)


def _novelty() -> Callable[[], float]:
    answers = itertools.count()
    return lambda: 0.55 if next(answers) < _NOVEL_FOR else 0.3


def _offer_outcomes(exchange: UserExchange, random: Random) -> list[Json]:
    taken = random.random() < exchange.response["appeal"]
    return [{"unit": exchange.user, "event": "taken"}] if taken else []


def _offers_scenario(name: str, summary: str, stages: str, run: DemoRun) -> DemoScenario:
    return DemoScenario(
        name=name,
        summary=summary,
        policy=_OFFERS_POLICY + stages,
        stable=_offer_model("offers-v1", lambda: 0.3),
        runs=(run,),
        path="/offer",
        request=lambda random: {"basket": random.randrange(1, 200)},
        outcomes=_offer_outcomes,
    )


_BANDIT = _offers_scenario(
    "bandit",
    "Four models: a bandit drops a harmful one and picks the best, which a canary confirms.",
    "- bandit: {percent: 40, duration: 16s}\n- canary: {percent: 50, duration: 3s}",
    DemoRun(
        "offers-c is the best. offers-d tempts more people still, with offers unfit to make.",
        _offer_model("offers-a", lambda: 0.3),
        "Promoted",
        challengers=(
            _offer_model("offers-b", lambda: 0.33),
            _offer_model("offers-c", lambda: 0.55),
            _offer_model("offers-d", lambda: 0.6, unfit=0.5),
        ),
    ),
)
_HOLDBACK = _offers_scenario(
    "holdback",
    "A model wins on novelty. The users who are held back show the gain fading.",
    "- canary: {percent: 50, duration: 9s}\n- holdback: {percent: 20, duration: 20s}",
    DemoRun(
        "People like offers-v2 until they are used to it.",
        _offer_model("offers-v2", _novelty()),
        "Promoted",
    ),
)


# Two retrained credit models, compared in shadow by their predictions alone.

_CREDIT_POLICY = """
hypothesis: Retraining has not moved the decisions or the scores.
unit: {header: x-user-id}
guardrails:
- {name: decisions, drift: {jsonPath: $.decision}, margin: 8pp}
- {name: scores, drift: {jsonPath: $.score, of: numbers}, margin: 10pp}
stages:
- shadow: {percent: 100, duration: 8s}
interval: 500ms
deadline: 10m
"""


def _credit_model(name: str, income_scale: float) -> FakeModel:
    def respond(request: Json, random: Random) -> Json:
        income = request["income"] * income_scale * random.lognormvariate(0, 0.02)
        score = income / (income + 40_000)
        decision = "approve" if score > 0.55 else "refer" if score > 0.4 else "decline"
        return {"decision": decision, "score": score}

    return FakeModel(name, respond, milliseconds=10)


_DRIFT = DemoScenario(
    name="drift",
    summary="Two retrained models in shadow, with no labels: one has drifted, and one has not.",
    policy=_CREDIT_POLICY,
    stable=_credit_model("credit-v1", 1),
    runs=(
        DemoRun(
            "credit-v2 reads incomes at half their size.",
            _credit_model("credit-v2", 0.5),
            "RolledBack",
        ),
        DemoRun(
            "credit-v3 has that mended. This plan only shadows.",
            _credit_model("credit-v3", 1),
            "Stopped",
        ),
    ),
    path="/predict",
    request=lambda random: {"income": round(random.lognormvariate(10.6, 0.6))},
)

SCENARIOS = {each.name: each for each in (_SUPPORT_BOT, _INTERLEAVE, _BANDIT, _HOLDBACK, _DRIFT)}
