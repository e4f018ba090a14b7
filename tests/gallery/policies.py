"""The table of policies: the default one and those in policies/, made quick to run."""

from functools import cache
from pathlib import Path

import yaml

from rampgate.spec.policy import PolicySpec
from tests.gallery.faults import LATENCY_MARGIN
from tests.gallery.protocols import PROTOCOLS

SHIPPED = Path(__file__).parents[2] / "policies"
DEFAULT = {
    "unit": {"header": "x-user-id"},
    "stages": [{"canary": {"percent": 10}}, {"canary": {"percent": 50}}],
}

POLICIES = {
    "default": tuple(PROTOCOLS),
    "small-service": ("chat-stream",),
    "shadow-only": ("json",),
    "cheaper-model": ("messages-stream",),
    "late-labels": ("kserve-v1",),
    "holdback": ("json-lines",),
    "ranker": ("json",),
    "bandit": ("responses",),
    "prompt-change": ("chat",),
    "drift": ("json",),
}
"""With the protocols that each is tried on. Gateway policies have no router."""


@cache
def plan_of(policy, protocol):
    """Labels, interleaving and the bandit need the store, so they are left out. That only takes
    obstacles out of a broken candidate's way."""
    spec = DEFAULT
    if policy != "default":
        spec = yaml.safe_load((SHIPPED / f"{policy}.yaml").read_text())["spec"]
        if "label" in spec.get("primary", {}):
            del spec["primary"]
        spec["guardrails"] = [_steady(each) for each in spec["guardrails"] if "label" not in each]
        names = {each["name"] for each in spec["guardrails"]}
        spec["stages"] = [
            {kind: _shortened(step, names)}
            for stage in spec["stages"]
            for kind, step in stage.items()
            if kind not in ("interleave", "bandit")
        ]
    plan = PolicySpec.model_validate(spec | {"protocol": PROTOCOLS[protocol].protocol})
    return plan.with_implied_guardrail()


def _steady(guardrail):
    """A relative margin on a latency of a millisecond would measure the machine."""
    return (
        guardrail | {"margin": f"{LATENCY_MARGIN * 1000:g}ms"}
        if "latency" in guardrail
        else guardrail
    )


def _shortened(step, metrics):
    step = {name: value for name, value in step.items() if name != "warmup"}
    if "duration" in step:
        step["duration"] = "1m"
    if "require" in step:
        step["require"] = [name for name in step["require"] if name in metrics]
    return step


def guards_of(plan):
    """The sources of the guardrails that act, and the names of their checks."""
    guards = set()
    for metric in plan.guardrails:
        if not metric.only_warns:
            written = metric.dump()
            guards |= {*written, *written.get("check", ())}
    return guards
