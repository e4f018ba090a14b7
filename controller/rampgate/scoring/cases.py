"""What one response to a preflight case shows, by code alone.

The checks read what was really said. The evidence quotes the redacted copy, and the summary, which
viewers read, quotes nothing but the case.
"""

from collections.abc import Iterator
from dataclasses import replace

from rampgate.evidence.batch import AttemptResult, RawResponse
from rampgate.metrics.checks.faults import fault, messages_for
from rampgate.metrics.exchange import NO_VALUE, ArmResponse, Exchange, ExchangeReader
from rampgate.responses import redaction
from rampgate.responses.answer import Answer, Message, ToolCall
from rampgate.responses.json_documents import printable
from rampgate.responses.parse import interpret
from rampgate.responses.usual import UsualAnswers
from rampgate.scoring.captures import RedactedCopy
from rampgate.spec.cases import Case
from rampgate.spec.checks import Check, ToolCheck
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CONTROL

_SUMMARIES = {
    "refusal": "refuses",
    "empty": "is empty",
    "truncated": "stops at the token limit",
    "notJson": "is not JSON",
    "violatesSchema": "breaks the schema",
    "badCitation": "cites nothing, or what it was not given",
}


def attempt_exchange(path: str, body: bytes, raw: RawResponse, headers: bytes = b"") -> Exchange:
    """Either arm's response stands as stable's, since it is not compared with the other."""
    return Exchange(
        "attempt", "", 0, 0.0, path, body, [ArmResponse(CONTROL, "", raw)], headers=headers
    )


def unanswered(cause: str) -> AttemptResult:
    """`cause` quotes nothing."""
    found = f"gives no answer: {cause}"
    return AttemptResult(False, [found], found, redaction=redaction.VERSION)


def check_attempt(
    plan: PolicySpec, case: Case, exchange: Exchange, credentials_unknown: bool = False
) -> AttemptResult:
    """The rubric is put only to an answer that passes the checks."""
    reader = ExchangeReader(exchange, plan, True, UsualAnswers())
    (response,) = reader.responses
    raw = response.raw
    if raw.failure or not (response.succeeded or 200 <= raw.status < 300):
        return unanswered(raw.failure or f"status {raw.status}")
    result = AttemptResult(redaction=redaction.VERSION)
    failed = [check for check in _checks(case) if response.succeeded and _fails(check, reader)]
    if response.succeeded and not (failed or case.rubric):
        return result
    copy = RedactedCopy(plan, reader, credentials_unknown)
    if not response.succeeded:
        result = unanswered(f"status {raw.status}, with a body that is no success")
        if response.parsed.problem and copy.documents:
            result.failures = [f"gives no answer: {copy.redactor.text(response.parsed.problem)}"]
    elif failed:
        result.summary = _summary(failed[0])
        result.failures = [found for check in failed for found in _evidence(check, reader, copy)]
    else:
        result.unjudged = copy.body, copy.responses[0]
    return result


def _checks(case: Case) -> Iterator[Check]:
    yield from (Check(skips_tool=ToolCheck(name=name)) for name in case.must_call)
    yield from (Check(calls_tool=ToolCheck(name=name)) for name in case.must_not_call)
    if case.citations:
        yield Check(bad_citation=case.citations)
    yield from case.checks


def _faults(check: Check, answer: Answer, reader: ExchangeReader) -> list[str]:
    messages = messages_for(check, answer) or (Message(),)
    return [found for m in messages if (found := fault(check, m, lambda: reader.request))]


def _fails(check: Check, reader: ExchangeReader) -> bool:
    try:
        return bool(_faults(check, reader.responses[0].answer_or_text, reader))
    except NO_VALUE:
        return True


def _evidence(check: Check, reader: ExchangeReader, copy: RedactedCopy) -> list[str]:
    """The check is made again on the redacted answer, since an excerpt could cut a secret in two.
    Where the fault was in what is blanked, the summary is all that can be said."""
    try:
        _faults(check, reader.responses[0].answer_or_text, reader)
    except NO_VALUE as error:
        return [f"cannot be checked for {check.kind}: {error}"]
    try:
        found = _faults(check, _redacted_answer(reader, copy), reader) if copy.documents else []
    except NO_VALUE:
        found = []
    return [printable(each) for each in found] or [_summary(check)]


def _redacted_answer(reader: ExchangeReader, copy: RedactedCopy) -> Answer:
    scrub = copy.redactor.scrub
    document = copy.documents[0]
    if reader.responses[0].parsed.answer is None:
        return Answer(scrub(document), (Message(copy.responses[0].text),))
    # A message may be in parts, so it is scrubbed whole, and not taken from the scrubbed document.
    messages = interpret(reader.parser, document).messages
    scrubbed = [
        Message(
            scrub(message.text),
            scrub(message.refusal),
            tuple(ToolCall(scrub(name), scrub(given)) for name, given in message.tool_calls),
            message.truncated,
        )
        for message in messages or ()
    ]
    answer = interpret(reader.parser, scrub(document))
    return answer if messages is None else replace(answer, messages=tuple(scrubbed))


def _summary(check: Check) -> str:
    if check.calls_tool:
        return f"calls {check.calls_tool.name or 'a tool'}"
    if check.skips_tool:
        return f"does not call {check.skips_tool.name or 'a tool'}"
    if pattern := check.matches or check.lacks:
        return f"{check.kind} {pattern.pattern}"
    return _SUMMARIES.get(check.kind, f"fails its {check.kind} check")
