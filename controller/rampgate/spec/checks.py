"""Faults in an answer that code can see."""

import re
from itertools import chain
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from rampgate.spec.base import Choice, Empty, JsonPath, Model, Name, Pattern
from rampgate.spec.sources import Source

MOST_UNROLLED = 50_000
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{(\d+)[,\d]*\}|.", re.DOTALL)


def unrolls_too_far(pattern: str) -> bool:
    """The regex module writes out counted repeats as it compiles, with no time limit, so twenty
    characters can take gigabytes."""
    sizes = [0]
    last = 0
    for part in _PATTERN_PART.finditer(pattern):
        if part[1]:
            sizes[-1] += last * max(int(part[1][:9]) - 1, 0)
            last *= max(int(part[1][:9]), 1)
        elif part[0] == "(":
            sizes.append(0)
        elif not part[0].isspace():
            last = sizes.pop() if part[0] == ")" and sizes[1:] else 1
            sizes[-1] += last
    return sum(sizes) > MOST_UNROLLED


def _small(pattern: object) -> object:
    if isinstance(pattern, str) and unrolls_too_far(pattern[:8192]):
        raise ValueError(f"repeats more than {MOST_UNROLLED:,} times in all; lower its counts")
    return pattern


SmallPattern = Annotated[Pattern, BeforeValidator(_small)]


class PatternCheck(Model):
    pattern: SmallPattern
    """A regular expression, searched for anywhere in the answer's text."""


class SchemaCheck(Model):
    json_schema: dict[str, Any] = Field(alias="schema")
    """A JSON Schema. References to other documents are not followed."""

    @field_validator("json_schema")
    @classmethod
    def _is_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        import jsonschema  # Slow to import, and few policies hold a schema.

        try:
            jsonschema.validators.validator_for(schema).check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"is no JSON Schema: {error.message}") from None
        if _mentions(schema, "unevaluatedProperties") and _mentions(schema, "patternProperties"):
            raise ValueError(
                "has unevaluatedProperties and patternProperties, which together cannot be "
                "checked in bounded time; use additionalProperties"
            )
        keyed = [p for p in _mentions(schema, "patternProperties") if isinstance(p, dict)]
        for pattern in chain(_mentions(schema, "pattern"), *keyed):
            _small(pattern)
        for reference in _mentions(schema, "$ref"):
            if isinstance(reference, str) and reference[:1] != "#" and not _mentions(schema, "$id"):
                raise ValueError(f"refers to {reference}, which is not fetched; put it in $defs")
        return schema


def _mentions(part: Any, keyword: str) -> list[Any]:
    """The keyword's values, at any depth."""
    if isinstance(part, list):
        return [found for item in part for found in _mentions(item, keyword)]
    if not isinstance(part, dict):
        return []
    return ([part[keyword]] if keyword in part else []) + _mentions(list(part.values()), keyword)


class ToolCheck(Model):
    name: Name | None = None
    """The tool's name. Without it, any tool."""


class CitationCheck(Model):
    pattern: SmallPattern = r"\[([^\[\]\s,]{1,64}(?:, ?[^\[\]\s,]{1,64})*)\](?!\()"
    """Finds citations, such as [3] or [a, b]; its first group holds the sources' ids."""
    sources: JsonPath | None = None
    """The given sources' ids in the request. Without it, `pattern` finds them in the prompt."""


class Check(Choice, Source):
    """One kind of fault. The metric is the share of answers that show it."""

    better = "lower"
    adds_up = True
    choices = (
        "refusal", "empty", "truncated", "not_json", "violates_schema",
        "matches", "lacks", "calls_tool", "skips_tool", "bad_citation",
    )  # fmt: skip

    refusal: Empty | None = None
    """The model declines to answer."""
    empty: Empty | None = None
    """The answer has neither text nor a tool call."""
    truncated: Empty | None = None
    """The answer stopped at the token limit."""
    not_json: Empty | None = None
    """The answer's text is not JSON."""
    violates_schema: SchemaCheck | None = None
    """The answer's text is not JSON that fits the schema."""
    matches: PatternCheck | None = None
    """The answer's text matches the pattern."""
    lacks: PatternCheck | None = None
    """The answer's text does not match the pattern."""
    calls_tool: ToolCheck | None = None
    """The answer calls the tool."""
    skips_tool: ToolCheck | None = None
    """The answer does not call the tool."""
    bad_citation: CitationCheck | None = None
    """The answer cites nothing, or cites a source that it was not given."""

    json_path: JsonPath | None = None
    """Where the text is in the answer, if not where the protocol puts it."""

    def needs_llm(self) -> bool:
        return self.kind in ("truncated", "callsTool", "skipsTool")
