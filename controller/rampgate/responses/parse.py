"""From the bytes that a backend sent to what the model said."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from rampgate.evidence.batch import RawResponse
from rampgate.responses import streams
from rampgate.responses.answer import Answer, ProtocolParser
from rampgate.responses.compression import Corrupt, inflate
from rampgate.responses.json_documents import Unreadable, parse_json
from rampgate.responses.protocols import anthropic, kserve, openai, plain
from rampgate.spec.policy import ProtocolName

PARSERS: dict[ProtocolName, ProtocolParser] = {
    "json": plain.PARSER,
    "openai": openai.PARSER,
    "anthropic": anthropic.PARSER,
    "kserve": kserve.PARSER,
}
_WRONG_SHAPE = (LookupError, TypeError, AttributeError, ValueError, RecursionError)

Flaw = Literal["error", "unfinished", "garbled"]
"""The answer says that it failed, its stream stops early, or it lacks the protocol's form."""


@dataclass(frozen=True, slots=True)
class ParsedResponse:
    answer: Answer | None = None
    problem: str | None = None
    """Why there is no answer, or what is wrong with it."""
    flaw: Flaw | None = None
    """None where the backend may have done well, as when the problem is Rampgate's own limit."""
    first_token: float | None = None
    """Milliseconds to the first output. A whole answer has none before its last byte."""
    text: str | None = None
    """The body, where it is text that the protocol does not account for."""
    anomalies: tuple[str, ...] = ()
    """What makes it a failure, unless stable's answers usually show the same."""
    marks: streams.EndMarks | None = None
    """Of a stream whose protocol does not say what an end is."""
    ended: bool = False
    """The answer itself shows that it is all there."""


_TOO_LARGE = ParsedResponse(problem="it is too large to keep")


def parse_response(parser: ProtocolParser, raw: RawResponse) -> ParsedResponse:
    marks = [length for length, _ in raw.arrivals]
    try:
        body = inflate(raw.body, raw.content_encoding, marks)
    except Unreadable as error:
        return ParsedResponse(None, str(error), "garbled" if isinstance(error, Corrupt) else None)
    if streams.is_event_stream(raw.content_type, body):
        events = streams.events(body)
    elif streams.is_json_lines(raw.content_type, body, one_is_enough=not parser.reports_errors):
        events = streams.json_lines(body)
    else:
        return _TOO_LARGE if raw.clipped else _parse_whole(parser, body, raw.content_type)
    stream = streams.AssembledStream()
    parsed = _parse_stream(parser, events, stream)
    if raw.clipped and parsed.flaw != "error":
        parsed = _TOO_LARGE
    if stream.first_token is None:
        return parsed
    index = bisect_left(marks, stream.first_token)
    first_token = raw.arrivals[index][1] if index < len(marks) else raw.milliseconds
    return replace(parsed, first_token=first_token)


def interpret(parser: ProtocolParser, document: object) -> Answer:
    try:
        return parser.interpret(document)
    except _WRONG_SHAPE:
        raise Unreadable("it does not have the protocol's form") from None


def _parse_whole(parser: ProtocolParser, body: bytes, content_type: str) -> ParsedResponse:
    try:
        return _from_answer(interpret(parser, parse_json(body)), ended=parser.reports_errors)
    except Unreadable as error:
        text = body.decode(errors="replace")
        media_type = content_type.partition(";")[0].strip().lower()[:64]
        cut_short = media_type.endswith("json") and text.lstrip().startswith(("{", "["))
        if parser.reports_errors or cut_short:
            return ParsedResponse(None, str(error), "garbled", text=text)
        form = f"it is not JSON ({media_type or 'no type'})" if text.strip() else "it is empty"
        return ParsedResponse(None, str(error), text=text, anomalies=(form,))


def _parse_stream(
    parser: ProtocolParser, events: Iterable[streams.ServerEvent], stream: streams.AssembledStream
) -> ParsedResponse:
    try:
        parser.assemble(events, stream)
        answer = parser.interpret(stream.document)
    except (Unreadable, *_WRONG_SHAPE):
        answer = None
    if stream.error:
        return ParsedResponse(answer, stream.error, "error")
    if answer is None:
        return ParsedResponse(None, "its stream does not have the protocol's form", "garbled")
    if not stream.finished:
        return ParsedResponse(answer, "its stream stops before the answer ends", "unfinished")
    if stream.document == []:
        return ParsedResponse(answer, anomalies=("it is empty",))
    return _from_answer(answer, not stream.open_ended, stream.marks)


def _from_answer(
    answer: Answer, ended: bool, marks: streams.EndMarks | None = None
) -> ParsedResponse:
    if answer.error:
        return ParsedResponse(answer, answer.error, "error")
    return ParsedResponse(answer, anomalies=answer.anomalies, marks=marks, ended=ended)
