"""Real experiments, against answers that scipy and statsmodels gave."""

import pytest
from pytest import approx

SOURCES = {
    "outcome": {"outcome": {"event": "e"}},
    "mean": {"outcome": {"event": "e", "aggregate": "mean"}},
    "sum": {"outcome": {"event": "e", "aggregate": "sum"}},
    "response": {"response": {"jsonPath": "$.x"}},
}


def metric(name, source, **fields):
    return {"name": name, "better": "higher"} | SOURCES[source] | fields


@pytest.fixture
def study(command, shared):
    def run(file, spec, arm, control, candidate, *more):
        arms = "--arm", arm, "--control", control, "--candidate", candidate
        data = shared / "data/experiments" / file
        return command("analyze", spec | {"method": "fixed"}, data, *arms, *more)

    return run


@pytest.mark.parametrize("source", SOURCES)
def test_cookie_cats(study, source):
    spec = {
        "primary": metric("retention_7", "outcome", effect="1pp"),
        "guardrails": [
            metric("retention_1", "outcome", margin="2pp"),
            metric("sum_gamerounds", source, margin="10%"),
        ],
    }
    ran = study("cookie_cats.csv", spec, "version", "gate_30", "gate_40", "--unit", "userid")
    week, rounds = ran.metric("retention_7"), ran.metric("sum_gamerounds")
    assert [week[arm]["value"] for arm in ("control", "candidate")] == approx(
        [0.190201, 0.182000], abs=1e-6
    )
    assert (week["z"], week["p"]) == approx((-3.16436, 0.001554), rel=2e-4)
    assert ran.metric("retention_1")["p"] == approx(0.07441, abs=1e-5)
    assert (rounds["difference"], rounds["p"]) == approx((-1.15749, 0.37592), abs=1e-5)
    assert ran.json["sampleRatio"]["p"] == approx(0.00861, abs=1e-5)
    assert (ran.json["verdict"], ran.json["sampleRatio"]["alarm"]) == ("stop", False)


@pytest.mark.parametrize("source", ["outcome", "mean", "response"])
def test_an_experiment_that_randomised_schools(study, source):
    spec = {"primary": metric("outcome.test.score", source, effect="5%")}
    ran = study("bruhn2016.csv", spec, "treatment", 0, 1, "--unit", "school")
    score = ran.metric("outcome.test.score")
    assert (score["difference"], score["stderr"]) == approx((4.32996, 0.57986), abs=1e-5)
    assert ran.json["sampleRatio"]["p"] == approx(0.810, abs=1e-3)
    assert ran.code == 0


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("more", "answer"), [({}, (5.65729, 2.53700)), ({"covariate": "pre_test"}, (4.72974, 1.15663))]
)
def test_the_electric_company(study, source, more, answer):
    spec = {"primary": metric("post_test", source, effect="5%", **more)}
    score = study("electric.csv", spec, "treatment", 0, 1).metric("post_test")
    assert (score["difference"], score["stderr"]) == approx(answer, abs=1e-5)
