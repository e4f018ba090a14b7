"""Users' regular expressions, under a time limit."""

from functools import lru_cache

import regex

from rampgate.responses.json_documents import TIME_LIMIT, Unreadable

_TOO_SLOW = f"the pattern took more than {TIME_LIMIT:g}s on it"


def search(pattern: str, text: str) -> str | None:
    """The first match."""
    try:
        found = _compiled(pattern).search(text, timeout=TIME_LIMIT, concurrent=True)
    except (TimeoutError, MemoryError):
        raise Unreadable(_TOO_SLOW) from None
    return found[0] if found else None


def captures(pattern: str, text: str) -> list[str]:
    """Each match's first group, or all of it if the pattern has none."""
    compiled = _compiled(pattern)
    try:
        matches = compiled.finditer(text, timeout=TIME_LIMIT, concurrent=True)
        return [match[min(1, compiled.groups)] or "" for match in matches]
    except (TimeoutError, MemoryError):
        raise Unreadable(_TOO_SLOW) from None


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    try:
        return regex.compile(pattern)
    except regex.error:
        raise Unreadable("the pattern is no regular expression") from None
