"""The one rule by which values become increments and bad events."""

import pytest

from rampgate.evidence.builder import BatchBuilder
from rampgate.routing import BASELINE, CANARY
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from tests.support.decisions import HELPFUL, canary, plan_of, shadow

PLAN = plan_of(shadow(), canary(50), canary(80), primary=HELPFUL)
PRIMARY, ERRORS = 0, 1


@pytest.mark.parametrize(
    ("cohort", "metric", "values", "at_fault"),
    [
        (CANARY, ERRORS, {CANDIDATE: 1}, CANDIDATE),
        (CANARY, ERRORS, {UNENROLLED: 1}, UNENROLLED),
        (CANARY, ERRORS, {CANDIDATE: 0}, None),
        (CANARY, PRIMARY, {CANDIDATE: 0}, None),
        (BASELINE, ERRORS, {CONTROL: 1}, None),
        ("stage-0", ERRORS, {CONTROL: 0, CANDIDATE: 1}, CANDIDATE),
        ("stage-0", ERRORS, {CONTROL: 1, CANDIDATE: 1}, None),
        ("stage-0", ERRORS, {CANDIDATE: 1}, None),
    ],
)
def test_a_bad_event_needs_a_margin_and_one_arm_alone_at_fault(cohort, metric, values, at_fault):
    builder = BatchBuilder(PLAN)
    assert builder[cohort].add(metric, 7, 100.0, values) == at_fault
    (built,) = builder.build()
    assert [event.arm for event in built.bad_events] == [at_fault] * (at_fault is not None)


def test_a_units_values_are_added_up_under_its_earliest_time():
    builder = BatchBuilder(PLAN)[CANARY]
    for time, share in ((101.0, 0.05), (100.0, 0.5)):
        builder.add(ERRORS, 7, time, {CANDIDATE: 1}, share)
    built = builder.build()
    assert [(each.time, each.values) for each in built.increments] == [(100.0, [0, 0, 2, 2])]
    assert [event.share for event in built.bad_events] == [0.05]


def test_late_values_keep_their_times_and_take_the_share_of_enrolled_units():
    builder = BatchBuilder(PLAN, keep_times=True)["stage-2"]
    for time in (100.0, 90_000.0):
        builder.add(ERRORS, 7, time, {CANDIDATE: 1})
    built = builder.build()
    assert [each.time for each in built.increments] == [100.0, 90_000.0]
    assert [event.share for event in built.bad_events] == [0.8, 0.8]
