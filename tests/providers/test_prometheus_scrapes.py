"""Counting from samples, with the clock and the scrapes made up."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from rampgate.evidence.look_context import Evidence, Stratum
from rampgate.providers.prometheus import ArmSeries, RawSeries, ScrapeCounts
from tests.support.decisions import decided
from tests.support.provider_runs import counters, new_run, run_of

START, PACE = 1_000_000.0, 15
ARMS = ("control", "candidate")


class History:
    """What a Prometheus holds, and a controller that keeps nothing but the stored counts."""

    def __init__(self, run=None):
        self.run, self.now, self.stored = run or run_of(counters(), START), START, None
        self.values = [{200: 5000}, {200: 5000}]
        self.pods, self.samples = ["a", "b"], {}
        self.scrape()

    def serve(self, *arms):
        for values, (good, bad) in zip(self.values, arms, strict=True):
            values |= {code: values.get(code, 0) + n for code, n in ((200, good), (500, bad)) if n}

    def scrape(self, arms=(0, 1), **labels):
        for arm in arms:
            for code, value in self.values[arm].items():
                name = (arm, code, self.pods[arm], *labels.items())
                self.samples.setdefault(name, []).append((self.now, value))

    def step(self, *arms, seen=(0, 1), **labels):
        self.serve(*arms)
        self.now += PACE
        self.scrape(seen, **labels)

    def poll(self):
        while (counts := ScrapeCounts.open(self.stored, self.run)).read < self.now:
            start, end = counts.next_window(self.now)
            arms = [
                ArmSeries(
                    self._select(arm, {500}, start, end), self._select(arm, {200, 500}, start, end)
                )
                for arm in (0, 1)
            ]
            counts.add_window(arms, ["stable", "candidate"], end)
            counts.polled = self.now
            self.stored = counts.to_bytes()
        return counts.for_look(self.run, counts.problem)

    def counts(self):
        return [(each.control, each.candidate) for each in self.poll().strata]

    def _select(self, arm, codes, start, end):
        return [
            RawSeries({"instance": name[2], "rest": str(name)}, within)
            for name, samples in self.samples.items()
            if name[0] == arm and name[1] in codes
            if (within := [sample for sample in samples if start < sample[0] <= end])
        ]


REQUESTS = st.tuples(st.integers(1, 50), st.integers(0, 5))


@given(st.lists(st.tuples(REQUESTS, REQUESTS, st.sampled_from(["", "poll", "restart"]))))
def test_every_request_counts_once_whenever_it_is_read_and_pods_restart(steps):
    history, expected = History(), [[0, 0], [0, 0]]
    for *arms, event in steps:
        if event == "restart" and history.values[1][200] > 500:
            history.values[1] = {}
        history.step(*arms)
        for counts, (good, bad) in zip(expected, arms, strict=True):
            counts[:] = counts[0] + bad, counts[1] + good + bad
        if event == "poll":
            history.poll()
    assert history.counts() == [tuple(map(tuple, expected))]


def test_a_day_of_backlog_is_read_in_steps():
    history = History()
    for _ in range(86_400 // PACE):
        history.step((9, 1), (8, 2))
    assert history.counts() == [((5760, 57_600), (11_520, 57_600))]


def test_a_long_outage_of_both_arms_is_made_up_for():
    history = History()
    history.step((10, 0), (10, 0))
    history.poll()
    for _ in range(400):
        history.step((1, 0), (1, 1), seen=())
    assert "has had no sample for" in history.poll().problem
    history.step((10, 0), (10, 0))
    assert (history.counts(), history.poll().problem) == ([((0, 420), (400, 820))], None)


def test_an_incident_while_one_arm_is_unseen_counts_against_neither():
    history = History()
    history.step((500, 0), (500, 0))
    for _ in range(10):
        history.step((50, 50), (50, 50), seen=(1,))
        assert history.counts() == [((0, 500), (0, 500))]
    assert history.poll().problem.startswith("stable has had no sample")
    for _ in range(3):
        history.step((100, 0), (100, 0))
    (control, candidate), *_ = history.counts()
    assert (control[0], candidate[0], history.poll().problem) == (0, 0, None)


@pytest.mark.parametrize("change", ["pod", "labels"])
def test_series_that_only_changed_their_name_bring_no_history(change):
    history = History()
    history.step((10, 1), (10, 1))
    history.pods[1] = "c" if change == "pod" else "b"
    for _ in range(2):
        history.step((10, 1), (10, 1), zone="new" if change == "labels" else None)
    assert history.counts()[0][1] == (2, 22)


def test_a_scrape_that_spans_two_stages_counts_in_neither():
    stages = [{"canary": {"percent": 10}}, {"canary": {"percent": 50}}, {"approval": {}}]
    run = new_run({"guardrails": [counters()], "stages": stages}, START)
    history = History(run.replace(entered_at=START, share=0.1))
    history.step((90, 0), (10, 0))
    history.poll()
    for stage in (1, 2):
        history.run = history.run.replace(stage=stage, entered_at=history.now + 5, share=0.5)
        history.step((70, 0), (30, 0))
        history.step((50, 0), (50, 0))
        history.poll()
    assert history.counts() == [((0, 90), (0, 10)), ((0, 170), (0, 130))]


def test_counts_that_release_0_1_0_stored_open_whole_and_go_on():
    """The steps before the stored counts are those of fixtures/make_with_0_1_0.py."""
    stages = [{"canary": {"percent": 10}}, {"canary": {"percent": 50}}]
    run = new_run({"guardrails": [counters()], "stages": stages}, START)
    history = History(run.replace(entered_at=START, share=0.1))
    history.step((90, 1), (10, 2))
    history.run = history.run.replace(stage=1, entered_at=history.now, share=0.5)
    history.step((50, 3), (50, 4))
    history.stored = (Path(__file__).parent / "fixtures/counts-0.1.0.msgpack").read_bytes()
    reopened = ScrapeCounts.open(history.stored, history.run).to_bytes()
    assert msgpack.decode(reopened) == msgpack.decode(history.stored)
    history.step((20, 1), (20, 1))
    assert history.counts() == [((1, 91), (2, 12)), ((4, 74), (5, 75))]


def test_selectors_that_are_swapped_give_no_counts():
    run = run_of(counters(), START)
    counts = ScrapeCounts.open(None, run)
    counts.stages[0].counts = [[900, 10], [900, 10]]
    found = counts.for_look(run, None)
    assert (found.strata, "more events than its total" in found.problem) == ((), True)


def ramp(seed, pooled):
    """The verdict on equal arms whose error rate rises from 2% to 12% while the share does."""
    stages = [{"canary": {"percent": p, "duration": "3m"}} for p in (5, 25, 50)]
    policy = {"guardrails": [counters(margin="2pp")], "stages": stages, "deadline": "1h"}
    history, chance = History(new_run(policy, START)), random.Random(seed)
    while True:
        found = history.poll()
        if pooled:
            sums = [[sum(getattr(s, arm)[i] for s in found.strata) for i in (0, 1)] for arm in ARMS]
            found = replace(found, strata=(Stratum(0.5, *map(tuple, sums)),))
        seen = decided(
            history.run, Evidence(counters={"errors": found}), history.now, explained=False
        )
        if seen.decision in ("promote", "rollback", "stop"):
            return seen.decision
        history.run, arms = seen.run, [[0, 0], [0, 0]]
        rate = min(0.02 + (history.now - START) / 5400, 0.12)
        for _ in range(600):
            arms[chance.random() < seen.run.share][chance.random() < rate] += 1
        history.step(*arms)


def test_a_trend_that_fools_pooled_counts_does_not_fool_counts_by_stage():
    assert [ramp(seed, pooled=True) for seed in range(20)].count("rollback") >= 10
    assert [ramp(seed, pooled=False) for seed in range(20)].count("promote") >= 19
