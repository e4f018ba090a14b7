"""Where a JSON answer holds something, so that it can be compared with stable's answers."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from rampgate.responses.incidental import without_envelope
from rampgate.responses.json_documents import is_blank

_MOST_FIELDS = 32
_MOST_ROWS = 8
_LONGEST_NAME = 64
_STATUS_FIELD = re.compile(
    r"(status|ret|return|result|response|err|error|http)?_?code|status|state|success|ok|errno|ret",
    re.IGNORECASE,
)
_MESSAGE_FIELD = re.compile(r"(status|ret|err|error)?_?(msg|message)|reason|detail", re.IGNORECASE)
_SERVICE_FIELD = re.compile(
    r"(api_?)?version|model(_?(name|id))?|meta(data)?|usage|object|id|errors?", re.IGNORECASE
)


class Shape(NamedTuple):
    """A field is written `.score` in an object, `[].score` in a list's rows, and by its type where
    it has no name: `number`, `[]number`."""

    fields: tuple[str, ...] = ()
    """Those that hold a value. There are none in a blank answer."""
    envelope: tuple[str, ...] = ()
    """Fields that a server fills in even if its model is dead. They are among `fields` only where
    the answer has no others."""
    outline: str = ""
    """The first field's place and type without its name, which is all that two maps share."""


BLANK = Shape()


def shape_of(document: Any, is_error: Callable[[Any], bool]) -> Shape:
    """A field that holds only an error, nulls or empty values holds nothing."""
    content: dict[str, Any] = {}
    envelope: dict[str, Any] = {}
    place = "[]" if isinstance(document, list) else ""
    for row in islice(_rows(document), _MOST_ROWS):
        if not isinstance(row, dict):
            content[place + _type_of(row)] = row
            continue
        held = (item for item in row.items() if not (is_blank(item[1]) or is_error(item[1])))
        filled = dict(islice(held, _MOST_FIELDS))
        said = _content_names(filled)
        for name, value in filled.items():
            found = content if name in said else envelope
            found[f"{place}.{name[:_LONGEST_NAME]}"] = value
    fields = content or envelope
    if not fields:
        return BLANK
    first, value = next(iter(fields.items()))
    outline = f"{place}.* {_type_of(value)}" if "." in first else first
    return Shape(tuple(fields)[:_MOST_FIELDS], tuple(envelope)[:_MOST_FIELDS], outline)


def _rows(document: Any) -> Iterator[Any]:
    if isinstance(document, list):
        for row in document:
            yield from _rows(row)
    elif not is_blank(document) and document != "[DONE]":
        yield document


def _content_names(row: dict[str, Any]) -> set[str]:
    """A `message` is the answer itself, except beside a status."""
    statuses = set(filter(_STATUS_FIELD.fullmatch, row))
    messages = set(filter(_MESSAGE_FIELD.fullmatch, row)) if statuses else set()
    names = {name for name in without_envelope(row) if not _SERVICE_FIELD.fullmatch(name)}
    return names - statuses - messages


def _type_of(value: Any) -> str:
    names = {dict: "object", list: "list", str: "text", bool: "boolean"}
    return names.get(type(value), "number")
