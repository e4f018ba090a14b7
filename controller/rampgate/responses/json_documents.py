"""JSON as model servers write it, and JSONPaths into it."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import jsonpath
import msgspec
from jsonpath.function_extensions._pattern import AbstractRegexFilterFunction

from rampgate.spec.checks import unrolls_too_far

_PLAIN_PATH = re.compile(r"\$(\.[A-Za-z_]\w*|\[\d+\])*", re.ASCII)
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_decode = msgspec.json.Decoder().decode

TIME_LIMIT = 0.25
"""Seconds of processor time for one pattern or schema on one answer."""
DROP = object()
"""What a change gives to remove a field."""


class Unreadable(Exception):
    """Something gives no value. The text says why, and quotes nothing of a user's."""


class _TimedFilter(AbstractRegexFilterFunction):
    """A JSONPath's `match` or `search`, which in the library have no time limit."""

    def __init__(self, method: str) -> None:
        super().__init__(thread_safe=True)
        self._method = method

    def __call__(self, value: object, pattern: object) -> bool:
        if not (isinstance(value, str) and isinstance(pattern, str)) or unrolls_too_far(pattern):
            return False
        compiled = self.check_cache(pattern)
        return bool(compiled and getattr(compiled, self._method)(value, timeout=TIME_LIMIT))


_ENVIRONMENT = jsonpath.JSONPathEnvironment(strict=True)
_ENVIRONMENT.function_extensions.update(
    match=_TimedFilter("fullmatch"), search=_TimedFilter("search")
)
_compiled = lru_cache(maxsize=1024)(_ENVIRONMENT.compile)


def parse_json(text: bytes | str, strict: bool = False) -> Any:
    """Unless `strict`, bare NaN and Infinity pass, as TensorFlow Serving writes them."""
    try:
        return _decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        if strict:
            raise Unreadable("it is not JSON") from None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Unreadable("it is not JSON") from None


def dump_json(document: Any) -> str:
    """Compact JSON. NaN stays NaN, and half a surrogate pair stays an escape."""
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Without halves of surrogate pairs, which JSON can hold and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dump_json(value)


def embedded(text: str) -> Any:
    """The object or array that a string holds, as tool arguments and structured output do.
    Any other string is returned as it is."""
    if text.lstrip()[:1] not in ("{", "["):
        return text
    try:
        return parse_json(text)
    except Unreadable:
        return text


def find(path: str, document: Any) -> list[Any]:
    """Every value at a JSONPath."""
    steps = plain_steps(path)
    if steps is None:
        return [match.obj for match in _matches(path, document)]
    for step in steps:
        if isinstance(step, int):
            if not (isinstance(document, list) and step < len(document)):
                return []
        elif not (isinstance(document, dict) and step in document):
            return []
        document = document[step]
    return [document]


def replace(path: str, document: Any, change: Callable[[Any], Any]) -> Any:
    """The document, changed in place, with `change` applied to every value at a JSONPath."""
    for match in _matches(path, document):
        value = change(match.obj)
        if match.parent is None:
            return None if value is DROP else value
        holder: Any = match.parent.obj
        if value is DROP and isinstance(holder, dict):
            holder.pop(match.parts[-1], None)
        else:
            holder[match.parts[-1]] = None if value is DROP else value
    return document


def edited(document: Any, paths: Sequence[str], change: Callable[[Any], Any]) -> Any:
    """A copy changed at each path, also within strings that hold JSON."""

    def within(leaf: Any) -> Any:
        if not isinstance(leaf, str) or (inner := embedded(leaf)) is leaf:
            return leaf
        changed = edited(inner, paths, change)
        return leaf if changed == inner else dump_json(changed)

    if not paths:
        return document
    copy = map_leaves(document, within)
    for path in paths:
        copy = replace(path, copy, change)
    return copy


def map_leaves(document: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(document, dict):
        return {key: map_leaves(value, change) for key, value in document.items()}
    if isinstance(document, list):
        return [map_leaves(value, change) for value in document]
    return change(document)


def leaves(document: Any) -> Iterator[Any]:
    """The scalars in a document, in order."""
    if isinstance(document, dict | list):
        for value in document.values() if isinstance(document, dict) else document:
            yield from leaves(value)
    else:
        yield document


def is_blank(document: Any) -> bool:
    """Whether it holds nothing but nulls, NaNs and empty text."""
    return all(
        not leaf.strip() if isinstance(leaf, str) else leaf is None or leaf != leaf
        for leaf in leaves(document)
    )


def unwrap(value: Any) -> Any:
    """A batch of one is its only member."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def number(value: Any) -> float | None:
    """A finite number, from a number, a boolean or the text of a number."""
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


@lru_cache(maxsize=1024)
def plain_steps(path: str) -> tuple[str | int, ...] | None:
    """A path of names and indices alone, which is walked ten times faster by hand."""
    if not _PLAIN_PATH.fullmatch(path):
        return None
    return tuple(name or int(index) for name, index in _STEP.findall(path))


def _matches(path: str, document: Any) -> list[jsonpath.JSONPathMatch]:
    # The library reads a string as JSON text, so a string must be given as one.
    subject = dump_json(document) if isinstance(document, str) else document
    try:
        return list(_compiled(path).finditer(subject))
    except (jsonpath.JSONPathError, RecursionError):
        raise Unreadable(f"it is nested too deeply for {path}") from None
    except TimeoutError:
        raise Unreadable(f"the pattern in {path} took more than {TIME_LIMIT:g}s on it") from None
