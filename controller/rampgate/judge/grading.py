"""From a judge's verdicts on a sample to evidence."""

from collections.abc import Iterable, Mapping

from rampgate.evidence.batch import (
    BadEvent,
    CohortBatch,
    Increment,
    RedactedExchange,
    RedactedResponse,
)
from rampgate.responses.json_documents import dump_json
from rampgate.routing import cohorts_of
from rampgate.spec.policy import PolicySpec

Passes = Mapping[int, bool | None]
"""By arm: whether its reply passed. None, for an unsure verdict, counts as unreadable, or a
candidate could pass on the few answers of which the judge was sure."""


def is_answer(plan: PolicySpec, reply: RedactedResponse) -> bool:
    """A failed request is the errors metric's business, not the judge's."""
    errors = {metric.name for metric in plan.metrics if metric.errors}
    return 0 < reply.status < 400 and errors.isdisjoint(reply.faults)


def fails_a_check(plan: PolicySpec, reply: RedactedResponse) -> bool:
    """Code goes first: such a reply fails with no call. A check that only warns fails nothing."""
    return any(
        metric.check and metric.name in reply.faults and getattr(metric, "action", None) != "warn"
        for metric in plan.metrics
    )


def wording(reply: RedactedResponse) -> str:
    """All that the judge sees of a reply."""
    return dump_json([reply.text, reply.tool_calls])


def tallies(
    plan: PolicySpec, rulings: Iterable[tuple[int, RedactedExchange, Passes]]
) -> list[CohortBatch]:
    """Each ruling is a judge metric, the sample that it drew, and how the replies fared."""
    by_cohort: dict[str, CohortBatch] = {}
    for metric, sample, passes in rulings:
        tally = by_cohort.setdefault(sample.cohort, CohortBatch(sample.cohort))
        sure = {arm: passed for arm, passed in passes.items() if passed is not None}
        for arm, passed in sure.items():
            values = [0.0] * (2 * len(plan.metrics))
            values[2 * metric : 2 * metric + 2] = 1.0, float(passed)
            tally.increments.append(Increment(sample.unit, arm, sample.time, values))
        for arm in passes.keys() - sure.keys():
            unsure = tally.unreadable.setdefault(metric, {})
            unsure[arm] = unsure.get(arm, 0) + 1
        bad = [arm for arm, passed in sure.items() if plan.metrics[metric].is_bad(passed)]
        # In shadow only a pair that was judged whole, and differently, is a strike.
        if len(bad) == 1 and len(sure) == len(sample.replies):
            share = cohorts_of(plan)[sample.cohort].enrolled_share
            tally.bad_events.append(BadEvent(metric, sample.unit, bad[0], share, sample.time))
    return list(by_cohort.values())
