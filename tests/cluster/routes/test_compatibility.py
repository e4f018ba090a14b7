"""What is refused before any traffic moves."""

import pytest

from rampgate.spec.compatibility import mismatches
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.rollout import RolloutSpec
from tests.support.provider_runs import counters, threshold
from tests.support.routes import backend

CANARY = {"canary": {"percent": 50}}
TRAFFIC = {"httpRoute": {"name": "bot"}, "mode": "weights"}
POLICY = {"unit": {"request": {}}, "guardrails": [counters()], "stages": [CANARY]}
ROLLOUT = {"policy": "p", "stable": backend("v1"), "candidate": backend("v2"), "traffic": TRAFFIC}


def found(policy=None, rollout=None):
    specs = (
        parse(RolloutSpec, ROLLOUT | (rollout or {})),
        parse(PolicySpec, POLICY | (policy or {})),
    )
    return "\n".join(mismatches(*specs))


def total(selector):
    metric = counters()
    metric["prometheus"]["total"] = selector
    return {"guardrails": [metric]}


@pytest.mark.parametrize(
    ("policy", "rollout"),
    [
        (None, None),
        (None, {"stable": backend("v2")}),
        (None, {"candidate": None}),
        ({"stages": [{"shadow": {}}, CANARY]}, {"traffic": TRAFFIC | {"requestMirror": True}}),
        (total('  {__name__="a", b = "x,}#{{ name }}",}  # {{why}}\n'), None),
        ({"guardrails": [threshold('a{b="{{service}}"} / a{b="{{stable.service}}"}')]}, None),
    ],
)
def test_what_weights_can_do_is_accepted(policy, rollout):
    assert found(policy, rollout) == ""


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"unit": {"header": "x-user"}, "guardrails": [threshold("up")]}, "spec.unit: a route's"),
        ({"guardrails": [{"name": "e", "errors": {}, "margin": "1pp"}]}, "[0].errors: needs a"),
        ({"guardrails": []}, "nothing else would judge"),
        ({"guardrails": [counters() | {"action": "warn"}]}, "nothing else would judge"),
        ({"match": {"paths": ["/a"]}}, "spec.match: needs a router"),
        ({"stages": [{"shadow": {}}, CANARY]}, "spec.traffic.requestMirror"),
        (
            {"stages": [{"interleave": {"percent": 5, "jsonPath": "$"}}, CANARY]},
            "interleave: needs",
        ),
        ({"primary": counters() | {"name": "p", "burnIn": "1h"}}, "primary.burnIn"),
        (total('sum(a{b="{{service}}"})'), "total: must be a plain selector"),
        (total('a{b="{{service}}"}[5m]'), "plain selector"),
        (total('a{b="{{service}}"} or a{c="d"}'), "plain selector"),
        (total('a{b="c"}'), "the same for both arms"),
        (total('a{b="{{target}}"}'), "{{target}} is no placeholder"),
        (total('a{b="{{workload}}"}'), "needs a backend that has a workload"),
        ({"guardrails": [threshold("up{job={{service}}}")]}, "must be inside quotes"),
    ],
)
def test_a_policy_is_refused_with_the_reason(policy, words):
    assert words in found(policy)


@pytest.mark.parametrize(
    ("rollout", "words"),
    [
        ({"candidate": {"name": "v2", "url": "http://v2.test"}}, "candidate.url: needs a router"),
        ({"stable": backend("v1", body={"model": "a"})}, "stable.body: needs a router"),
        ({"passthrough": backend("rest")}, "passthrough: needs a router"),
        ({"candidate": backend("v1") | {"name": "v2"}}, "candidate.service: is stable's too"),
    ],
)
def test_a_rollout_is_refused_with_the_reason(rollout, words):
    assert words in found(rollout=rollout)
