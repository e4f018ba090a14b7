"""Each golden file's path, and the function that makes its text."""

import json
import random
from functools import cache, partial
from inspect import isfunction
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.golden import driver
from tests.golden.parts import (
    ERRORS,
    LATENCY,
    REFUSALS,
    RESOLVED,
    WINS,
    backend,
    canary,
    lognormal,
    policy,
    rate,
    rollout,
)
from tests.golden.scenarios import holds, lifecycle, metrics, stages
from tests.golden.transcript import Transcript, rounded

HERE = Path(__file__).parent
STATUSES = HERE / "statuses"
UNIT_IDS = [f"user-{number}" for number in range(100)]
POLICIES = (
    "bandit", "cheaper-model", "drift", "gateway-istio", "gateway-traefik", "holdback",
    "late-labels", "prompt-change", "ranker", "shadow-only", "small-service",
)  # fmt: skip
SCENARIOS = {
    f"{module.__name__.rpartition('.')[2]}/{name}": function
    for module in (stages, metrics, holds, lifecycle)
    for name, function in vars(module).items()
    if isfunction(function) and function.__module__ == module.__name__ and name[0] != "_"
}
"""A scenario's name is its seed."""

_GAIN = RESOLVED | {"effect": "8pp", "baseline": 0.4}
_LOGGED = {
    "promote": policy(primary=_GAIN, guardrails=[LATENCY]),
    "rollback": policy(primary=_GAIN, guardrails=[REFUSALS]),
    "hold": policy(guardrails=[ERRORS | {"margin": "0.1pp"}]),
    "null-result": policy(primary=WINS),
    "fixed": policy(primary=_GAIN | {"effect": "2pp"}, method="fixed"),
}
_REFUSED = {
    "few-units": policy(expectedUnits=150),
    "small-share": policy(canary(5), expectedUnits=1000),
    "tight-margins": policy(
        primary=_GAIN | {"effect": "1pp"},
        guardrails=[ERRORS | {"margin": "0.1pp"}, LATENCY | {"latency": {"percentile": 99.9}}],
        expectedUnits=2000,
    ),
    "dead-end": policy(canary(0.1), canary(), expectedUnits=5000),
    "useless-stage": policy(canary(0.01), canary(0.02), canary(), expectedUnits=5000),
    "fixed": policy(primary=_GAIN, method="fixed", alpha=0.0001, power=0.999, expectedUnits=200),
}


@cache
def played(name):
    transcript = Transcript(name)
    SCENARIOS[name](transcript)
    return transcript


def expected_of(stored):
    return {"planHash": driver.plan_hash(stored), "routing": driver.routing(stored, UNIT_IDS)}


def _decisions(name):
    return "\n".join(played(name).lines) + "\n"


def _both_formats(*arguments):
    words = " ".join(word.name if isinstance(word, Path) else word for word in arguments)
    code, text = driver.run_cli(*arguments)
    lines = [f"$ rampgate {words} (exit {code})", *map(str.rstrip, text.splitlines())]
    code, text = driver.run_cli(*arguments, "-o", "json")
    lines.append(f"$ the same with -o json (exit {code})")
    if not text.startswith("{"):
        return "\n".join([*lines, text])
    for key, value in rounded(json.loads(text)).items():
        listed = isinstance(value, list) and value and isinstance(value[0], dict)
        for item in value if listed else [value]:
            lines.append(f"{key}{'[]' if listed else ''}: {json.dumps(item, separators=',:')}")
    return "\n".join(lines) + "\n\n"


def _shipped_policy(name):
    file = "-f", HERE.parents[1] / "policies" / f"{name}.yaml"
    return (
        _both_formats("validate", *file)
        + _both_formats("plan", *file, "--requests-per-minute", "600")
        + _both_formats("simulate", *file, "--runs", "2", "--seed", "7")
    )


def _resource_file(folder, name, spec, kind="RolloutPolicy"):
    head = {"apiVersion": "rampgate.dev/v1alpha1", "kind": kind}
    path = Path(folder, f"{name}.yaml")
    path.write_text(json.dumps(head | {"metadata": {"name": name}, "spec": spec}))
    return path


def _refused_policies():
    with TemporaryDirectory() as folder:
        files = [_resource_file(folder, name, spec) for name, spec in _REFUSED.items()]
        texts = [_both_formats(v, "-f", file) for file in files for v in ("validate", "plan")]
        spec = rollout(policy="few-units", challengers=[backend("v3")])
        paired = "-f", files[0], "-f", _resource_file(folder, "bot", spec, "ModelRollout")
        return "".join([*texts, _both_formats("validate", *paired)])


def _log():
    draw = random.Random("log").random
    columns = {
        "resolved": rate(0.3, 0.42),
        "helpful": rate(0.5),
        "errors": rate(0.01),
        "refusals": rate(0.02, 0.15),
        "latency": lognormal(100),
    }
    rows = [",".join(["user", "time", "arm", *columns])]
    for row in range(3000):
        user = int(draw() * 4000)
        arm = f"v{1 + user % 2}"
        values = (f"{model(draw, arm):g}" for model in columns.values())
        rows.append(",".join([f"u{user}", str(1_800_000_000 + 400 * row), arm, *values]))
    return "\n".join(rows)


def _analysis(name):
    with TemporaryDirectory() as folder:
        log = Path(folder, "log.csv")
        log.write_text(_log())
        command = "analyze", "-f", _resource_file(folder, name, _LOGGED[name]), log
        arms = "--arm", "arm", "--control", "v1", "--candidate", "v2"
        more = ("--split", "2:1") if name == "hold" else ()
        by_user = _both_formats(*command, *arms, "--unit", "user", "--time", "time")
        return by_user + _both_formats(*command, *arms, *more)


GOLDEN = {
    **{f"decisions/{name}.txt": partial(_decisions, name) for name in SCENARIOS},
    **{f"cli/{name}.txt": partial(_shipped_policy, name) for name in POLICIES},
    **{f"cli/analyze-{name}.txt": partial(_analysis, name) for name in _LOGGED},
    "cli/refused.txt": _refused_policies,
}
