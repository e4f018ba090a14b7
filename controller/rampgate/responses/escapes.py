"""Text with its JSON, percent and HTML escapes undone, and the way back to where each part was."""

import html
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from urllib.parse import unquote

DEEPEST = 4
"""How often a text may have been escaped."""

_ESCAPE = re.compile(
    r"""\\(?:[nrt"'/\\]|u[dD][89abAB]HH\\u[dD][c-fC-F]HH|uHHHH|xHH)
      | %(?:[0-7]H|[c-fC-F]H(?:%[89abAB]H){1,3})
      | &(?:amp|quot|apos|lt|gt|\#[0-9]{1,6}|\#[xX]H{1,5});""".replace("H", "[0-9a-fA-F]"),
    re.VERBOSE,
)

Origin = Callable[[int], int]
"""From a position in an unescaped text to that in the text as it was written."""


def readings(text: str) -> Iterator[tuple[str, Origin]]:
    """The text itself, and then with each layer of escapes undone."""
    origin: Origin = int
    yield text, origin
    for _ in range(DEEPEST):
        if not _ESCAPE.search(text):
            return
        text, origin = _unescaped(text, origin)
        yield text, origin


def _unescaped(text: str, outer: Origin) -> tuple[str, Origin]:
    positions: list[int] = []
    saved = [0]

    def undo(found: re.Match[str]) -> str:
        positions.append(found.start() - saved[-1])
        saved.append(saved[-1] + len(found[0]) - 1)
        return _character(found[0])[:1] or " "

    return _ESCAPE.sub(undo, text), lambda at: outer(at + saved[bisect_left(positions, at)])


def _character(escape: str) -> str:
    if escape[0] == "%":
        return unquote(escape)
    if escape[0] == "&":
        return html.unescape(escape)
    return "'" if escape[1] == "'" else str(json.loads(f'"{escape}"'.replace("x", "u00")))
