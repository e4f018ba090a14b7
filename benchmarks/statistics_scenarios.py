"""The plan, the two traffic shapes and the scenarios that the statistics benchmark runs."""

from dataclasses import dataclass, replace

from rampgate.simulate.assumptions import BaselineOptions, assumptions_of
from rampgate.simulate.scenarios import HeavyCaller, Scenario, ServiceModel
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CANDIDATE, CONTROL

LOOK_SECONDS = 30

USUAL = TrafficModel(600, 100_000)
OTHER = TrafficModel(900, 250_000, spread=1.6, burst=5, correlation=0.15, swing=0.5, period=4200)
"""Fixed before any rule was tuned, and never used for tuning: fewer, longer and more alike
bursts, from more unequal users, in a volume that swings by half."""

RAMP = [{"canary": {"percent": percent, "duration": "15m"}} for percent in (1, 5, 25, 50)]
SHADOW = {"shadow": {"percent": 10, "duration": "15m"}}
RESOLVED = {"name": "resolved", "response": {"jsonPath": "$.ok"}, "better": "higher"}
POLICY = {
    "unit": {"header": "x-user"},
    "primary": RESOLVED | {"baseline": 0.42, "effect": "3pp"},
    "guardrails": [
        {"name": "refusals", "check": {"refusal": {}}, "baseline": 0.05, "margin": "2pp"},
        {"name": "errors", "errors": {}, "baseline": 0.001, "margin": "0.5pp"},
        {"name": "latency", "latency": {"percentile": 95}, "baseline": "1s", "margin": "15%"},
    ],
    "stages": RAMP,
    "deadline": "180m",
}
WITH_SHADOW = POLICY | {"stages": [SHADOW, *RAMP], "deadline": "195m"}
SHADOW_ALONE = POLICY | {"stages": [SHADOW]}
ONE_REQUEST = {
    "unit": {"request": {}},
    "primary": RESOLVED | {"baseline": 0.10, "effect": "2pp"},
    "stages": [{"canary": {"percent": 50}}],
    "deadline": "180m",
}
FIXED_UNITS = 3532
# So that no verdict can come before the alarm does.
LONG_AT_HALF = {
    "unit": POLICY["unit"],
    "guardrails": POLICY["guardrails"][1:2],
    "stages": [*RAMP[:3], {"canary": {"percent": 50, "duration": "100m"}}],
    "deadline": "146m",
}

GOOD = {"resolved": 0.045}
INCIDENT = (20 * 60, 40 * 60)


@dataclass(frozen=True)
class Row:
    scenario: Scenario
    policy: dict

    def service(self, traffic):
        assumptions = assumptions_of(parse(PolicySpec, self.policy), BaselineOptions())
        if "request" in self.policy["unit"]:
            traffic = replace(traffic, units=None)
        return ServiceModel(assumptions, traffic, self.scenario)


def row(name, changes, policy=POLICY, every=LOOK_SECONDS, **conditions):
    return name, Row(Scenario(name, changes=changes, look_every=every, **conditions), policy)


HARMS = {
    "refusals doubled": {"resolved": 0.08, "refusals": 0.05},
    "errors 2%": GOOD | {"errors": 0.019},
    "latency 1.4x": GOOD | {"latency": 400},
}
SCRIPT = HeavyCaller(CANDIDATE, 300, failing=1, at_fault=True)
SMALL_SCRIPT = replace(SCRIPT, requests_per_minute=20)
CUSTOMER = HeavyCaller(CANDIDATE, 300)
LEVELS = {"up": 1.5, "down": 0.6}
LEVEL_MOVES_AT = 35 * 60


def moving_latency(direction, factor):
    """A candidate at 1.4x seldom lasts until the level moves, so there it moves at once."""
    late, at_once = (LEVEL_MOVES_AT, factor), (0, factor)
    yield row(f"latency {direction}, good", GOOD, latency_moves=late)
    yield row(f"latency {direction}, at the margin", GOOD | {"latency": 150}, latency_moves=late)
    yield row(f"latency {direction}, 1.4x", HARMS["latency 1.4x"], latency_moves=at_once)


ROWS = dict(
    [
        row("A/A", {}),
        row("A/A, trend", {}, trend=True),
        row("good", GOOD),
        row("good, incident", GOOD, incident=INCIDENT),
        row("gain equal to the effect", {"resolved": 0.03}),
        *(row(name, changes) for name, changes in HARMS.items()),
        row("errors 0.9%", GOOD | {"errors": 0.008}),
        row("errors 20%", GOOD | {"errors": 0.199}),
        row("at the margin", GOOD | {"refusals": 0.02}),
        row("at the margin, few users", GOOD | {"errors": 0.005}, concentrated=True),
        # Here 30 s is 300 new users, so a test overshoots by much. A live run looks every 5 s.
        row("one request, A/A", {}, ONE_REQUEST, every=5),
        row("one request, at the effect", {"resolved": 0.02}, ONE_REQUEST, every=5),
        row("one request, A/A, 30 s looks", {}, ONE_REQUEST),
        row("one request, at the effect, 30 s looks", {"resolved": 0.02}, ONE_REQUEST),
        row("shadow alone, errors 2%", HARMS["errors 2%"], SHADOW_ALONE),
        row("units lost", {}, LONG_AT_HALF, lost=0.1),
        row("shadow, good", GOOD, WITH_SHADOW),
        *(row(f"shadow, {name}", changes, WITH_SHADOW) for name, changes in HARMS.items()),
        row("abandoned 10% in both", GOOD, abandoned=(0.1, 0.1)),
        row("abandoned 15% against 10%", GOOD, abandoned=(0.1, 0.15)),
        row("hangs", GOOD, abandoned=(0.1, 1)),
        row("script in the candidate, good", GOOD, heavy_caller=SCRIPT),
        row("script in the control, good", GOOD, heavy_caller=replace(SCRIPT, arm=CONTROL)),
        row(
            "script in the control, errors 2%",
            HARMS["errors 2%"],
            heavy_caller=replace(SCRIPT, arm=CONTROL),
        ),
        row("small script in the candidate, good", GOOD, heavy_caller=SMALL_SCRIPT),
        row("large customer failed", GOOD, heavy_caller=replace(CUSTOMER, failing=0.2)),
        *(each for level in LEVELS.items() for each in moving_latency(*level)),
        row(
            "latency down, 1.4x, large customer",
            HARMS["latency 1.4x"],
            latency_moves=(0, LEVELS["down"]),
            heavy_caller=replace(CUSTOMER, arm=CONTROL),
        ),
    ]
)
