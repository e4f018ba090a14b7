from xml.etree import ElementTree

import numpy as np
import pytest
from pytest import approx

from benchmarks.statistics_scenarios import ONE_REQUEST, OTHER, POLICY, ROWS, USUAL, WITH_SHADOW
from rampgate.simulate import simulation
from rampgate.simulate.expected_sums import Diffusion, ExpectedSums
from rampgate.simulate.sampled_cohort import SampledCohort
from rampgate.spec.state import CANDIDATE
from rampgate.stats.estimate import compare


def ramp(service, seed, stages=(2, 3), seconds=600):
    """A sampled cohort and its expected sums, through some stages whatever the evidence says."""
    cohort = SampledCohort(service, np.random.default_rng(seed), seed << 45)
    expected = ExpectedSums(service)
    for step, stage in enumerate(stages):
        allocation = service.assumptions.allocation(stage, 0)
        cohort.extend(allocation, step * seconds, (step + 1) * seconds)
        expected.enrol(allocation, step * seconds)
    return cohort, expected


@pytest.mark.parametrize("traffic", [USUAL, OTHER])
def test_drawn_traffic_has_the_rates_and_the_correlation_that_were_asked_for(traffic):
    service, seconds = ROWS["refusals doubled"].service(traffic), 12 * 4200
    cohort, expected = ramp(service, 2, stages=[3], seconds=seconds)
    drawn, due = (
        next(cohort.sums_by_look(np.array([seconds]))),
        expected.cohort_sums("canary", seconds),
    )
    assert drawn.enrolled[CANDIDATE] == approx(due.enrolled[CANDIDATE], rel=0.03)
    for index, rates in ((0, (0.42, 0.50)), (1, (0.05, 0.10))):
        found, wanted = (compare(*each.metrics[index].arms.values()) for each in (drawn, due))
        assert (found.control, found.candidate) == approx(rates, rel=0.08)
        assert (wanted.control, wanted.candidate) == approx(rates)
        assert found.variance == approx(wanted.variance, rel=0.3)


def test_a_diffusion_errs_as_much_as_its_variance_says_and_keeps_its_start():
    service, scores = ROWS["good"].service(USUAL), []
    for seed in range(150):
        cohort, expected = ramp(service, seed, seconds=200)
        drawn = next(cohort.sums_by_look(np.array([400.0])))
        diffusion = Diffusion(expected, "canary", drawn, 400.0, np.random.default_rng(seed))
        looks = (
            drawn,
            diffusion.cohort_sums(400.0),
            diffusion.cohort_sums(2000.0),
            diffusion.cohort_sums(9000.0),
        )
        estimates = [compare(*sums.metrics[0].arms.values()) for sums in looks]
        scores.append([(e.difference - 0.045) / np.sqrt(e.variance) for e in estimates])
    scores = np.array(scores).T
    assert scores[1] == approx(scores[0], abs=0.05)
    assert scores.std(axis=1) == approx(1, abs=0.2)
    assert scores.mean(axis=1) == approx(0, abs=0.3)


def test_shows_how_each_scenarios_runs_end(command):
    ran = command("simulate", POLICY, "--runs", 12)
    verdicts = {each["scenario"]: each["verdicts"] for each in ran.json["scenarios"]}
    usual = {name: max(shares, key=shares.get) for name, shares in verdicts.items()}
    bad = dict.fromkeys(["bad:refusals", "bad:errors", "bad:latency"], "rollback")
    assert usual == {"aa": "stop", "good": "promote", **bad, "incident": "promote"}
    assert "600 requests a minute" in ran.json["assumed"][0]


def test_the_seed_alone_decides_the_result(command, monkeypatch):
    def good(*flags):
        return command("simulate", ONE_REQUEST, "--runs", 20, *flags).json["scenarios"][-1]

    alone = good("--scenario", "good")
    assert good("--scenario", "good", "--seed", 1) != alone
    monkeypatch.setattr(simulation, "_WORTH_PROCESSES", 0)
    assert good("--scenario", "aa", "--scenario", "good") == alone


def test_a_shadow_stage_catches_a_fault_with_nobody_exposed(command):
    ran = command("simulate", WITH_SHADOW, "--runs", 10, "--change", "errors=+20pp")
    (custom,) = ran.json["scenarios"]
    assert (custom["verdicts"]["rollback"], custom["unitsExposed"]["p90"]) == (1, 0)


def test_a_month_of_heavy_traffic_is_simulated(command):
    stages = [{"canary": {"percent": percent, "duration": "10d"}} for percent in (1, 50, 100)]
    spec = POLICY | {"stages": stages, "deadline": "60d"}
    flags = "--requests-per-minute", 1e6, "--units", 10**8, "--runs", 5, "--scenario", "good"
    (good,) = command("simulate", spec, *flags).json["scenarios"]
    assert good["seconds"]["median"] == 30 * 86_400
    assert good["unitsExposed"]["median"] > 0.9e8


def test_says_what_it_does_not_model(command):
    spec = POLICY | {"stages": [*POLICY["stages"], {"approval": {}}]}
    ran = command("simulate", spec, "--runs", 1, "--scenario", "A/A", output="text")
    assert "the approval stage" in ran.text.partition("Not modelled")[2]


def test_writes_a_chart(command, tmp_path):
    chart = tmp_path / "runs.svg"
    command("simulate", ONE_REQUEST, "--runs", 4, "--chart", chart)
    texts = {text.strip() for text in ElementTree.parse(chart).getroot().itertext()}
    assert {"aa", "bad:errors", "Users exposed", "100.0%"} <= texts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scenario", "best"], "choose from aa, good, bad:refusals"),
        (["--change", "errors=-5pp"], "errors cannot change by -5pp"),
        (["--change", "latency=5pp"], "latency cannot change by 5pp"),
        (["--chart", "runs.png"], "*.svg"),
    ],
)
def test_bad_flags_are_explained(command, flags, message):
    ran = command("simulate", POLICY, *flags)
    assert ran.code == 2
    assert message in ran.text
