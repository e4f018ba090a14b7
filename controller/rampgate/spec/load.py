"""Resources from files and from the API server, or an error that says what to change."""

import difflib
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from rampgate.errors import UserError
from rampgate.spec.base import GROUP, FieldError
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import (
    ClusterRolloutPolicy,
    Key,
    ModelRollout,
    RolloutPolicy,
    policy_key,
)
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.yaml_files import read_documents

M = TypeVar("M", bound=BaseModel)

_KINDS: dict[str, type[RolloutPolicy | ClusterRolloutPolicy | ModelRollout]] = {
    "RolloutPolicy": RolloutPolicy,
    "ClusterRolloutPolicy": ClusterRolloutPolicy,
    "ModelRollout": ModelRollout,
}


@dataclass(frozen=True)
class Resources:
    policies: dict[Key, PolicySpec] = field(default_factory=dict)
    rollouts: dict[Key, RolloutSpec] = field(default_factory=dict)

    def policy_of(self, key: Key) -> PolicySpec | None:
        return self.policies.get(policy_key(key.namespace, self.rollouts[key]))


def parse(model: type[M], data: object, prefix: str = "") -> M:
    """`prefix` is the path of `data` within its resource, such as `spec`."""
    try:
        return model.model_validate(data, by_name=False)
    except ValidationError as error:
        raise UserError(_describe(error, model, prefix)) from None


def resources_in(documents: list[Any], origin: str) -> Resources:
    """Rampgate's resources among the documents. Other Kubernetes objects are passed over."""
    found = Resources()
    problems = []
    for document in _ours(documents, origin):
        try:
            _add(found, document)
        except UserError as error:
            problems += [f"{origin}: {_title(document)}: {line}" for line in str(error).split("\n")]
    if problems:
        raise UserError("\n".join(problems))
    if not (found.policies or found.rollouts):
        raise UserError(f"{origin}: holds no RolloutPolicy and no ModelRollout")
    return found


def read_resources(path: Path) -> Resources:
    return resources_in(read_documents(path), str(path))


def read_policy(path: Path, live: bool = True) -> PolicySpec:
    """The file's one policy. A logged experiment has no use for `unit` and `stages`, so unless
    `live` they may be left out."""
    documents = [
        d for d in _ours(read_documents(path), str(path)) if d.get("kind") != "ModelRollout"
    ]
    if not live:
        documents = [_with_placeholders(document) for document in documents]
    policies = resources_in(documents, str(path)).policies if documents else {}
    if len(policies) != 1:
        raise UserError(f"{path}: holds {len(policies)} RolloutPolicy resources; give exactly one")
    return next(iter(policies.values()))


def _with_placeholders(document: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(spec := document.get("spec"), dict):
        return document
    placeholders = {"unit": {"request": {}}, "stages": [{"canary": {"percent": 50}}]}
    return document | {"spec": placeholders | {"deadline": "3650d"} | spec}


def _ours(documents: list[Any], origin: str) -> Iterator[dict[str, Any]]:
    for number, document in enumerate(documents, 1):
        if not isinstance(document, dict):
            raise UserError(f"{origin}: document {number} is no resource; start it with apiVersion")
        kind = str(document.get("kind"))
        version = str(document.get("apiVersion", GROUP))
        if kind == "List" and isinstance(document.get("items"), list):
            yield from _ours(document["items"], origin)
        elif kind in _KINDS or GROUP in version:
            yield document


def _add(found: Resources, document: dict[str, Any]) -> None:
    model = _KINDS.get(str(document.get("kind")))
    if model is None:
        raise UserError("kind: must be RolloutPolicy, ClusterRolloutPolicy or ModelRollout")
    resource = parse(model, document)
    table: dict[Key, Any] = found.rollouts if model is ModelRollout else found.policies
    spec = resource.spec.without_cluster() if isinstance(resource, ModelRollout) else resource.spec
    if table.setdefault(resource.key, spec) is not spec:
        raise UserError("is given twice; keep one")


def _title(document: dict[str, Any]) -> str:
    metadata = document.get("metadata")
    name = metadata.get("name", "") if isinstance(metadata, dict) else ""
    return f"{document.get('kind', 'resource')} {name}".strip()


# Validation errors as lines that give the field's path and the fix.

MAX_LINES = 20

_FIXES = {
    "missing": "is needed; add it",
    "string_type": "must be text; put it in quotes",
    "model_type": "must be a mapping, such as {} or {name: value}",
    "dict_type": "must be a mapping, such as {name: value}",
    "tuple_type": "must be a list; start each item with -",
    "float_parsing": "must be a number, with a decimal point and no unit",
    "float_type": "must be a number",
    "int_parsing": "must be a whole number, with no separators",
    "string_pattern_mismatch": "has a form or a character that is not allowed here",
}


def _describe(error: ValidationError, model: type[BaseModel], prefix: str = "") -> str:
    details = error.errors(include_url=False)
    lines = list(dict.fromkeys(_line(d, model, prefix) for d in details if _is_cause(d, details)))
    rest = [f"and {len(lines) - MAX_LINES} more"] if len(lines) > MAX_LINES else []
    return "\n".join(lines[:MAX_LINES] + rest)


def _is_cause(detail: ErrorDetails, details: list[ErrorDetails]) -> bool:
    """A list whose items were all refused is also reported as too short."""
    place = detail["loc"]
    return detail["type"] != "too_short" or not any(
        other is not detail and other["loc"][: len(place)] == place for other in details
    )


def _line(detail: ErrorDetails, model: type[BaseModel], prefix: str) -> str:
    place = [part for part in detail["loc"] if not _names_union_member(part)]
    context = detail.get("ctx", {})
    message = _FIXES.get(detail["type"]) or detail["msg"].replace("Input should", "must")
    if detail["type"] == "extra_forbidden":
        message = _unknown_field(str(place[-1]), _fields_at(model, place[:-1]))
    elif detail["type"] == "string_pattern_mismatch":
        message += f" (it must match {context['pattern']})"
    elif isinstance(cause := context.get("error"), ValueError):
        message = str(cause)
        place += [cause.path] if isinstance(cause, FieldError) else []
    path = prefix + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    return f"{path.lstrip('.')}: {message}" if path else message


def _names_union_member(part: int | str) -> bool:
    return isinstance(part, str) and part.startswith(("<", "[key]", "dict[", "constrained-"))


def _unknown_field(name: str, known: list[str]) -> str:
    if guess := difflib.get_close_matches(name, known, n=1):
        return f"is no field; did you mean {guess[0]}?"
    return f"is no field; the fields here are {', '.join(known)}" if known else "is no field"


def _fields_at(model: type[BaseModel], place: Sequence[int | str]) -> list[str]:
    fields = {field.alias or to_camel(name): field for name, field in model.model_fields.items()}
    if not place:
        return list(fields)
    if place[0] not in fields:  # An index, or a key of the user's own.
        return _fields_at(model, place[1:])
    inner = next(_models_in(fields[str(place[0])].annotation), None)
    return _fields_at(inner, place[1:]) if inner else []


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
