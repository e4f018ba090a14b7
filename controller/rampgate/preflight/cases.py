"""One preflight case: its request, its rubric, and making one from a capture."""

from typing import Any

from rampgate.evidence.batch import AttemptResult, RedactedExchange, RedactedResponse
from rampgate.judge.client import JudgeClient
from rampgate.responses import redaction
from rampgate.responses.json_documents import Unreadable, dump_json, embedded
from rampgate.responses.parse import PARSERS
from rampgate.responses.redaction import CUT
from rampgate.responses.rewrite import merge_patch
from rampgate.responses.secret_names import BLANK
from rampgate.spec.cases import Case
from rampgate.spec.policy import PolicySpec
from rampgate.spec.stages import PreflightStage


def case_path(plan: PolicySpec, stage: PreflightStage, case: Case) -> str:
    literal = next((path for path in plan.match.paths if "*" not in path), None)
    return case.path or stage.path or literal or PARSERS[plan.protocol].usual_path


def case_body(plan: PolicySpec, stage: PreflightStage, case: Case) -> bytes:
    request = merge_patch(stage.request, case.request) if stage.request else case.request
    body: dict[str, Any] = PARSERS[plan.protocol].required_fields | request
    if case.messages:
        body[_conversation_field(case_path(plan, stage, case))] = list(case.messages)
    return dump_json(body).encode()


def has_rubric(stage: PreflightStage) -> bool:
    return any(case.rubric for case in stage.cases)


async def check_rubric(
    judge: JudgeClient, case: Case, request: str, response: RedactedResponse
) -> AttemptResult:
    result = AttemptResult(redaction=redaction.VERSION)
    for question in dict.fromkeys(case.rubric):
        grade = await judge.ask(question, request, response)
        if grade.passed is None:
            result.doubts.append(f'the judge is unsure of "{question}": {grade.reason}')
        elif not grade.passed:
            result.failures.append(f'fails "{question}": {grade.reason}')
            result.summary = result.summary or f'fails "{question}"'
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
