"""Policies and rollouts as people write them."""

import copy
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rampgate.errors import UserError
from rampgate.lifecycle.admission import problems_in
from rampgate.spec.backend import Backend
from rampgate.spec.load import parse, read_policy, read_resources
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import format_duration, parse_amount, parse_duration
from rampgate.spec.rollout import RolloutSpec

POLICIES = Path(__file__).parents[2] / "policies"
TEXT = (POLICIES / "prompt-change.yaml").read_text()
POLICY = yaml.safe_load(TEXT)["spec"]
ROLLOUT = {
    "policy": "p",
    "stable": {"name": "v1", "url": "http://one"},
    "candidate": {"name": "v2", "url": "http://two"},
}


def changed(spec, path, value):
    spec = place = copy.deepcopy(spec)
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in steps:
        place = place[step]
    if value is None:
        del place[last]
    else:
        place[last] = value
    return spec


def refusal(model, spec):
    with pytest.raises(UserError) as error:
        parse(model, spec, "spec")
    return str(error.value)


def saved(tmp_path, content):
    path = tmp_path / "policy.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("path", sorted(POLICIES.glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_policy_can_run(path):
    resources = read_resources(path)
    assert resources.policies
    assert problems_in(resources) == []


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("guardrials", [], "spec.guardrials: is no field; did you mean guardrails?"),
        ("guardrails.1.latency.percentil", 9, "latency.percentil: is no field; did you mean perc"),
        ("expected_units", 10, "did you mean expectedUnits?"),
        ("unit", None, "spec.unit: is needed"),
        ("unit.cookie", "id", "spec.unit: has header and cookie; keep only one"),
        ("unit", {"jsonPath": "user"}, "spec.unit.jsonPath: 'user' is no JSONPath"),
        ("primary.better", None, "spec.primary.better: is needed"),
        ("primary.margin", "1pp", "spec.primary: give one of effect"),
        ("primary.baseline", 42, "spec.primary.baseline: 42 is no rate; write one like 0.42"),
        ("primary.outcome.window", 30, "spec.primary.outcome.window: '30' is no duration"),
        ("guardrails.0.margin", "0pp", "spec.guardrails[0].margin: must be above zero"),
        ("guardrails.0.margin", 2, "spec.guardrails[0].margin: 2 is 100 points or more"),
        ("guardrails.0.margin", "0,5pp", "with a decimal point"),
        ("guardrails.0.margin", float("nan"), "spec.guardrails[0].margin: 'nan' is no amount"),
        ("guardrails.0.margin", None, "spec.guardrails[0].margin: is needed"),
        ("guardrails.1.margin", "2pp", "spec.guardrails[1].margin: pp is for rates"),
        ("guardrails.1.name", "errors", "spec.guardrails[1].name: errors is used twice"),
        ("guardrails.2.check", {"matches": {"pattern": "("}}, "is no regular expression"),
        ("stages.2.canary.percent", 1, "spec.stages[2].canary.percent: canary shares must rise"),
        ("stages.2", {"shadow": {}}, "spec.stages[2]: shadow must come before canary"),
        ("stages.5", {"approval": None}, "write {} for one that has no settings"),
        ("stages", [{"canary": {"percent": 100}}], "needs a canary stage at or below 50"),
        ("stages.0.shadow.require", ["resolved"], "this stage cannot settle resolved"),
        ("stages.1.canary.require", ["nope"], "nope is no metric; choose from resolved, errors"),
        ("deadline", "1h", "spec.deadline: must outlast the stages' durations"),
        ("primary.outcome.window", "8d", "spec.deadline: must outlast the outcome window"),
        ("interval", "10ms", "spec.interval: must be at least 100ms"),
    ],
)
def test_a_mistake_in_a_policy_is_named_once_with_its_fix(path, value, expected):
    message = refusal(PolicySpec, changed(POLICY, path, value))
    assert expected in message
    assert "\n" not in message


def test_a_metric_that_nothing_can_produce_is_refused():
    spec = POLICY | {"protocol": "json", "guardrails": [{"name": "c", "cost": {}, "margin": "5%"}]}
    assert "spec.guardrails[0].cost: cannot be read from protocol json" in refusal(PolicySpec, spec)


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("candidate.name", "v1", "spec.candidate.name: v1 names another backend"),
        ("candidate.url", "two:8000", "spec.candidate.url: must be an address like"),
        ("candidate.url", "http://two:port", "spec.candidate.url: "),
        ("candidate.url", "https://me:hunter2@two", "spec.candidate.url: holds credentials"),
        ("candidate.service", {"name": "two"}, "spec.candidate: has service and url"),
        ("candidate.headers", {"Authorization": "hunter2"}, "write {env: NAME}"),
        ("candidate.headers", {"x-a": "b\r\nx-c: d"}, "spec.candidate.headers.x-a: has a form"),
        ("candidate.headers", {"x-a": {"evn": "B"}}, "did you mean env?"),
        ("candidate.headers", {"content-length": "1"}, "is set by the router"),
        ("workloadRef", {"name": "bot"}, "spec.stable: comes from the template in workloadRef"),
        ("replicas", 2, "spec.replicas: is only for a rollout with workloadRef"),
        ("port", "grpc", "spec.port: grpc is not among router.ports"),
        ("backend", {"headers": {"x-api-key": "hunter2"}}, "spec.backend.headers.x-api-key: a "),
    ],
)
def test_a_mistake_in_a_rollout_is_named_without_echoing_a_secret(path, value, expected):
    message = refusal(RolloutSpec, changed(ROLLOUT, path, value))
    assert expected in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"---\n{TEXT}---\napiVersion: v1\nkind: Service\nmetadata: {{name: other}}\n---\n",
        TEXT.replace("percent: 50", "percent: 50.0").replace("duration: 1h", "duration: 60m"),
        TEXT.replace("percent: 25", "percent: 25%").replace("0.5pp", "0.5 pp"),
        TEXT.replace("  unit:", "  alpha: 0.05\n  unit:"),
    ],
    ids=["crlf", "bom", "utf-16", "other-objects", "same-numbers", "spaces", "default-spelt-out"],
)
def test_the_same_plan_however_it_is_saved_has_the_same_hash(tmp_path, content):
    assert read_policy(saved(tmp_path, content)).hash == parse(PolicySpec, POLICY).hash


def test_any_change_of_the_plan_changes_its_hash():
    edited = changed(POLICY, "guardrails.2.margin", "2.1pp")
    assert parse(PolicySpec, edited).hash != parse(PolicySpec, POLICY).hash


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (TEXT + "  deadline: 9d\n", "deadline is given twice"),
        (TEXT.replace("  unit:", "\tunit:"), "indent with spaces"),
        (TEXT.replace("new prompt", "n\xe9w").encode("latin-1"), "save it as UTF-8"),
        (TEXT.replace("RolloutPolicy", "Policy"), "ClusterRolloutPolicy or ModelRollout"),
        (TEXT.replace("deadline: 7d", "deadline: 10:30"), "'10:30' is no duration"),
        (TEXT.replace("kind: ", "kind:\N{NO-BREAK SPACE}"), "no-break spaces"),
        ("", "holds no RolloutPolicy"),
        ("just words", "is no resource"),
        ("[" * 100_000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (
            "a0: &a0 [1, 2]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "holds more than 200,000 values",
        ),
        ("#" * 3_000_000, "larger than the limit"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else None,
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, content, expected):
    with pytest.raises(UserError, match=expected):
        read_resources(saved(tmp_path, content))


def test_a_policy_with_no_errors_guardrail_gets_one_at_one_point():
    plan = parse(PolicySpec, changed(POLICY, "guardrails.0", None)).with_implied_guardrail()
    assert [(m.name, str(m.margin)) for m in plan.metrics if m.errors] == [("errors", "1pp")]


def test_a_backend_is_the_same_version_whatever_its_headers_timeout_and_prices():
    def identity(**fields):
        return parse(Backend, ROLLOUT["stable"] | fields).identity()

    assert identity(headers={"x-a": "b"}, timeout="1s", prices={"input": 1}) == identity()
    assert identity(body={"temperature": 1.0}) == identity(body={"temperature": 1})
    others = [
        {"name": "x"},
        {"url": "http://x"},
        {"path": "/x"},
        {"body": {}},
        {"systemPrompt": ""},
    ]
    assert len({identity(), *(identity(**fields) for fields in others)}) == 6


@given(st.integers(0, 10**11))
def test_a_duration_reads_back_as_it_was_written(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == milliseconds / 1000


@given(st.text("0123456789.+-e pmshd%٣\n", max_size=12) | st.floats() | st.integers() | st.none())
def test_any_input_is_a_finite_quantity_that_reads_back_or_is_refused(value):
    for read, write in ((parse_duration, format_duration), (parse_amount, str)):
        try:
            quantity = read(value)
        except ValueError:
            continue
        assert abs(getattr(quantity, "value", quantity)) < 1e19
        if isinstance(value, str):
            assert write(read(write(quantity))) == write(quantity)
