"""The one redaction: blanks what must not be kept, and wherever else an exchange repeats it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, takewhile
from operator import eq
from typing import Any

from rampgate.responses import secret_patterns
from rampgate.responses.escapes import Origin, readings
from rampgate.responses.json_documents import (
    Unreadable,
    as_text,
    dump_json,
    edited,
    embedded,
    find,
    leaves,
    parse_json,
)
from rampgate.responses.secret_names import (
    BLANK,
    NO_SECRETS,
    Secrecy,
    could_be_password,
    is_secret,
    secrecy_of,
)
from rampgate.responses.secret_patterns import Span, is_card_number, lowered

VERSION = 1
"""Marks what this redaction has been applied to."""
CUT = " [… cut …] "
WITHHELD = "[withheld: it could not be redacted]"
LONGEST_TEXT = 2**17
"""Of a longer string, only the start and the end are read and kept."""
MOST_WORK = 3_000_000
"""For one exchange, in about the time that it takes to read a character."""

_VALUE_WORK = 16
_SHORTEST_TEXT = 3
_SHORTEST_NUMBER = 5
_SHORTEST_IN_A_WORD = 8
_SHORTEST_START = 12
_LEAST_CARD = 10**12
_NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,18}|0)(?:\.[0-9]{1,20})?")
_NAMES_AN_ID = re.compile("id|user|account", re.IGNORECASE)
_NAME_FIELDS = ("name", "key", "field", "header", "type", "label", "Name", "Key")
_VALUE_FIELDS = ("value", "values", "data", "Value", "access", "refresh")
_TOKEN_FIELDS = ("token", "bytes", "top_logprobs")
_SCHEMA_FIELDS = frozenset(
    {"type", "description", "title", "format", "pattern", "$ref", "anyOf", "oneOf", "required"}
    | {"properties", "items", "minLength", "maxLength"}
)
_CODE_BLOCK = re.compile(r"```\w*+([^`]*+)```")

_Place = tuple[Any, Any]
"""An object or a list, and a key or an index of it."""


class Redactor:
    """For one exchange. Blank every document first, since a model repeats what it was told; then
    scrub whatever is kept. Both raise Unreadable once the exchange has taken too much work."""

    def __init__(
        self,
        paths: Sequence[str] = (),
        credentials: Iterable[str] = (),
        unit: str = "",
        credentials_unknown: bool = False,
    ) -> None:
        """With `credentials_unknown`, whatever could be one is blanked."""
        # A stream's deltas have been put together as a message.
        self._paths = list(dict.fromkeys([*paths, *(p.replace("delta", "message") for p in paths)]))
        fields = "|".join(name for path in paths for name in _names_in(path)[-1:])
        self._fields = re.compile(rf"""["'](?:{fields})["']\s*+:\s*+""") if fields else None
        self._unit = unit
        self._credentials_unknown = credentials_unknown
        self._sought: dict[str, str] = {}
        """Each value to blank, in lower case, with the start of it that is searched for."""
        self._numbers: set[float] = set()
        """Those of them that are numbers."""
        self._read: dict[str, tuple[list[Span], list[tuple[str, Origin]]]] = {}
        """By text: the secrets that it shows by itself, and its readings in lower case."""
        self._work = 0
        self._remember(unit)
        for credential in credentials:
            self.remember_secret(credential)

    def blank(self, document: Any, more_paths: Sequence[str] = ()) -> Any:
        """A copy with the policy's fields, secrets' fields and the unit's id blanked. The secrets
        within its texts are only noted."""
        paths = [*self._paths, *more_paths]
        if isinstance(document, list):  # It may be a stream's events.
            paths += [f"$[*]{path[1:]}" for path in self._paths]
        copy = self._blanked(edited(document, paths, self._blank_field))
        for places in _split_texts(copy):
            self._secrets_in("".join(holder[key] for holder, key in places))
        return copy

    def scrub(self, value: Any) -> Any:
        """A copy in which no secret appears, whole or in pieces. It spoils `value`."""
        for places in _split_texts(value):
            self._scrub_pieces(places)
        return self._scrubbed(value)

    def text(self, text: str) -> str:
        """For a sentence that may quote the exchange."""
        try:
            return str(self.scrub(self.blank(text)))
        except (Unreadable, RecursionError):
            return WITHHELD

    def _charge(self, work: int) -> None:
        self._work += work
        if self._work > MOST_WORK:
            raise Unreadable("it is too large to redact")

    def _blank_field(self, value: Any) -> str:
        self._blanked(value)  # An answer may repeat a secret in it without the rest.
        return self._remember(value)

    def _remember(self, value: Any) -> str:
        for leaf in leaves(value):
            text = lowered(str(leaf).strip())
            shortest = _SHORTEST_TEXT if isinstance(leaf, str) else _SHORTEST_NUMBER
            if len(text) >= shortest and leaf is not False and text != BLANK:
                for form in (text, text.replace(" ", "+")):
                    self._sought.setdefault(form, form)
                if _NUMBER.fullmatch(text):
                    self._numbers.add(parse_json(text))
        return BLANK

    def remember_secret(self, value: str) -> None:
        """A key is sought by its start, since an answer may be cut short within it."""
        text = lowered(value.strip())
        if text not in NO_SECRETS:
            self._remember(text)
            if len(text) > _SHORTEST_START and could_be_password(text) and "://" not in text:
                self._sought[text] = text[:_SHORTEST_START]

    def _blanked(self, part: Any, name: str = "", secrecy: Secrecy = Secrecy.NONE) -> Any:
        self._charge(_VALUE_WORK)
        if isinstance(part, dict):
            return self._blanked_object(part, secrecy)
        if isinstance(part, list):
            if secrecy is not Secrecy.ALWAYS and not _NAMES_AN_ID.search(name) and _is_vector(part):
                self._charge(len(part) * 4)
                return part
            if _is_pair(part):
                return [part[0], self._blanked(part[1], name, secrecy_of(part[0]))]
            return [self._blanked(value, name, secrecy) for value in part]
        if self._unit and str(part) == self._unit and _NAMES_AN_ID.search(name):
            return BLANK
        if type(part) is int and secrecy is Secrecy.ALWAYS and part >= 100:
            return self._remember(part)
        if not isinstance(part, str):
            return part
        if is_secret(part, secrecy):
            for form in (part, part.removeprefix("Bearer ").removeprefix("Basic ")):
                self.remember_secret(form)
            # A `token` may be one piece of a secret, whose others are found only beside it.
            if secrecy is Secrecy.ALWAYS:
                return BLANK
        if len(part) <= LONGEST_TEXT and (inner := embedded(part)) is not part:
            blanked = self._blanked(inner)
            part = part if blanked == inner else dump_json(blanked)
        part = cut(part, LONGEST_TEXT)
        self._secrets_in(part)
        return part

    def _blanked_object(self, part: dict[str, Any], outer: Secrecy) -> dict[str, Any]:
        names = [name for field in _NAME_FIELDS if isinstance(name := part.get(field), str)]
        paired = max([outer, *map(secrecy_of, names)])
        copy = {}
        for key, value in part.items():
            if key in _TOKEN_FIELDS and "logprob" in part:
                copy[key] = value  # Such a token is no credential, and `_split_texts` joins them.
                continue
            secrecy = secrecy_of(key)
            if outer is Secrecy.ALWAYS and key not in _SCHEMA_FIELDS:
                secrecy = outer
            elif key in _VALUE_FIELDS:
                secrecy = paired
            if key == "data" and _is_table(part):
                value = [self._blanked_row(part["columns"], row) for row in value]
            copy[key] = self._blanked(value, key, secrecy)
        return copy

    def _blanked_row(self, columns: list[Any], row: list[Any]) -> list[Any]:
        return [
            self._blanked(cell, str(name), secrecy_of(str(name)))
            for name, cell in zip(columns, row, strict=True)
        ]

    def _secrets_in(self, text: str) -> tuple[list[Span], list[tuple[str, Origin]]]:
        if text not in self._read:
            spans: list[Span] = []
            lower = []
            for reading, origin in readings(text):
                self._charge(len(reading) + _VALUE_WORK)
                lower.append((lowered(reading), origin))
                for start, end in self._found(reading):
                    self._charge(_VALUE_WORK)
                    spans.append((origin(start), origin(end)))
            self._read[text] = spans, lower
        return self._read[text]

    def _found(self, text: str) -> Iterator[Span]:
        """What the text shows to be secret, which is remembered too."""
        for start, end in (*secret_patterns.secrets_in(text), *self._policy_fields(text)):
            yield start, end
            value = text[start:end]
            # In `your password: click here` it was a word of the sentence.
            if not (len(value) < 7 and value.isalpha() and text[end : end + 1] == " "):
                for leaf in leaves(embedded(value)):
                    if isinstance(leaf, str):
                        self.remember_secret(leaf)
        if self._credentials_unknown:
            yield from secret_patterns.opaque_words_in(text)

    def _policy_fields(self, text: str) -> Iterator[Span]:
        """No path reaches into JSON that is cut short or set in prose, so there a field goes by
        its last name. In a code block in which a path finds something, only that goes."""
        if not (self._fields and self._fields.search(text)) or embedded(text) is not text:
            return
        blocks = [(0, 0, set[str]())]
        for block in _CODE_BLOCK.finditer(text):
            self._charge(_VALUE_WORK * len(self._paths))
            document = embedded(block[1])
            if found := [value for path in self._paths for value in find(path, document)]:
                blocks.append((*block.span(), set(map(as_text, found))))
        for start, end in secret_patterns.fields_in(text, self._fields):
            self._charge(len(blocks))
            value = text[start:end]
            is_plain = "\\" not in value and value[0] not in "[{" and text[start - 1] == '"'
            wanted = next((found for first, last, found in blocks if first < start < last), None)
            if wanted is None or value in wanted or not is_plain:
                yield start, end

    def _spans(self, text: str) -> list[Span]:
        """Of all that must go from a text, in order and apart."""
        shown, lower = self._secrets_in(text)
        spans = list(shown)
        for reading, origin in lower:
            self._charge(len(self._sought) * (1 + len(reading) // 100))
            for value, start in self._sought.items():
                if start in reading:
                    spans += [(origin(a), origin(b)) for a, b in self._repeats(value, reading)]
        apart: list[Span] = []
        for first, last in sorted(spans):
            if apart and first <= apart[-1][1]:
                apart[-1] = apart[-1][0], max(last, apart[-1][1])
            else:
                apart.append((first, last))
        return apart

    def _repeats(self, value: str, text: str) -> Iterator[Span]:
        start = self._sought[value]
        at = text.find(start)
        while at >= 0:
            self._charge(_VALUE_WORK + len(value))
            length = len([*takewhile(bool, map(eq, value, text[at : at + len(value)]))])
            ends_word = not _in_word(text, at + length)
            # A short value is sought as a word, or "Ann" would blank part of "cannot".
            if len(value) < _SHORTEST_IN_A_WORD:
                counts = ends_word and not _in_word(text, at - 1)
            else:
                counts = ends_word or length == len(value)
            if counts:
                yield at, at + length
            at = text.find(start, at + (length if counts else 1))

    def _scrubbed(self, part: Any) -> Any:
        if isinstance(part, dict):
            return {self._scrubbed(key): self._scrubbed(value) for key, value in part.items()}
        if isinstance(part, list):
            is_small = _is_vector(part) and max(part, default=0) < _LEAST_CARD
            return (
                part
                if is_small and self._numbers.isdisjoint(part)
                else [*map(self._scrubbed, part)]
            )
        if isinstance(part, str):
            return _without(part, self._spans(part))
        if type(part) not in (int, float):
            return part
        is_card = _LEAST_CARD < part < 1e19 and part % 1 == 0 and is_card_number(str(int(part)))
        return BLANK if is_card or part in self._numbers else part

    def _scrub_pieces(self, places: list[_Place]) -> None:
        pieces = [holder[key] for holder, key in places]
        spans = self._spans("".join(pieces))
        for (holder, key), end in zip(places, accumulate(map(len, pieces)), strict=True):
            self._charge(1 + len(spans))
            start = end - len(holder[key])
            own = [(max(a - start, 0), b - start) for a, b in spans if a < end and b > start]
            if own and isinstance(holder, dict) and "logprob" in holder:
                holder.clear()  # Its bytes, and the likeliest tokens, would spell it too.
                holder[key] = BLANK
            elif own:
                holder[key] = _without(holder[key], own)


def cut(text: str, most: int) -> str:
    """The start and the end of a text that is too long."""
    half = (most - len(CUT)) // 2
    return text if len(text) <= most else text[:half] + CUT + text[-half:]


def _names_in(path: str) -> list[str]:
    return re.findall(r"[^\W\d][\w-]*", re.sub(r"\[\s*\?[^]]*\]", "", path))


def _is_vector(part: list[Any]) -> bool:
    return set(map(type, part)) <= {int, float}


def _is_pair(part: list[Any]) -> bool:
    """As headers are often listed. Two names, as in a schema's `required`, are no pair."""
    is_two_texts = len(part) == 2 and all(isinstance(each, str) for each in part)
    return is_two_texts and could_be_password(part[1].removeprefix("Bearer "))


def _is_table(part: dict[str, Any]) -> bool:
    """A data frame in the `split` form of pandas and MLflow, with a secret's column."""
    columns, rows = part.get("columns"), part["data"]
    return (
        isinstance(columns, list)
        and isinstance(rows, list)
        and any(secrecy_of(str(name)) is not Secrecy.NONE for name in columns)
        and all(isinstance(row, list) and len(row) == len(columns) for row in rows)
    )


def _in_word(text: str, index: int) -> bool:
    return 0 <= index < len(text) and text[index].isascii() and text[index].isalnum()


def _without(text: str, spans: list[Span]) -> str:
    starts = (0, *(end for _, end in spans))
    ends = (*(start for start, _ in spans), len(text))
    return BLANK.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _split_texts(document: Any) -> list[list[_Place]]:
    """Where a text may lie in pieces: at one place in each of a stream's events, or in tokens."""
    groups: dict[tuple[str, ...], list[_Place]] = defaultdict(list)

    def visit(holder: Any, path: tuple[str, ...], is_split: bool) -> None:
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            name = key if isinstance(key, str) else ""
            splits = is_split or "token" in name or name == "logprobs"
            if isinstance(value, dict) or (isinstance(value, list) and not _is_vector(value)):
                visit(value, (*path, name), splits)
            elif splits and isinstance(value, str) and name != "id":
                groups[(*path, name)].append((holder, key))

    if isinstance(document, dict | list):
        visit(document, (), isinstance(document, list))
    return [places for places in groups.values() if len(places) > 1]
