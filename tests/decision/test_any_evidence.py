"""What holds for every plan, whatever the traffic and the commands."""

import json

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rampgate.spec.state import Run
from tests.support.decisions import (
    ENDINGS,
    ERRORS,
    HELPFUL,
    LATENCY,
    REFUSALS,
    RESOLVED,
    SimulatedService,
    canary,
    decided,
    milliseconds,
    plan_of,
    rates,
    shadow,  # fmt: skip
)

COST = {"name": "cost", "response": {"jsonPath": "$.c"}, "better": "lower", "margin": "20%"}
PRIMARIES = [None, HELPFUL, HELPFUL | {"burnIn": "1m"}, RESOLVED, RESOLVED | {"effect": "20%"}]
STAGES = [
    [canary(50, "0")],
    [shadow(), {"approval": {}}, canary(10), canary(50), canary(100)],
    [canary(50), {"approval": {}}, canary(70), {"holdback": {"percent": 10, "duration": "1m"}}],
    [{"bandit": {"percent": 50, "duration": "1m"}}, canary(50)],
]


@st.composite
def plans(draw):
    primary = draw(st.sampled_from(PRIMARIES))
    stages = draw(st.sampled_from(STAGES if primary else STAGES[:-1]))
    guardrails = draw(st.lists(st.sampled_from([LATENCY, REFUSALS, COST]), unique_by=str))
    method = draw(st.sampled_from(["sequential", "fixed"])) if primary else "sequential"
    return plan_of(*stages, primary=primary, guardrails=[ERRORS, *guardrails], method=method)


def constant(value):
    return lambda service, arms, users: np.full(len(arms), value)


traffic = st.sampled_from([0, 1, 3, 300, 2500, 2500, 2500])
changes = st.sampled_from(
    [{}] * 8
    + [{"errors": rates(1)}, {"errors": rates(0, 0.03)}, {"refusals": constant(np.nan)}]
    + [{"cost": constant(value)} for value in (0, -1e25, 1e-300, np.inf)]
    + [
        {"helpful": rates(0, 1), "resolved": rates(0, 1)},
        {"helpful": rates(1), "resolved": rates(1)},
    ]
)
commands = st.sampled_from([{"paused": True}, {"veto": ""}] + [{"paused": False, "veto": None}] * 8)


@settings(derandomize=True, deadline=None, max_examples=60, phases=[Phase.generate])
@given(plans(), st.lists(st.tuples(traffic, changes, commands), min_size=10, max_size=16))
def test_every_look_keeps_the_promises(plan, steps):
    gain = rates(0.4, 0.6)
    service = SimulatedService(plan, users=8000, helpful=gain, resolved=gain, errors=rates(0))
    service.models |= {"latency": milliseconds(), "refusals": rates(0.01), "cost": milliseconds()}
    for requests, change, command in steps:
        service.models |= change
        service.command(approved=service.run.stage, **command)
        service.serve(service.visitors(requests))
        service.now += 60
        before, quiet = (
            service.run,
            decided(service.run, service.evidence, service.now, explained=False),
        )
        seen = service.look()

        assert (quiet.run, quiet.decision, quiet.reason) == (seen.run, seen.decision, seen.reason)
        json.dumps([[m.dump() for m in seen.metrics], seen.seconds_left], allow_nan=False)
        assert Run.model_validate(seen.run.dump()).dump() == seen.run.dump()
        assert seen.message.endswith(".")
        assert not any(word in seen.message for word in (" nan", " inf", ": .", "None"))
        assert seen.run.share >= before.share
        assert seen.run.limits.items() >= before.limits.items()
        assert not (seen.run.share and seen.run.measuring)
        if before.paused or before.veto is not None:
            assert (seen.run.stage, seen.run.share) == (before.stage, before.share)
            assert seen.decision in ("hold", "rollback")
        if seen.decision == "promote":
            assert seen.run.won
            assert all(m.difference <= m.margin * 1.001 for m in seen.metrics if m.margin)
        if seen.decision in ENDINGS and not (
            seen.decision == "promote" and seen.run.current.holdback
        ):
            break
