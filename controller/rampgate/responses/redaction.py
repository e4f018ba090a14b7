"""Blanks what must not leave the router, and wherever else it is repeated."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, quote_plus

from rampgate.responses.json_documents import edited, embedded, leaves
from rampgate.spec.backend import CREDENTIAL_HEADER

BLANK = "[redacted]"
END_USER_IDS = ("$.user", "$.safety_identifier", "$.metadata.user_id")
"""Where the OpenAI and Anthropic requests name a person."""

_MOST_SOUGHT = 512
_SHORTEST_TEXT = 3
_SHORTEST_NUMBER = 5
_SHORTEST_CREDENTIAL = 16
_NAMES_AN_ID = re.compile("id|user|account", re.IGNORECASE)


class Redactor:
    """For one exchange. Blank every document first, since a model repeats what it was told;
    then scrub whatever is kept."""

    def __init__(self, paths: Sequence[str], unit: str = "") -> None:
        # A stream's deltas have been put together as a message.
        self._paths = list(dict.fromkeys([*paths, *(p.replace("delta", "message") for p in paths)]))
        fields = [name for path in paths for name in re.findall(r"[^\W\d][\w-]*", path)[-1:]]
        self._field = re.compile(rf'"(?:{"|".join(fields)})"\s*:') if fields else None
        self._unit = unit
        self._secrets: set[str] = set()
        self._remember([unit, quote(unit, safe=""), quote_plus(unit)])

    def blank(self, document: Any, more_paths: Sequence[str] = ()) -> Any:
        """A copy with the policy's fields, credentials and the unit's id blanked."""
        return self._by_name(edited(document, (*self._paths, *more_paths), self._remember))

    def scrub(self, value: Any) -> Any:
        """A copy in which no blanked value appears. With too many to look for, no text does."""
        if not self._secrets:
            return value
        longest_first = sorted(self._secrets, key=len, reverse=True)

        def exactly(part: Any) -> Any:
            return BLANK if str(part) in self._secrets else part

        def scrubbed(part: Any) -> Any:
            if isinstance(part, dict):
                return {exactly(key): scrubbed(inner) for key, inner in part.items()}
            if isinstance(part, list):
                return [scrubbed(inner) for inner in part]
            if not isinstance(part, str):
                return exactly(part)
            return _without(longest_first, part) if len(longest_first) <= _MOST_SOUGHT else BLANK

        return scrubbed(value)

    def _remember(self, value: Any) -> str:
        for leaf in leaves(value):
            text = str(leaf).strip()
            shortest = _SHORTEST_TEXT if isinstance(leaf, str) else _SHORTEST_NUMBER
            if len(text) >= shortest and leaf is not False and text != BLANK:
                self._secrets |= {text, json.dumps(text)[1:-1]}
        return BLANK

    def _by_name(self, part: Any, name: str = "") -> Any:
        if isinstance(part, dict):
            return {key: self._by_name(value, key) for key, value in part.items()}
        if isinstance(part, list):
            return [self._by_name(value, name) for value in part]
        if self._unit and isinstance(part, str | int) and str(part) == self._unit:
            return BLANK if _NAMES_AN_ID.search(name) else part
        return self._text(part, name) if isinstance(part, str) else part

    def _text(self, text: str, name: str) -> str:
        if CREDENTIAL_HEADER.search(name):
            if len(text) >= _SHORTEST_CREDENTIAL:
                return self._remember(text)
            return text if name in ("key", "token") else BLANK
        # No path reaches into JSON that is cut short or set in prose, so it ends at the field.
        found = self._field and self._field.search(text)
        return text[: found.end()] + BLANK if found and embedded(text) is text else text


def _without(secrets: list[str], text: str) -> str:
    lower = text.lower()
    for secret in secrets:
        if len(secret) > 256:
            text = text.replace(secret, BLANK)
        elif secret.lower() in lower:
            # A short value is sought as a word, or "Ann" would blank part of "cannot".
            word = rf"(?<![a-z0-9]){re.escape(secret)}(?![a-z0-9])"
            text = re.sub(word if len(secret) < 8 else re.escape(secret), BLANK, text, flags=re.I)
    return text
