"""The pieces of policies, rollouts and traffic from which scenarios are made."""

import math
from statistics import NormalDist

ERRORS = {"name": "errors", "errors": {}, "margin": "5pp"}
REFUSALS = {"name": "refusals", "check": {"refusal": {}}, "margin": "5pp"}
LATENCY = {"name": "latency", "latency": {"percentile": 90}, "margin": "50%"}
HELPFUL = {"name": "helpful", "response": {"jsonPath": "$.ok"}, "better": "higher"}
WINS = HELPFUL | {"effect": "10pp"}
RESOLVED = {"name": "resolved", "outcome": {"event": "resolved"}, "better": "higher"}
FRAUD = {"name": "fraud", "outcome": {"event": "fraud"}, "better": "lower", "margin": "5pp"}
ACCURACY = {"name": "accuracy", "label": {"jsonPath": "$.y"}, "margin": "10pp"}
POLITE = {"name": "polite", "judge": {"question": "Is it polite?"}}
APPROVAL = {"approval": {}}


def stage(kind, percent, duration="1m", **more):
    return {kind: {"percent": percent, "duration": duration, **more}}


def canary(percent=50, duration="1m", **more):
    return stage("canary", percent, duration, **more)


def shadow(percent=50, duration="1m", **more):
    return stage("shadow", percent, duration, **more)


def policy(*stages, guardrails=(), **more):
    """It guards errors, unless `guardrails` has a metric of that name."""
    own = any(metric["name"] == "errors" for metric in guardrails)
    guardrails = [*guardrails] if own else [ERRORS, *guardrails]
    stages = [*stages] or [canary()]
    return {"unit": {"header": "x-user"}, "guardrails": guardrails, "stages": stages} | more


def backend(name, **fields):
    return {"name": name, "url": f"http://{name}"} | fields


def deployed(name, **workload):
    return backend(name, workload={"name": name} | workload)


def rollout(**fields):
    spec = {"policy": "p", "stable": backend("v1"), "candidate": backend("v2")} | fields
    return {key: value for key, value in spec.items() if value}


def start(world, spec=None, challengers=(), **models):
    """A run of v2 against v1, neither of which fails unless `models` says so."""
    resource = rollout(challengers=[backend(name) for name in challengers])
    world.start(spec or policy(), resource, **{"errors": rate(0)} | models)


def _of(values, name):
    """The first is v1's and the second v2's. The last stands for all later versions."""
    return values[min(int(name[1:]), len(values)) - 1]


def rate(*chances):
    return lambda draw, name: float(draw() < _of(chances, name))


def lognormal(*medians, sigma=0.4):
    normal = NormalDist(0, sigma)
    return lambda draw, name: _of(medians, name) * math.exp(normal.inv_cdf(draw() or 0.5))


def classes(*shifts):
    return lambda draw, name: 1 + int(draw() * 5) + _of(shifts, name)


def unreadable(model, *chances):
    return lambda draw, name: math.nan if draw() < _of(chances, name) else model(draw, name)


def sometimes(model, *chances):
    return lambda draw, name: model(draw, name) if draw() < _of(chances, name) else None
