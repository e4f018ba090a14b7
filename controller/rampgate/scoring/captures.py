"""An exchange as people and judges read it: redacted, and of bounded size."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from rampgate.evidence.batch import RedactedResponse
from rampgate.metrics.exchange import ResponseReader
from rampgate.responses.answer import ProtocolParser
from rampgate.responses.json_documents import (
    Unreadable,
    as_text,
    dump_json,
    embedded,
    map_leaves,
    printable,
)
from rampgate.responses.parse import interpret
from rampgate.responses.redaction import BLANK, END_USER_IDS, Redactor
from rampgate.spec.policy import PolicySpec

LONGEST_REQUEST = 65_536
LONGEST_RESPONSE = 32_768
CUT = " [… cut …] "
WITHHELD = "[withheld: fields could not be redacted from it]"


class TokenBucket:
    """A token bucket on the requests' own clock."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._rate = per_second
        self._burst = burst
        self._tokens = burst
        self._time = 0.0

    def admits(self, now: float) -> bool:
        if now > self._time:
            self._tokens = min(self._burst, self._tokens + (now - self._time) * self._rate)
            self._time = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


def redacted_exchange(
    plan: PolicySpec,
    parser: ProtocolParser,
    request: Any,
    responses: Sequence[ResponseReader],
    unit: str,
) -> tuple[str, list[RedactedResponse]]:
    """The request's body and each response. `request` is a string where the body is not JSON."""
    redactor = Redactor(plan.capture.redact, unit)
    ids = [*END_USER_IDS] if parser.reports_errors else []
    ids += [plan.unit.json_path] if plan.unit.json_path else []
    strict = bool(plan.capture.redact)
    try:
        body = WITHHELD if strict and isinstance(request, str) else redactor.blank(request, ids)
        said = [_said(response, parser, redactor, strict) for response in responses]
        body = _shortened(redactor.scrub(body), LONGEST_REQUEST)
        said = [(redactor.scrub(text), _scrubbed(calls, redactor)) for text, calls in said]
    except (Unreadable, RecursionError):
        body = WITHHELD
        said = [(WITHHELD, []) for _ in responses]
    return body, [
        _redacted_response(response, *words)
        for response, words in zip(responses, said, strict=True)
    ]


def shown_path(target: str, unit: str) -> str:
    """Less its query, which may hold a credential, and the parts that hold the unit's id."""
    redactor = Redactor((), unit)

    def telling(part: str) -> bool:
        return bool(unit) and (part == unit or redactor.scrub(part) != part)

    parts = target.partition("?")[0][:2048].split("/")
    return "/".join("-" if telling(unquote(part)) else part for part in parts)


def _said(
    response: ResponseReader, parser: ProtocolParser, redactor: Redactor, strict: bool
) -> tuple[Any, list[dict[str, Any]]]:
    """The text is taken from the document once that is blanked, so it holds nothing that is not."""
    parsed = response.parsed
    failure = response.raw.failure
    if parsed.answer is None:
        if not parsed.text:
            return f"[no answer: {failure or parsed.problem or 'it is empty'}]", []
        if isinstance(document := embedded(parsed.text), str):
            return WITHHELD if strict else document, []
        return redactor.blank(document), []
    document = redactor.blank(parsed.answer.document)
    try:
        messages = interpret(parser, document).messages
    except Unreadable:
        return BLANK, []
    if not messages:
        return document, []
    text = "\n\n".join(message.text or message.refusal or "" for message in messages)
    if problem := failure or parsed.problem:
        text += f"\n[incomplete: {problem}]"
    return text, [call._asdict() for message in messages for call in message.tool_calls]


def _scrubbed(calls: list[dict[str, Any]], redactor: Redactor) -> list[dict[str, Any]]:
    """Arguments go as JSON text, which any size of number and depth of nesting survives."""
    return [
        {
            "name": _shortened(call["name"], 256),
            "arguments": _shortened(redactor.scrub(call["arguments"]), LONGEST_RESPONSE // 8),
        }
        for call in calls[:32]
    ]


def _redacted_response(
    response: ResponseReader, text: Any, calls: list[dict[str, Any]]
) -> RedactedResponse:
    return RedactedResponse(
        response.arm,
        response.backend,
        response.raw.status,
        response.raw.milliseconds,
        _shortened(text, LONGEST_RESPONSE),
        calls,
    )


def _shortened(value: Any, most: int) -> str:
    """Long strings, such as images, are cut first, which most often leaves whole JSON."""
    text = as_text(value)
    if len(text) > most and not isinstance(value, str):
        text = dump_json(
            map_leaves(value, lambda v: cut(v, most // 4) if isinstance(v, str) else v)
        )
    return printable(cut(text, most))


def cut(text: str, most: int) -> str:
    """The start and the end of a text that is too long."""
    half = (most - len(CUT)) // 2
    return text if len(text) <= most else text[:half] + CUT + text[-half:]
