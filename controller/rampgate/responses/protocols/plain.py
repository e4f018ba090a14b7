"""Protocol `json`: any service. The whole answer is the prediction.

No specification says how such a service fails. What can only be a failure is an error. What may
also be a prediction, such as a number under `error`, is an anomaly, which stable's answers settle.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from rampgate.responses.answer import Answer, ProtocolParser, error_text
from rampgate.responses.endings import PENDING, ending_of, with_endings
from rampgate.responses.json_documents import embedded, is_blank, leaves, number
from rampgate.responses.shapes import BLANK, shape_of
from rampgate.responses.streams import AssembledStream, EndMarks, ServerEvent

_ERROR_FIELDS = ("error", "error_message", "errorMessage")
_SUSPECT_FIELDS = (*_ERROR_FIELDS, "errors", "error_code", "errorCode", "exception")
_KIND_FIELDS = ("type", "object", "event", "status")
_FAILED_KINDS = ("error", "failed", "failure", "response.failed")
_SUCCESS_FIELDS = ("success", "ok")
_CODE_FIELDS = ("code", "status", "status_code", "statusCode")
_FAILING_CODE = re.compile(r"[45]\d\d")
_WAITING = (*PENDING, "pending", "processing")
_ENDING_FIELDS = ("finish_reason", "stop_reason", "done_reason")
_TELLING_FIELDS = frozenset({"detail", "details", "choices"}).union(
    _SUSPECT_FIELDS, _KIND_FIELDS, _SUCCESS_FIELDS, _CODE_FIELDS, _ENDING_FIELDS
)
_NO_ERROR = ("", "none", "null", "false", "ok", "success", "no error")
_SENTINEL = re.compile(r"\W*(done|end|eos|eof|stop|finished)[\w\]>|]*", re.IGNORECASE)
_CLOSING_EVENTS = 3
"""A stream's end may be followed by its usage or a ping."""


def assemble(events: Iterable[ServerEvent], stream: AssembledStream) -> None:
    """A stream is the list of its events."""
    documents = stream.document = []
    names = []
    for event in events:
        stream.saw_token(event)
        document = embedded(event.data.decode(errors="replace"))
        documents.append(document)
        names.append(event.name)
        if event.name == b"error" or _is_error(document):
            stream.error = _error_text(document)
    if not documents:
        stream.finished = True
        return
    closing = map(_marks, names[-_CLOSING_EVENTS:], documents[-_CLOSING_EVENTS:])
    first = _marks(names[0], documents[0]) if documents[1:] else None
    stream.marks = EndMarks(first, frozenset().union(*closing))
    flags = [each["done"] for each in documents if _is_ollamas(each)]
    of_objects = isinstance(documents[0], dict) or len(documents) == 1
    cut_short = of_objects and _is_cut_object(documents[-1])
    stream.finished = not (cut_short or (flags and flags[-1] is False))
    stream.open_ended = not (flags and flags[-1] is True) and documents[-1] != "[DONE]"


def _marks(name: bytes, document: Any) -> frozenset[str]:
    """What could tell this event from a stream's others: its name, its kind and its set fields."""
    marks = [f"event {name.decode(errors='replace')}"] if name else []
    if isinstance(document, dict):
        marks += [f"field {field}" for field, value in document.items() if value]
        marks += [f"{f} {document[f]}" for f in _KIND_FIELDS if isinstance(document.get(f), str)]
        marks += ["ending" for ending in _endings(document) if ending]
    elif isinstance(document, str) and _SENTINEL.fullmatch(document[:64]):
        marks.append(f"text {document}")
    return frozenset(mark[:64] for mark in marks[:64])


def _is_ollamas(event: Any) -> bool:
    """`done` may also be a field of what is predicted, such as a task."""
    if not (isinstance(event, dict) and "done" in event):
        return False
    return event["done"] is True or "response" in event or "message" in event


def _is_cut_object(document: Any) -> bool:
    return isinstance(document, str) and document.startswith("{")


def interpret(document: Any) -> Answer:
    rows = document if isinstance(document, list) else [document]
    prediction = _prediction(document)
    shape = BLANK if is_blank(prediction) else shape_of(document, _is_error)
    answer = Answer(document, prediction=prediction, shape=shape)
    if rows and all(map(_is_error, rows)):
        return replace(answer, error=_error_text(rows[0]))
    if isinstance(document, dict) and document.get("object") == "response":
        answer = replace(answer, pending=document.get("status") in PENDING)
    telling = [row for row in rows if _may_tell(row)]
    found = {anomaly for row in telling for anomaly in _anomalies(row)}
    if isinstance(document, dict) and document.get("done") is False:
        found.add("it is not done")
    if found:
        answer = replace(answer, anomalies=tuple(sorted(found)))
    return with_endings(answer, (ending for row in telling for ending in _endings(row)))


def _prediction(document: Any) -> Any:
    """Ollama's stream predicts its text, however that is cut into events."""
    if not (isinstance(document, list) and document):
        return document
    pieces = []
    for event in document:
        if not _is_ollamas(event):
            return document
        message = event.get("message")
        if isinstance(message, dict) and not message.get("tool_calls"):
            pieces.append(message.get("content"))
        else:
            pieces.append(event.get("response", None if message or not pieces else ""))
    return "".join(map(str, pieces)) if all(isinstance(p, str) for p in pieces) else document


def _may_tell(document: Any) -> bool:
    return isinstance(document, dict) and not _TELLING_FIELDS.isdisjoint(document)


def holds_error(prediction: Any) -> bool:
    rows = prediction if isinstance(prediction, list) else [prediction]
    return any(_is_error(row) for row in rows if isinstance(row, dict))


def _is_error(document: Any) -> bool:
    if not _may_tell(document):
        return False
    if document.get("message") and any(document.get(f) in _FAILED_KINDS for f in _KIND_FIELDS):
        return True
    errors = [document[field] for field in _ERROR_FIELDS if _is_set(document.get(field))]
    return any(not _may_be_error_bar(error, alone=len(document) == 1) for error in errors)


def _is_set(value: Any) -> bool:
    return any(
        leaf.strip().lower() not in _NO_ERROR if isinstance(leaf, str) else leaf
        for leaf in leaves(value)
    )


def _may_be_error_bar(error: Any, alone: bool) -> bool:
    if error is True or (alone and isinstance(error, int)):
        return False
    if isinstance(error, dict) and any(_is_set(error.get(f)) for f in ("message", "code")):
        return False
    figures = (leaf.strip("±% ") if isinstance(leaf, str) else leaf for leaf in leaves(error))
    return any(number(figure) is not None for figure in figures)


def _error_text(document: Any) -> str:
    return error_text(document.get("error") if isinstance(document, dict) else None)


def _anomalies(document: dict[str, Any]) -> Iterator[str]:
    if _is_error(document):
        yield "a row of it reports an error"
    for field in _SUSPECT_FIELDS:
        if field in document and _is_set(document[field]):
            yield f"its `{field}` is set"
    for field in _KIND_FIELDS:
        if isinstance(kind := document.get(field), str) and kind.lower() in _FAILED_KINDS:
            yield f"its `{field}` is {kind.lower()}"
    for field in _SUCCESS_FIELDS:
        if document.get(field) is False:
            yield f"its `{field}` is false"
    for field in _CODE_FIELDS:
        if isinstance(code := document.get(field), int | str) and _FAILING_CODE.fullmatch(
            str(code)
        ):
            yield f"its `{field}` is a failing HTTP status"
    if document.get("status") in _WAITING and document.get("object") != "response":
        yield "its `status` says that it is not done"
    if document.keys() == {"detail"}:  # FastAPI's form of an error.
        yield "it has only a `detail`"


def _endings(document: dict[str, Any]) -> list[str]:
    """Those of the language model servers that are often put behind this protocol."""
    choices = document.get("choices")
    parts = [document.get("details"), *(choices if isinstance(choices, list) else ())]
    found = [document.get(field) for field in _ENDING_FIELDS]
    found += [part.get("finish_reason") for part in parts if isinstance(part, dict)]
    return [ending_of(ending) for ending in found if isinstance(ending, str | dict)]


PARSER = ProtocolParser(("*",), assemble, interpret)
