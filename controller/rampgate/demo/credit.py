"""Two retrained credit models, compared in shadow by their predictions alone."""

from random import Random

from rampgate.demo.script import DemoRun, DemoScenario, FakeModel, Json

_POLICY = """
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


def _model(name: str, income_scale: float) -> FakeModel:
    def answer(request: Json, random: Random) -> Json:
        income = request["income"] * income_scale * random.lognormvariate(0, 0.02)
        score = income / (income + 40_000)
        decision = "approve" if score > 0.55 else "refer" if score > 0.4 else "decline"
        return {"decision": decision, "score": score}

    return FakeModel(name, answer, milliseconds=10)


SCENARIO = DemoScenario(
    name="drift",
    summary="Two retrained models in shadow, with no labels: one has drifted, and one has not.",
    policy=_POLICY,
    stable=_model("credit-v1", 1),
    acts=(
        DemoRun(
            "credit-v2 reads incomes at half their size.", _model("credit-v2", 0.5), "RolledBack"
        ),
        DemoRun(
            "credit-v3 has that mended. This plan only shadows.", _model("credit-v3", 1), "Stopped"
        ),
    ),
    path="/predict",
    ask=lambda random: {"income": round(random.lognormvariate(10.6, 0.6))},
)
