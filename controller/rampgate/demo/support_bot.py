"""Three new prompts for a support bot, of which only the last is an improvement."""

from random import Random

from rampgate.demo.script import DemoRun, DemoScenario, FakeModel, Json, UserExchange

_POLICY = """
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

    def answer(request: Json, random: Random) -> Json:
        [text] = random.choices((_REFUSAL, _REFUND, _FIX, _VAGUE), weights)
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return {"object": "chat.completion", "model": name, "choices": [choice]}

    return FakeModel(name, answer)


def _ask(random: Random) -> Json:
    return {"model": "bot", "messages": [{"role": "user", "content": random.choice(_QUESTIONS)}]}


def _react(visit: UserExchange, random: Random) -> list[Json]:
    text = visit.answer["choices"][0]["message"]["content"]
    events = {_REFUND: ("resolved", "refund"), _FIX: ("resolved",)}.get(text, ())
    return [{"unit": visit.user, "event": event} for event in events]


SCENARIO = DemoScenario(
    name="support-bot",
    summary="Three prompts: one stopped in shadow, one rolled back by a guardrail, one promoted.",
    policy=_POLICY,
    stable=_prompt("prompt-v1", refuses=0.02, refunds=0.04, fixes=0.38),
    acts=(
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
    ask=_ask,
    react=_react,
)
