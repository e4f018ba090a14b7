"""One preflight case: its request, and the grade of one answer to it."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from rampgate.evidence.batch import RawResponse, RedactedExchange, RedactedResponse
from rampgate.judge.prompt import Grade
from rampgate.metrics.checks import faults as faults_module
from rampgate.metrics.exchange import ArmResponse, ResponseReader
from rampgate.responses.answer import Message
from rampgate.responses.json_documents import Unreadable, embedded, printable
from rampgate.responses.parse import PARSERS
from rampgate.responses.redaction import BLANK
from rampgate.responses.rewrite import merge_patch
from rampgate.scoring.captures import CUT, redacted_exchange
from rampgate.spec.cases import Case
from rampgate.spec.checks import Check, ToolCheck
from rampgate.spec.policy import PolicySpec
from rampgate.spec.stages import PreflightStage


class AttemptResult(Struct, omit_defaults=True):
    """Of one try."""

    answered: bool = True
    """False if the call itself failed, which says nothing yet about the model."""
    failures: list[str] = []
    doubts: list[str] = []
    """Rubric questions on which the judge was unsure. They fail nothing."""
    unjudged: tuple[str, RedactedResponse] | None = None
    """The request and the reply, while the rubric waits for the judge."""


def case_path(plan: PolicySpec, stage: PreflightStage, case: Case) -> str:
    literal = next((path for path in plan.match.paths if "*" not in path), None)
    return case.path or stage.path or literal or PARSERS[plan.protocol].usual_path


def case_body(plan: PolicySpec, stage: PreflightStage, case: Case) -> dict[str, Any]:
    body: dict[str, Any] = (
        merge_patch(stage.request, case.request) if stage.request else dict(case.request)
    )
    if case.messages:
        body[_conversation_field(case_path(plan, stage, case))] = list(case.messages)
    return {"max_tokens": 1024} | body if plan.protocol == "anthropic" else body


def check_response(
    plan: PolicySpec, stage: PreflightStage, case: Case, exchange: RawResponse
) -> AttemptResult:
    """By code alone. The rubric is put only to an answer that passes that."""
    dialect, body = PARSERS[plan.protocol], case_body(plan, stage, case)
    take = ResponseReader(ArmResponse(0, "", exchange), dialect, plan.failing_statuses)
    if not take.succeeded:
        return AttemptResult(False, [f"gives no answer: {_cause(take)}"])
    failures = [found for check in _checks(case) for found in _faults(check, take, body)]
    if failures or not case.rubric:
        return AttemptResult(failures=[printable(found) for found in failures])
    request, (reply,) = redacted_exchange(plan, dialect, body, [take], "")
    return AttemptResult(unjudged=(request, reply))


def has_rubric(stage: PreflightStage) -> bool:
    return any(case.rubric for case in stage.cases)


def rubric_grade(verdicts: Mapping[str, Grade]) -> AttemptResult:
    """From the verdict on each question."""
    pairs = verdicts.items()
    return AttemptResult(
        failures=[f'fails "{q}": {v.reason}' for q, v in pairs if v.passed is False],
        doubts=[f'the judge is unsure of "{q}": {v.reason}' for q, v in pairs if v.passed is None],
    )


def case_from_capture(sample: RedactedExchange, plan: PolicySpec) -> dict[str, Any]:
    """A case that repeats a captured request. Raises Unreadable if too little of it was kept."""
    body = embedded(sample.body)
    if not isinstance(body, dict) or not body:
        raise Unreadable("its request was not kept as a JSON object")
    if CUT in sample.body:
        raise Unreadable("its request was too long to be kept whole")
    request = {name: value for name, value in body.items() if value != BLANK}
    field = _conversation_field(sample.path)
    turns = request.get(field)
    is_conversation = isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)
    faults = {fault for reply in sample.replies for fault in reply.faults}
    good = next((reply.tool_calls for reply in sample.replies if not reply.faults), [])
    case = {
        "name": f"request-{sample.request}"[:63],
        "guards": faults and f"A repeat of what live traffic showed: {', '.join(sorted(faults))}.",
        "path": sample.path,
        "messages": request.pop(field) if is_conversation else None,
        "request": request,
        "mustCall": sorted({call["name"] for call in good}),
        "checks": [
            metric.check.model_dump(mode="json", exclude_defaults=True)
            for metric in plan.metrics
            if metric.check and metric.name in faults and not metric.higher_is_better
        ],
    }
    return {name: value for name, value in case.items() if value}


def _conversation_field(path: str) -> str:
    return "input" if path.rstrip("/").endswith("/responses") else "messages"


def _cause(take: ResponseReader) -> str:
    exchange = take.raw
    if exchange.failure or not 200 <= exchange.status < 300:
        return exchange.failure or f"status {exchange.status}"
    return take.parsed.problem or f"status {exchange.status}"


def _checks(case: Case) -> Iterator[Check]:
    yield from (Check(skips_tool=ToolCheck(name=name)) for name in case.must_call)
    yield from (Check(calls_tool=ToolCheck(name=name)) for name in case.must_not_call)
    if case.citations:
        yield Check(bad_citation=case.citations)
    yield from case.checks


def _faults(check: Check, take: ResponseReader, body: Any) -> list[str]:
    try:
        messages = faults_module.messages_for(check, take.answer_or_text) or (Message(),)
        return [found for m in messages if (found := faults_module.fault(check, m, lambda: body))]
    except (Unreadable, RecursionError) as error:
        return [f"cannot be checked for {check.kind}: {error}"]
