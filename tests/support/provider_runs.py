"""Runs that are judged from Prometheus."""

from rampgate.spec.backend import Backend, Service
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import Run, Version


def counters(name="requests_total", margin="5pp"):
    selectors = {
        "events": name + '{service="{{service}}",code=~"5.."}',
        "total": name + '{service="{{service}}"}',
    }
    return {"name": "errors", "prometheus": selectors, "better": "lower", "margin": margin}


def threshold(query):
    return {"name": "load", "prometheus": {"query": query, "max": 1}}


def version(name, service):
    return Version(backend=Backend(name=name, service=Service(name=service)), identity=name)


def new_run(policy, now, candidate="v2"):
    return Run(
        id="run",
        salt="salt",
        plan=parse(PolicySpec, {"unit": {"request": {}}} | policy),
        control=version("v1", "bot-v1"),
        candidate=version(candidate, "bot-v2"),
        by_weights=True,
        started_at=now,
    )


def run_of(metric, now, candidate="v2"):
    """One that has just entered its only stage, at 50%."""
    policy = {"guardrails": [metric], "stages": [{"canary": {"percent": 50}}]}
    return new_run(policy, now, candidate).replace(entered_at=now, share=0.5)
