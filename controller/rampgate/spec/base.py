"""What every part of the two resources has in common."""

import hashlib
import json
import re
import unicodedata
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

GROUP = "rampgate.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
REVISION_LABEL = f"{GROUP}/revision"
"""Names the revision, on its objects and on its pods."""
MODEL_LABEL = f"{GROUP}/model"
"""Names the rollout, on the pods of all its revisions and on no router."""


class FieldError(ValueError):
    """A refusal that points at a field below the model whose validator raises it."""

    def __init__(self, path: str, message: str) -> None:
        super().__init__(message)
        self.path = path


class Model(BaseModel):
    """Immutable, camelCase on the wire, and closed to unknown fields."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def dump(self) -> dict[str, Any]:
        """The JSON form, as Kubernetes and the admin API carry it."""
        return self.model_dump(mode="json", exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, and none of the original's cached properties. mypy
        checks the changes against the fields, through tools/mypy_replace.py."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        if unknown := changes.keys() - fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        return cast(Self, self.model_construct(**fields | changes))


class Choice(Model):
    """A model in which exactly one of the fields named in `choices` is set."""

    choices: ClassVar[tuple[str, ...]]

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        chosen = [to_camel(name) for name in self.choices if getattr(self, name) is not None]
        if len(chosen) > 1:
            raise ValueError(f"has {' and '.join(chosen)}; keep only one")
        if not chosen:
            names = ", ".join(map(to_camel, self.choices))
            raise ValueError(f"needs one of {names} (write {{}} for one that has no settings)")
        return self

    @cached_property
    def kind(self) -> str:
        """The chosen field's name, as users write it."""
        return next(to_camel(name) for name in self.choices if getattr(self, name) is not None)

    @cached_property
    def chosen(self) -> Any:
        """The chosen field's value."""
        return next(value for name in self.choices if (value := getattr(self, name)) is not None)


class Empty(Model):
    """A choice that has no settings: `{}`."""


def digest(value: object) -> str:
    """A short hash of a JSON value that ignores key order and tells 1.0 from 1 no more than
    the API server does."""
    plain = json.loads(json.dumps(value), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def _json_path(text: str) -> str:
    import jsonpath  # Slow to import, and most commands read no path.

    try:
        jsonpath.compile(text, strict=True)
    except (jsonpath.JSONPathError, RecursionError) as error:
        cause = getattr(error, "message", "nested too deeply")
        raise ValueError(f"{text!r} is no JSONPath ({cause}); write one like $.a.b[0]") from None
    return text


def _pattern(text: str) -> str:
    import regex

    try:
        regex.compile(text)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{text!r} is no regular expression: {error}") from None
    return text


def _name(text: str) -> str:
    name = unicodedata.normalize("NFC", text)
    letters = "".join(c for c in name if not unicodedata.category(c).startswith("M"))
    if not re.fullmatch(r"\w([\w.:/+ -]*\w)?", letters):
        raise ValueError("may hold letters, digits and _, and between them spaces and . : / + -")
    return name


Name = Annotated[str, Field(min_length=1, max_length=63), AfterValidator(_name)]
ObjectName = Annotated[
    str, Field(min_length=1, max_length=253, pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")
]
HeaderName = Annotated[
    str, Field(min_length=1, max_length=256, pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")
]
UrlPath = Annotated[str, Field(max_length=2048, pattern=r"^/[!-~]*$")]
Text = Annotated[str, Field(min_length=1, max_length=4096)]
JsonPath = Annotated[str, Field(max_length=1024), AfterValidator(_json_path)]
Pattern = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_pattern)]
