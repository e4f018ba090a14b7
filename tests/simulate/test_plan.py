import copy
import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from benchmarks.statistics_scenarios import POLICY
from rampgate.cli.main import app
from rampgate.spec.compatibility import plan_for
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.rollout import RolloutSpec

TRAFFIC = "--requests-per-minute", 600
CLICKED = {"name": "clicked", "outcome": {"event": "click"}, "better": "higher", "baseline": 0.1}
SIMPLE = {
    "unit": {"header": "x-user"},
    "primary": CLICKED | {"effect": "2pp"},
    "stages": [{"canary": {"percent": 50}}],
}
SHIPPED = sorted((Path(__file__).parents[2] / "policies").glob("*.yaml"))


def test_a_fixed_test_of_10_to_12_percent_needs_3532_an_arm(command):
    fixed = command("plan", SIMPLE | {"method": "fixed"})
    assert (fixed.code, fixed.json["unitsPerArm"]) == (0, 3532)
    for method in ("fixed", "sequential"):
        assert "3,532" in command("plan", SIMPLE | {"method": method}, output="text").text


def test_a_faultless_guardrail_still_needs_units(command):
    errors = {"name": "errors", "errors": {}, "baseline": 0, "margin": "0.5pp"}
    assert command("plan", SIMPLE | {"guardrails": [errors]}).metric("errors")["units"] == 1686


def test_a_relative_amount_is_spelt_out(command):
    refusals = {"name": "refusals", "check": {"refusal": {}}, "baseline": "5%", "margin": "2%"}
    plan = command("plan", SIMPLE | {"guardrails": [refusals]})
    assert "2% of 5.0% is 0.1 pp" in plan.metric("refusals")["meaning"]
    assert plan.json["limitingMetric"] == "refusals"


@pytest.mark.parametrize("rate", [20, 600])
def test_its_time_is_that_of_the_simulated_runs(command, rate):
    spec, traffic = SIMPLE | {"method": "fixed"}, ("--requests-per-minute", rate)
    plan = command("plan", spec, *traffic).json
    runs = command("simulate", spec, *traffic, "--scenario", "good", "--runs", 15).json
    assert plan["seconds"] == pytest.approx(runs["scenarios"][0]["seconds"]["median"], rel=0.15)
    assert plan["stages"][0]["limitedBy"] == ["clicked"]


def test_a_stage_names_every_metric_that_it_waits_for(command):
    stages = [{"shadow": {"percent": 1, "duration": "1m"}}, {"canary": {"percent": 50}}]
    plan = command("plan", POLICY | {"stages": stages}, *TRAFFIC).json
    assert plan["stages"][0]["limitedBy"] == ["refusals", "errors", "latency"]


def test_a_hopeless_plan_is_told_what_would_work_and_that_does(command):
    small = (*TRAFFIC, "--units", 2000)
    plan = command("plan", POLICY, *small)
    assert (plan.code, plan.json["feasible"]) == (1, False)
    assert "errors" in plan.json["message"]
    mended = copy.deepcopy(POLICY)
    for line in plan.json["advice"]:
        metrics = [mended["primary"], *mended["guardrails"]]
        metric = next(metric for metric in metrics if line.startswith(metric["name"]))
        field, value = line.partition("What would work: ")[2].rstrip(".").split(",")[0].split(": ")
        metric |= {"latency": {"percentile": value}} if "latency" in field else {field: value}
    assert command("plan", mended, *small).json["advice"] == []
    good = "--scenario", "good", "--runs", 20
    before, after = (command("simulate", spec, *small, *good).json for spec in (POLICY, mended))
    assert before["scenarios"][0]["verdicts"]["promote"] < 0.2
    assert after["scenarios"][0]["verdicts"]["promote"] > 0.8


def test_too_few_units_are_refused_with_no_traffic_given(command):
    plan = command("plan", SIMPLE, "--units", 2000)
    assert plan.code == 1
    assert "effect: 5.2pp" in plan.json["advice"][0]


def test_a_deadline_that_is_too_near_is_named(command):
    plan = command("plan", SIMPLE | {"deadline": "2h"}, "--requests-per-minute", 30).json
    assert plan["feasible"] is False
    assert "a deadline of" in plan["advice"][0]


def test_rare_labels_take_longer(command):
    recall = {"name": "recall", "label": {"jsonPath": "$.y", "measure": "recall"}, "margin": "3pp"}
    spec = SIMPLE | {"primary": recall}
    every, rare = (command("plan", spec, *TRAFFIC, *c) for c in ([], ["--coverage", "recall=1%"]))
    assert "--coverage recall" in " ".join(every.json["assumed"])
    assert rare.json["seconds"] > 20 * every.json["seconds"]


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_policy_can_be_planned_and_simulated(command, path):
    spec = next(yaml.safe_load_all(path.read_text()))["spec"]
    assert command("plan", spec, *TRAFFIC, output="text").code == 0
    bad = command("simulate", spec, "--runs", 2, "--scenario", "bad", "--scenario", "aa").json
    assert bad["scenarios"][0]["verdicts"]["promote"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--baseline", "clicks=0.1"], "clicks is no metric here; choose from clicked, errors"),
        (["--baseline", "clicked=42"], "42 is no rate"),
        (["--baseline", "0.1"], "write METRIC=VALUE"),
    ],
)
def test_bad_flags_are_explained(command, flags, message):
    ran = command("plan", SIMPLE, *flags)
    assert ran.code == 2
    assert message in ran.text


def test_a_short_stage_is_not_blamed_for_the_time_that_its_metrics_take(command):
    errors = {"name": "errors", "errors": {}, "margin": "0.5pp"}
    spec = {"unit": SIMPLE["unit"], "guardrails": [errors, errors | {"name": "more"}]}
    stages = [{"canary": {"percent": 50, "duration": "1m"}}]
    plan = command("plan", spec | {"stages": stages}, "--requests-per-minute", 60).json
    assert "set by errors and more" in plan["message"]


@pytest.mark.parametrize("field", ["effect", "margin"])
@pytest.mark.parametrize(("percentile", "units"), [(99, 1500), (95, 500), (50, 400)])
def test_the_advice_for_a_fixed_latency_primary_works(command, field, percentile, units):
    primary = {"name": "ms", "latency": {"percentile": percentile}, field: "10%"}
    errors = {"name": "errors", "errors": {}, "margin": "5pp"}
    spec = SIMPLE | {"method": "fixed", "primary": primary, "guardrails": [errors]}
    small = (*TRAFFIC, "--units", units)
    short = command("plan", spec, *small).json
    assert short["feasible"] is False
    name, value = short["advice"][0].partition("What would work: ")[2].rstrip(".").split(": ")
    primary |= {"latency": {"percentile": value}} if "latency" in name else {name: value}
    assert command("plan", spec, *small).json["feasible"] is True


def test_a_margin_that_could_never_clear_is_named_by_every_command(command):
    thumbs = CLICKED | {"name": "thumbs", "baseline": "2.8%", "margin": "5pp"}
    spec = SIMPLE | {"guardrails": [thumbs]}
    for traffic in ((), TRAFFIC):
        plan = command("plan", spec, *traffic)
        assert (plan.code, plan.json["limitingMetric"]) == (1, "thumbs")
        assert "thumbs could not fail" in plan.json["message"]
        assert "below 1.4 pp" in plan.json["message"]
    runs = command("simulate", spec, "--scenario", "good", "--runs", 2).json
    assert runs["scenarios"][0]["verdicts"]["promote"] == 0
    for told in (runs, command("validate", spec).json):
        assert "thumbs could not fail" in told["warnings"][0]
    thumbs["margin"] = "1pp"
    assert "warnings" not in command("validate", spec).json
    assert command("plan", spec, *TRAFFIC).code == 0


def test_per_unit_is_planned_by_request_and_says_so(command):
    cost = {"name": "cost", "cost": {}, "margin": "20%", "per": "unit"}
    plan = command("plan", SIMPLE | {"protocol": "openai", "guardrails": [cost]}, *TRAFFIC).json
    assert plan["feasible"] is True
    assert "per: unit of cost" in " ".join(plan["notModelled"])


@pytest.mark.parametrize("mode", [None, "weights", "router"])
def test_a_policy_for_weights_has_the_plan_of_its_run(tmp_path, mode):
    path = tmp_path / "all.yaml"
    policy = yaml.safe_load(next(each for each in SHIPPED if "istio" in each.name).read_text())
    rollout = {
        "policy": policy["metadata"]["name"],
        "stable": {"name": "v1", "service": {"name": "v1", "port": 80}},
        "candidate": {"name": "v2", "service": {"name": "v2", "port": 80}},
        "traffic": {"httpRoute": {"name": "bot"}, "mode": mode or "weights"},
    }
    resource = policy | {"kind": "ModelRollout", "spec": rollout}
    path.write_text(yaml.safe_dump_all([policy, resource] if mode else [policy]))
    run_plan = plan_for(parse(PolicySpec, policy["spec"]), parse(RolloutSpec, rollout))
    valid, planned = (
        json.loads(CliRunner().invoke(app, [verb, "-f", str(path), "-o", "json"]).stdout)
        for verb in ("validate", "plan")
    )
    assert list(valid["policies"].values()) == [run_plan.hash]
    assert ("errors1" in [each["name"] for each in planned["metrics"]]) == (mode == "router")
