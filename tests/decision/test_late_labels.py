"""Answers are read at once, while labels come later and for only some of them."""

from rampgate.evidence import batch
from rampgate.evidence.fold import fold
from rampgate.routing import CANARY
from tests.support.decisions import SimulatedService, metric_of, plan_of, rates

ACCURACY = {"name": "accuracy", "label": {"jsonPath": "$.y"}, "margin": "5pp"}


def labelled(answers, unreadable, labels, right):
    """So many of each in both arms."""
    service = SimulatedService(plan_of(guardrails=[ACCURACY]), accuracy=rates(right))
    service.reach(0, requests=1)
    service.serve(service.visitors(2 * labels))
    ledger = service.evidence.cohorts[CANARY]
    more = {arm: max(answers - count, 0) for arm, count in ledger.requests.items()}
    unread = {arm: round(unreadable * (ledger.requests[arm] + n)) for arm, n in more.items()}
    fold(ledger, batch.CohortBatch(CANARY, requests=more, unreadable={0: unread}), {})
    service.now += 60
    return service.look()


def test_a_path_that_finds_no_prediction_promotes_nothing_when_every_label_is_in():
    seen = labelled(answers=0, unreadable=1, labels=2000, right=0)
    assert seen.reason == "UnreadableAnswers"
    assert "100.0% of the candidate's answers" in seen.message


def test_a_few_unreadable_answers_are_not_weighed_against_the_fewer_labels():
    seen = labelled(answers=1_000_000, unreadable=0.005, labels=2000, right=0.9)
    assert (metric_of(seen, "accuracy").verdict, seen.warnings) == ("clear", ())
