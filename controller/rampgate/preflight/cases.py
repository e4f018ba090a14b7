"""One preflight case: its request, what one response to it shows, and making one from a capture."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from rampgate.evidence.batch import RawResponse, RedactedExchange, RedactedResponse
from rampgate.judge.client import JudgeClient
from rampgate.metrics.checks.faults import fault, messages_for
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
    answered: bool = True
    """False if the call itself failed, which says nothing yet about the model."""
    failures: list[str] = []
    doubts: list[str] = []
    """Rubric questions on which the judge was unsure. They fail nothing."""
    unjudged: tuple[str, RedactedResponse] | None = None
    """The request and the response, while the rubric waits for the judge."""


def case_path(plan: PolicySpec, stage: PreflightStage, case: Case) -> str:
    literal = next((path for path in plan.match.paths if "*" not in path), None)
    return case.path or stage.path or literal or PARSERS[plan.protocol].usual_path


def case_body(plan: PolicySpec, stage: PreflightStage, case: Case) -> dict[str, Any]:
    request = merge_patch(stage.request, case.request) if stage.request else case.request
    body: dict[str, Any] = PARSERS[plan.protocol].required_fields | request
    if case.messages:
        body[_conversation_field(case_path(plan, stage, case))] = list(case.messages)
    return body


def check_response(
    plan: PolicySpec, stage: PreflightStage, case: Case, raw: RawResponse
) -> AttemptResult:
    """By code alone. The rubric is put only to an answer that passes that."""
    parser = PARSERS[plan.protocol]
    body = case_body(plan, stage, case)
    reader = ResponseReader(ArmResponse(0, "", raw), parser, plan.failing_statuses)
    if not reader.succeeded:
        cause = raw.failure
        if not cause and 200 <= raw.status < 300:
            cause = reader.parsed.problem
        return AttemptResult(False, [f"gives no answer: {cause or f'status {raw.status}'}"])
    failures = [found for check in _checks(case) for found in _faults(check, reader, body)]
    if failures or not case.rubric:
        return AttemptResult(failures=[printable(found) for found in failures])
    request, (response,) = redacted_exchange(plan, parser, body, [reader], "")
    return AttemptResult(unjudged=(request, response))


def has_rubric(stage: PreflightStage) -> bool:
    return any(case.rubric for case in stage.cases)


async def check_rubric(
    judge: JudgeClient, case: Case, request: str, response: RedactedResponse
) -> AttemptResult:
    result = AttemptResult()
    for question in dict.fromkeys(case.rubric):
        grade = await judge.ask(question, request, response)
        if grade.passed is None:
            result.doubts.append(f'the judge is unsure of "{question}": {grade.reason}')
        elif not grade.passed:
            result.failures.append(f'fails "{question}": {grade.reason}')
    return result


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
    faults = {name for response in sample.replies for name in response.faults}
    good = next((response.tool_calls for response in sample.replies if not response.faults), [])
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


def _checks(case: Case) -> Iterator[Check]:
    yield from (Check(skips_tool=ToolCheck(name=name)) for name in case.must_call)
    yield from (Check(calls_tool=ToolCheck(name=name)) for name in case.must_not_call)
    if case.citations:
        yield Check(bad_citation=case.citations)
    yield from case.checks


def _faults(check: Check, reader: ResponseReader, body: Any) -> list[str]:
    try:
        messages = messages_for(check, reader.answer_or_text) or (Message(),)
        return [found for m in messages if (found := fault(check, m, lambda: body))]
    except (Unreadable, RecursionError) as error:
        return [f"cannot be checked for {check.kind}: {error}"]
