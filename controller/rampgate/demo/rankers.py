"""Two new search rankers, screened by interleaving."""

from random import Random

from rampgate.demo.script import DemoRun, DemoScenario, FakeModel, Json, UserExchange

_POLICY = """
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
    def answer(request: Json, random: Random) -> Json:
        def guess(item: int) -> float:
            return random.gauss(_relevance(request["query"], item), noise)

        return {"items": sorted(range(_CATALOGUE), key=guess, reverse=True)[:_SHOWN]}

    return FakeModel(name, answer)


def _react(visit: UserExchange, random: Random) -> list[Json]:
    """People look less the further down an item is, and take the first that they want."""
    for position, item in enumerate(visit.answer["items"], 1):
        if random.random() < _relevance(visit.question["query"], item) / position:
            click = {"event": "click", "request": visit.request_id, "item": item}
            return [{"unit": visit.user} | event for event in (click, {"event": "found"})]
    return []


SCENARIO = DemoScenario(
    name="interleave",
    summary="Two rankers: merged lists stop one within seconds, and send the other to a canary.",
    policy=_POLICY,
    stable=_ranker("ranker-v1", noise=0.6),
    acts=(
        DemoRun(
            "ranker-v2 is little better than chance.", _ranker("ranker-v2", noise=5), "Stopped"
        ),
        DemoRun("ranker-v3 knows what people want.", _ranker("ranker-v3", noise=0.05), "Promoted"),
    ),
    path="/search",
    ask=lambda random: {"query": random.randrange(200)},
    react=_react,
)
