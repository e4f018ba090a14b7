"""Users' JSON Schemas, under a time limit and with no reference fetched."""

import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from rampgate.metrics.checks.patterns import search
from rampgate.responses.json_documents import TIME_LIMIT, Unreadable, dump_json, map_leaves

Keyword = Callable[[Any, Any, Any, Any], Any]
_deadline: ContextVar[float] = ContextVar("deadline")


def violation(schema: dict[str, Any], document: Any) -> str | None:
    """Where and how a document first breaks the schema."""
    validator = _validator(dump_json(schema))
    _deadline.set(time.thread_time() + TIME_LIMIT)
    try:
        error = next(validator.iter_errors(document), None)
    except Unresolvable:
        raise Unreadable("the schema has a reference that leads nowhere within it") from None
    except (RecursionError, ArithmeticError, ValueError, TypeError, AttributeError):
        raise Unreadable("the schema cannot be applied to it") from None
    return error and f"{error.json_path}: {error.message}"


@lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    draft = validators.validator_for(json.loads(text), Draft202012Validator)
    keywords = dict(draft.VALIDATORS) | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
    }
    timed = validators.extend(draft, {name: _timed(check) for name, check in keywords.items()})  # type: ignore[no-untyped-call]
    return timed(json.loads(text, object_hook=_without_draft), registry=Registry())


def _without_draft(part: dict[str, Any]) -> dict[str, Any]:
    """At a `$schema` the library would go back to its own keywords, which have no time limit."""
    if isinstance(part.get("$schema"), str):
        del part["$schema"]
    return part


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise Unreadable(f"the schema took more than {TIME_LIMIT:g}s on it")


def _timed(keyword: Keyword) -> Keyword:
    def check(validator: Any, value: Any, instance: Any, schema: Any) -> Any:
        _check_time()
        return keyword(validator, value, instance, schema)

    return check


def _fits(pattern: str, text: str) -> bool:
    _check_time()
    return search(pattern, text) is not None


def _pattern(_: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _fits(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, patterns: Any, instance: Any, schema: Any
) -> Iterator[ValidationError]:
    for name in instance if isinstance(instance, dict) else ():
        for pattern, part in patterns.items():
            if _fits(pattern, name):
                yield from validator.descend(instance[name], part, path=name)


def _additional_properties(
    validator: Any, allowed: Any, instance: Any, schema: Any
) -> Iterator[ValidationError]:
    named = schema.get("properties", ())
    patterns = schema.get("patternProperties", ())
    for name in instance if isinstance(instance, dict) else ():
        if name in named or any(_fits(pattern, name) for pattern in patterns):
            continue
        if allowed is False:
            yield ValidationError(f"{name!r} is not allowed")
        else:
            yield from validator.descend(instance[name], allowed, path=name)


def _unique_items(_: Any, unique: bool, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """The library compares every pair of objects."""
    if unique and isinstance(instance, list):
        items = map_leaves(instance, lambda v: int(v) if type(v) is float and v.is_integer() else v)
        if len({json.dumps(item, sort_keys=True) for item in items}) < len(items):
            yield ValidationError("has the same item twice")
