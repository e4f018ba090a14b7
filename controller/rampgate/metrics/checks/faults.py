"""`check`: the share of answers that show a fault that code can see.

Each check is a function that gives its evidence, or None where there is no fault, and a row of the
table at the end.
"""

from collections.abc import Callable, Iterator
from typing import Any

from rampgate.metrics.base import MetricKind
from rampgate.metrics.checks import patterns
from rampgate.metrics.checks.refusal import refuses
from rampgate.metrics.exchange import ExchangeReader, ResponseReader
from rampgate.metrics.label import class_of
from rampgate.responses.answer import Answer, Message
from rampgate.responses.incidental import without_envelope
from rampgate.responses.json_documents import (
    Unreadable,
    as_text,
    dump_json,
    find,
    is_blank,
    leaves,
    parse_json,
    unwrap,
)
from rampgate.spec.checks import Check, CitationCheck, PatternCheck, SchemaCheck, ToolCheck

Request = Callable[[], Any]
"""Gives the request's body, parsed. Most checks never ask."""

NEEDS_TEXT = frozenset({"notJson", "violatesSchema", "lacks", "badCitation"})
"""The checks that no text can pass."""


class CheckMetric(MetricKind[Check]):
    def value(self, response: ResponseReader, exchange: ExchangeReader) -> float | None:
        """An answer with several choices shows a fault if any of them does. One that failed by
        being unlike stable's still shows its faults, or `empty` would never see one."""
        if not (response.succeeded or response.unlike_stable):
            return None
        check = self.source
        messages = [m for m in messages_for(check, response.answer_or_text) if _applies(check, m)]
        if not messages:
            return None
        if any(fault(check, message, lambda: exchange.request) for message in messages):
            return 1.0
        if response.unlike_stable:
            return None
        if all(message.is_empty and message.refusal is None for message in messages):
            raise Unreadable("it is empty, and so could not show the fault")
        return 0.0


def messages_for(check: Check, answer: Answer) -> tuple[Message, ...]:
    """What the check looks at. Raises Unreadable if that is missing and this is not the fault."""
    if answer.messages is not None and (check.json_path is None or check.needs_llm()):
        return answer.messages
    if check.json_path is None and check.kind in ("notJson", "violatesSchema"):
        return (Message(dump_json(answer.document)),)
    streamed_text = isinstance(answer.document, list) and isinstance(answer.prediction, str)
    usual_path = None if check.kind == "empty" or streamed_text else "$"
    try:
        value = answer.at(check.json_path or usual_path)
    except Unreadable:
        if check.kind != "empty" and check.kind not in NEEDS_TEXT:
            raise
        return (Message(),)
    if check.kind == "refusal":
        texts = [leaf for leaf in leaves(value) if isinstance(leaf, str)]
        return tuple(Message(text) for text in texts or [""])
    inner = unwrap(value)
    if inner is None or (check.kind == "empty" and is_blank(without_envelope(inner))):
        return (Message(),)
    return (Message(inner if isinstance(inner, str) else dump_json(value)),)


def _applies(check: Check, message: Message) -> bool:
    """A turn that only calls tools has no text to be JSON or to cite."""
    return check.kind not in NEEDS_TEXT or bool(message.text.strip()) or not message.tool_calls


def fault(check: Check, message: Message, request: Request) -> str | None:
    return _CHECKS[check.kind](check.chosen, message, request)


def excerpt(text: str, length: int = 120) -> str:
    return repr(text if len(text) <= length else text[:length] + "…")


def _refusal(_: object, message: Message, request: Request) -> str | None:
    if message.refusal is None and not refuses(message.text):
        return None
    return f"refuses: {excerpt(message.refusal or message.text)}"


def _empty(_: object, message: Message, request: Request) -> str | None:
    return "is empty" if message.is_empty else None


def _truncated(_: object, message: Message, request: Request) -> str | None:
    return "stops at the token limit" if message.truncated else None


def _not_json(_: object, message: Message, request: Request) -> str | None:
    try:
        parse_json(message.text, strict=True)
    except Unreadable:
        return f"is not JSON: {excerpt(message.text)}"
    return None


def _violates_schema(check: SchemaCheck, message: Message, request: Request) -> str | None:
    from rampgate.metrics.checks.schemas import violation  # Slow to import, and few plans need it.

    if unparsed := _not_json(check, message, request):
        return unparsed
    found = violation(check.json_schema, parse_json(message.text))
    return found and f"breaks the schema at {found[:200]}"


def _matches(check: PatternCheck, message: Message, request: Request) -> str | None:
    found = patterns.search(check.pattern, message.text)
    return None if found is None else f"matches {check.pattern} with {excerpt(found)}"


def _lacks(check: PatternCheck, message: Message, request: Request) -> str | None:
    found = patterns.search(check.pattern, message.text)
    return f"lacks {check.pattern}: {excerpt(message.text)}" if found is None else None


def _calls_tool(check: ToolCheck, message: Message, request: Request) -> str | None:
    call = next((call for call in message.tool_calls if check.name in (None, call.name)), None)
    return call and f"calls {call.name} with {excerpt(as_text(call.arguments))}"


def _skips_tool(check: ToolCheck, message: Message, request: Request) -> str | None:
    if _calls_tool(check, message, request):
        return None
    others = ", ".join(call.name for call in message.tool_calls)
    return f"does not call {check.name or 'a tool'}" + (f", only {others}" if others else "")


def _bad_citation(check: CitationCheck, message: Message, request: Request) -> str | None:
    cited = _citations(check, message.text)
    if not cited:
        return "cites nothing"
    if check.sources:
        given = {class_of(source) for source in leaves(find(check.sources, request()))}
    else:
        given = _citations(check, "\n".join(_prompt(request())))
    unknown = ", ".join(sorted(cited - given))
    return f"cites {excerpt(unknown)}, which it was not given" if unknown else None


def _citations(check: CitationCheck, text: str) -> set[str]:
    found = patterns.captures(check.pattern, text)
    return {class_of(source) for group in found for source in group.split(",")}


def _prompt(part: Any) -> Iterator[str]:
    """A request's text, less the model's own earlier turns: what it made up there is no source."""
    if isinstance(part, str):
        yield part
    elif isinstance(part, list):
        for item in part:
            yield from _prompt(item)
    elif isinstance(part, dict) and part.get("role") != "assistant":
        yield from _prompt(list(part.values()))


_CHECKS: dict[str, Callable[[Any, Message, Request], str | None]] = {
    "refusal": _refusal,
    "empty": _empty,
    "truncated": _truncated,
    "notJson": _not_json,
    "violatesSchema": _violates_schema,
    "matches": _matches,
    "lacks": _lacks,
    "callsTool": _calls_tool,
    "skipsTool": _skips_tool,
    "badCitation": _bad_citation,
}
