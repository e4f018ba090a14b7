"""The controller's side of a judge, on both databases."""

import asyncio
import contextlib
import time

import pytest

from rampgate.control.extension import ExtensionContext
from rampgate.errors import UserError
from rampgate.evidence.batch import RedactedExchange, RedactedResponse
from rampgate.judge.extension import JudgeExtension, judge_clients
from rampgate.spec.config import JudgeConfig
from rampgate.store import judge
from rampgate.store.database import StoreUnavailable
from tests.support import models
from tests.support.judge_server import judge_server, shown_to
from tests.support.store import DAY, ERRORS, KEY, OTHER, StoredRun, T, count_rows

GOOD, BAD, VAGUE = "Tomorrow.", "A brilliant question!", "Perhaps."
REFUSALS = {"name": "refusals", "check": {"refusal": {}}, "margin": "2pp"}


class JudgedRun:
    def __init__(self, store, server, question="Honest?", number=1, samples=500, **config):
        metric = {
            "name": "honest",
            "judge": {"question": question, "minLabels": 10},
            "margin": "5pp",
        }
        self.stored = StoredRun(
            store,
            number=number,
            boot=f"b{number}",
            guardrails=[metric, REFUSALS, ERRORS],
            capture={"samples": samples},
        )
        self.store, self.now, self.sent = store, T, 0
        config = JudgeConfig(**{"url": server.url, "model": "referee"} | config)
        judges = judge_clients({"default": config}, store, lambda: self.now)
        self.extension = JudgeExtension(judges, store, lambda: self.now)

    def send(self, *texts, times=1, faults=()):
        """One text is the candidate's in the canary. Two are a shadow pair."""
        arms = range(2 - len(texts), 2)
        replies = [
            RedactedResponse(a, "v", 200, 1, t, [], [*faults])
            for a, t in zip(arms, texts, strict=True)
        ]
        cohort, units = "stage-0" if texts[1:] else "canary", range(self.sent, self.sent + times)
        samples = [
            RedactedExchange(f"r{n}", cohort, n, T, "/", "{}", replies, judges=[0]) for n in units
        ]
        self.sent += times
        self.stored.ship(samples=samples)

    async def state(self):
        evidence = await self.extension.gather(KEY, self.stored.run, self.stored.gather(), self.now)
        return evidence.judges["honest"]

    async def work(self, until=lambda state: False):
        """Until the queue is empty."""
        context = ExtensionContext(lambda: {KEY: self.stored.run}, lambda key: None)
        task, deadline = asyncio.create_task(self.extension.work(context)), time.monotonic() + 60
        while count_rows(self.store, "jobs") and not until(await self.state()):
            assert time.monotonic() < deadline and not task.done()
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.05)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    def review(self, kind="all", limit=1000):
        return self.store.judging.review(KEY, self.now, kind, limit)

    def label(self, item, label):
        return self.store.judging.label(KEY, self.stored.run, item.id, label, "tester", self.now)

    def counted(self, **where):
        """Answers with a value, and those that passed."""
        return self.stored.totals(**where)[1:]


@pytest.fixture
def server():
    with judge_server() as server:
        yield server


async def test_a_yes_passes_a_no_fails_and_an_unsure_grade_waits_for_a_person(store, server):
    judged = JudgedRun(store, server)
    for text in (GOOD, GOOD, BAD, VAGUE):
        judged.send(text)
    await judged.work()
    assert (judged.counted(), (await judged.state()).unsure) == ((3, 2), 1)
    (unsure,) = judged.review("unsure")
    for _ in range(2):
        judged.label(unsure, True)
    state = await judged.state()
    assert (judged.counted(), state.unsure, state.agreement.labels) == ((4, 3), 0, 0)
    with pytest.raises(UserError, match="counted"):
        judged.label(unsure, False)


async def test_code_checks_go_first_and_failed_requests_are_not_judged(store, server):
    judged = JudgedRun(store, server)
    judged.send(GOOD, faults=["refusals"])
    judged.send(GOOD, faults=["errors"])
    await judged.work()
    assert (judged.counted(), server.received, judged.review()) == ((1, 0), [], [])


async def test_a_pair_that_says_the_same_is_judged_once(store, server):
    judged = JudgedRun(store, server)
    judged.send(GOOD, GOOD)
    judged.send(GOOD, BAD)
    await judged.work()
    assert sorted(shown_to(request)["answer"] for request in server.received) == [BAD, GOOD, GOOD]
    assert [judged.counted(arm=arm, cohort="stage-0") for arm in (0, 1)] == [(2, 2), (2, 1)]


async def test_an_outage_gives_no_evidence_and_loses_none(store, server):
    judged, healthy = JudgedRun(store, server), server.answer
    server.answer = lambda request: models.Reply({}, 503)
    judged.send(GOOD, times=3)
    await judged.work(until=lambda state: state.problem)
    assert (await judged.state()).problem == "judge default answers with status 503"
    assert "canary" not in judged.stored.gather().cohorts
    server.answer, judged.now = healthy, T + 600
    await judged.work()
    assert (judged.counted(), (await judged.state()).problem) == ((3, 3), None)


async def test_the_days_limit_outlasts_a_restart(store, server):
    for number in (1, 2):
        judged = JudgedRun(store, server, number=number, calls_per_day=2)
        judged.send(GOOD, times=3)
        await judged.work(until=lambda state: state.problem)
    assert (len(server.received), "limit" in (await judged.state()).problem) == (2, True)
    judged.now += DAY
    await judged.work(until=lambda state: len(server.received) == 4)


async def test_calibration_carries_to_the_next_run_but_not_to_another_question_or_model(
    store, server
):
    judged = JudgedRun(store, server)
    judged.send(GOOD, BAD, times=5)
    await judged.work()
    for item in judged.review():
        assert not (await judged.state()).agreement.calibrated
        judged.label(item, item.record.sample.replies[0].text == GOOD)
    changes = [{}, {"question": "Kind?"}, {"model": "another"}]
    later = [await JudgedRun(store, server, number=2, **change).state() for change in changes]
    assert [state.agreement.calibrated for state in later] == [True, False, False]
    assert store.judging.review(OTHER, T, "labelled", 20) == []


async def test_the_sure_grades_for_review_are_a_fair_draw(store, server, monkeypatch):
    monkeypatch.setattr(judge, "SURE_KEPT", 40)
    judged = JudgedRun(store, server, concurrency=16)
    judged.send(GOOD, times=60)
    await judged.work()
    judged.send(BAD, times=60)
    await judged.work()
    grades = [item.record.verdict.passed for item in judged.review()]
    assert len(grades) == 40
    assert 12 <= sum(grades) <= 28


async def test_texts_expire_and_labels_stay(store, server):
    judged = JudgedRun(store, server)
    judged.send(GOOD, BAD)
    await judged.work()
    judged.label(judged.review()[0], True)
    store.judging.expire(T + 8 * DAY)
    assert judged.review() + judged.review("labelled") == []
    assert ((await judged.state()).agreement.labels, count_rows(store, "verdicts")) == (1, 1)


async def test_a_judge_serves_only_its_namespaces(store, server):
    judged = JudgedRun(store, server, namespaces=[OTHER.namespace])
    plan = judged.stored.run.plan
    assert "names no judge default" in judged.extension.refusal(KEY, None, plan)
    assert judged.extension.refusal(OTHER, None, plan) is None
    judged.send(GOOD)
    await judged.work(until=lambda state: state.problem)
    assert server.received == []


async def test_unsure_grades_count_as_unread_until_a_person_labels_them(store, server):
    judged = JudgedRun(store, server)
    judged.send(GOOD, VAGUE, times=3)
    await judged.work()
    assert judged.stored.gather().cohorts["stage-0"].metrics[0].unreadable == {1: 3}
    judged.label(judged.review("unsure")[0], False)
    assert judged.stored.gather().cohorts["stage-0"].metrics[0].unreadable == {1: 2}


async def test_a_pair_is_judged_though_its_request_also_measures_stable(store, server):
    judged = JudgedRun(store, server)
    alone = RedactedExchange(
        "r0", "baseline", 0, T, "/", "{}", [RedactedResponse(0, "v", 200, 1, GOOD)], judges=[0]
    )
    judged.stored.ship(samples=[alone])
    judged.send(GOOD, BAD)
    await judged.work()
    assert judged.counted(arm=0, cohort="baseline") == (1, 1)
    assert judged.counted(cohort="stage-0") == (1, 0)


async def test_with_no_captures_a_grade_counts_and_only_earlier_labels_remain(store, server):
    first = JudgedRun(store, server)
    first.send(GOOD)
    await first.work()
    first.label(first.review()[0], True)
    second = JudgedRun(store, server, number=2, samples=0)
    for text in (GOOD, BAD, VAGUE):
        second.send(text)
    await second.work()
    assert (second.counted(), second.review(), count_rows(store, "verdicts")) == ((2, 1), [], 1)
    assert (await second.state()).agreement.labels == 1


async def test_grading_goes_on_after_the_database_was_away(store, server, monkeypatch):
    judged = JudgedRun(store, server)
    judged.send(GOOD)

    def away(*_):
        monkeypatch.undo()
        raise StoreUnavailable("The database is unavailable")

    monkeypatch.setattr(store.judging, "due", away)
    await judged.work()
    assert judged.counted() == (1, 1)
