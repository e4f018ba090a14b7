"""Which responses of a sampled exchange are put to the judge, and how their grades count."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from rampgate.evidence.batch import CohortBatch, RedactedExchange, RedactedResponse
from rampgate.evidence.builder import BatchBuilder
from rampgate.judge.client import BudgetExhausted, JudgeClient, JudgeUnavailable, undecided
from rampgate.responses.json_documents import dump_json
from rampgate.spec.policy import PolicySpec
from rampgate.store.judge import GradedJob, GradeRecord, JudgeJob, Passes

MOST_ATTEMPTS = 10
"""After these, an exchange on which the judge keeps failing goes to a person."""


async def grade_job(
    judge: JudgeClient, plan: PolicySpec, job: JudgeJob
) -> GradedJob | JudgeUnavailable:
    """Two arms that said the same share one grade, so the judge's noise cannot part them."""
    question = plan.metrics[job.metric].chosen.question
    graded = GradedJob(job, {}, [])
    by_wording: dict[str, list[RedactedResponse]] = defaultdict(list)
    for response in _answers(plan, job.sample):
        if _fails_a_check(plan, response):
            graded.passes[response.arm] = False
        else:
            by_wording[dump_json([response.text, response.tool_calls])].append(response)
    for alike in by_wording.values():
        try:
            grade = await judge.ask(question, job.sample.body, alike[0])
        except JudgeUnavailable as outage:
            if isinstance(outage, BudgetExhausted) or job.attempts < MOST_ATTEMPTS:
                return outage
            grade = undecided(f"No verdict: {outage}.")
        graded.passes.update({response.arm: grade.passed for response in alike})
        exchange = replace(job.sample, replies=alike)
        graded.records.append(GradeRecord(job.metric, question, exchange, grade))
    return graded


def cohort_batches(
    plan: PolicySpec, graded: Iterable[tuple[int, RedactedExchange, Passes]]
) -> list[CohortBatch]:
    """From each judge metric, the exchange that it drew, and how the arms fared. An unsure grade
    counts as unreadable, or a candidate could pass on the few of which the judge was sure."""
    builder = BatchBuilder(plan, keep_times=True)
    for metric, exchange, passes in graded:
        cohort = builder[exchange.cohort]
        sure = {arm: float(passed) for arm, passed in passes.items() if passed is not None}
        cohort.add(metric, exchange.unit, exchange.time, sure)
        for arm in passes.keys() - sure.keys():
            cohort.unreadable[metric][arm] += 1
    return builder.build()


def _answers(plan: PolicySpec, exchange: RedactedExchange) -> list[RedactedResponse]:
    """A failed request is the errors metric's business, not the judge's."""
    errors = {metric.name for metric in plan.metrics if metric.errors}
    return [r for r in exchange.replies if 0 < r.status < 400 and errors.isdisjoint(r.faults)]


def _fails_a_check(plan: PolicySpec, response: RedactedResponse) -> bool:
    """Code goes first: such a response fails with no call. A check that warns fails nothing."""
    return any(m.check and m.name in response.faults and not m.only_warns for m in plan.metrics)
