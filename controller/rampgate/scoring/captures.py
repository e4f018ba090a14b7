"""An exchange as people and judges read it: redacted, and of bounded size."""

from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from rampgate.evidence.batch import RedactedResponse
from rampgate.metrics.exchange import NO_VALUE, ExchangeReader, ResponseReader
from rampgate.responses.answer import ProtocolParser
from rampgate.responses.credentials import credentials_in
from rampgate.responses.json_documents import (
    Unreadable,
    as_text,
    dump_json,
    embedded,
    map_leaves,
    printable,
)
from rampgate.responses.parse import interpret
from rampgate.responses.redaction import WITHHELD, Redactor, cut
from rampgate.responses.secret_names import BLANK, Secrecy, could_be_password, secrecy_of
from rampgate.spec.policy import PolicySpec

LONGEST_REQUEST = 65_536
LONGEST_RESPONSE = 32_768
END_USER_IDS = ("$.user", "$.safety_identifier", "$.metadata.user_id")
"""Where the OpenAI and Anthropic requests name a person."""

_LONGEST_PATH = 2048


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


class RedactedCopy:
    """All that may be kept of an exchange. What cannot be redacted is withheld."""

    def __init__(
        self, plan: PolicySpec, exchange: ExchangeReader, credentials_unknown: bool = False
    ) -> None:
        raw = exchange.raw
        self._unit = raw.unit_text.decode(errors="replace")
        self._strict = bool(plan.capture.redact)
        credentials = credentials_in(raw.headers.decode(errors="replace"), raw.path)
        self.redactor = Redactor(plan.capture.redact, credentials, self._unit, credentials_unknown)
        ids = [*END_USER_IDS] if exchange.parser.reports_errors else []
        ids += [plan.unit.json_path] if plan.unit.json_path else []
        self.documents: list[Any] = []
        """Each response's, blanked and not yet scrubbed. Empty if the exchange is withheld."""
        try:
            body = self.redactor.blank(self._request(exchange), ids)
            documents = [self.redactor.blank(self._document(each)) for each in exchange.responses]
            self.path = self._path(raw.path)
            self.body = _shortened(self.redactor.scrub(body), LONGEST_REQUEST)
            self.responses = [
                self._response(response, document, exchange.parser)
                for response, document in zip(exchange.responses, documents, strict=True)
            ]
            self.documents = documents
        except NO_VALUE:
            self.path = "/-"
            self.body = WITHHELD
            self.responses = [_redacted_response(each, WITHHELD, []) for each in exchange.responses]

    def _request(self, exchange: ExchangeReader) -> Any:
        try:
            return exchange.request
        except Unreadable:
            if exchange.raw.body_encoding:
                return "[a body that is not JSON]"
            return self._unparsed(exchange.raw.body.decode(errors="replace"))

    def _document(self, response: ResponseReader) -> Any:
        parsed = response.parsed
        if parsed.answer:
            return parsed.answer.document
        document = embedded(parsed.text or "")
        return self._unparsed(document) if document and isinstance(document, str) else document

    def _unparsed(self, text: str) -> str:
        """No path reaches into it. And in binary data or UTF-16, no pattern finds anything."""
        if not (self._strict or "\0" in text):
            return text
        self.redactor.blank(text)  # An answer may still repeat what can be read of it.
        return WITHHELD

    def _path(self, target: str) -> str:
        """Less its query, and the parts that hold a secret or the unit's id."""
        path = target.partition("?")[0]
        for name, part in pairwise(path.split("/")):
            if secrecy_of(name) is not Secrecy.NONE and could_be_password(part):
                self.redactor.remember_secret(unquote(part))
        parts = self.redactor.scrub(path).split("/")
        telling = (BLANK in part or (part and unquote(part) == self._unit) for part in parts)
        shown = ("-" if tells else part for part, tells in zip(parts, telling, strict=True))
        return "/".join(shown)[:_LONGEST_PATH]

    def _response(
        self, response: ResponseReader, document: Any, parser: ProtocolParser
    ) -> RedactedResponse:
        """The text is taken from the document once that is blanked, so it holds nothing that is
        not, and is scrubbed once it is whole."""
        scrub = self.redactor.scrub
        parsed = response.parsed
        problem = response.raw.failure or parsed.problem
        if parsed.answer is None and not parsed.text:
            return _redacted_response(
                response, scrub(f"[no answer: {problem or 'it is empty'}]"), []
            )
        try:
            messages = interpret(parser, document).messages if parsed.answer else None
        except Unreadable:
            return _redacted_response(response, BLANK, [])
        if not messages:
            return _redacted_response(response, scrub(document), [])
        text = scrub("\n\n".join(message.text or message.refusal or "" for message in messages))
        if problem:
            text += f"\n[incomplete: {scrub(problem)}]"
        # Arguments go as JSON text, which any size of number and depth of nesting survives.
        calls = [
            {
                "name": _shortened(scrub(call.name), 256),
                "arguments": _shortened(scrub(call.arguments), LONGEST_RESPONSE // 8),
            }
            for call in [call for message in messages for call in message.tool_calls][:32]
        ]
        return _redacted_response(response, text, calls)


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
