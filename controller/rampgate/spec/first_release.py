"""What keeps a status readable by release 0.1.0, and that release's status readable today.

Its routers go on running during an upgrade. They ignore an unknown field of a `Record`. But one
in a plan, a backend, a unit or a match makes them drop the whole state, and with it a rollback.
So those are stored in that release's vocabulary alone, which is listed here and never grows. A
field of the record that this would change is stored a second time, whole, under `additions`.

What such a router cannot see must do no harm. It gets `remove` as nulls in `body`. Where it would
call a candidate wrongly, the candidate needs a header that no router can read, so stable serves.
"""

import re
from copy import deepcopy
from typing import Any

from pydantic import BaseModel

from rampgate.spec.backend import Backend
from rampgate.spec.base import digest
from rampgate.spec.metrics import Metric, Primary
from rampgate.spec.policy import PolicySpec

_METRIC = (
    "name better baseline margin errors latency outcome label response check tokens cost judge "
    "disagreement drift prometheus"
)
_STAGE = "duration require"
_FIELD_NAMES = {
    "State": "unit protocol match",
    "Run": "plan",
    "Version": "backend",
    "Backend": "name service url headers path body system_prompt include_usage timeout prices "
    "workload forward_credentials",
    "Service": "name port",
    "HeaderSource": "secret env prefix",
    "SecretKey": "name key",
    "Prices": "input output",
    "Workload": "kind name api_version replicas",
    "PolicySpec": "hypothesis unit protocol match method alpha power primary expected_units "
    "guardrails stages interval deadline capture",
    "Unit": "header cookie query json_path request",
    "Match": "methods paths",
    "CaptureSettings": "samples retention redact",
    "Primary": f"{_METRIC} effect burn_in covariate",
    "Guardrail": f"{_METRIC} action",
    "ErrorsSource": "statuses",
    "LatencySource": "percentile of",
    "OutcomeSource": "event window aggregate",
    "LabelSource": "json_path measure event positive threshold window",
    "ResponseSource": "json_path",
    "TokensSource": "of",
    "JudgeSource": "question endpoint sample min_labels min_agreement",
    "DisagreementSource": "json_path tolerance ignore noise_floor",
    "DriftSource": "json_path of",
    "PrometheusSource": "query min max events total server",
    "Check": "refusal empty truncated not_json violates_schema matches lacks calls_tool "
    "skips_tool bad_citation json_path",
    "SchemaCheck": "json_schema",
    "PatternCheck": "pattern",
    "ToolCheck": "name",
    "CitationCheck": "pattern sources",
    "Stage": "preflight shadow interleave bandit canary approval holdback",
    "PreflightStage": f"{_STAGE} cases repeats path request judge",
    "ShadowStage": f"{_STAGE} percent warmup",
    "InterleaveStage": f"{_STAGE} percent json_path item event window wait",
    "BanditStage": f"{_STAGE} percent",
    "CanaryStage": f"{_STAGE} percent",
    "ApprovalStage": _STAGE,
    "HoldbackStage": f"{_STAGE} percent",
    "Case": "name guards messages request path must_call must_not_call citations checks rubric "
    "capability",
}
_FIELDS = {owner: frozenset(names.split()) for owner, names in _FIELD_NAMES.items()}
_VALUES = {
    "State.protocol": "json openai anthropic kserve",
    "PolicySpec.protocol": "json openai anthropic kserve",
    "PolicySpec.method": "sequential fixed",
    "Guardrail.action": "rollback hold warn",
    "LatencySource.of": "response firstToken",
    "OutcomeSource.aggregate": "any sum mean",
    "LabelSource.measure": "accuracy precision recall falsePositiveRate absoluteError",
    "TokensSource.of": "total input output",
    "DriftSource.of": "classes numbers",
}
"""For the fields that take one of a few words."""

# Routers score neither stand-in, and a controller of that release could clear neither.
_STAND_IN_GUARDRAIL = {
    "prometheus": {"server": "of a later release", "query": "unscored", "max": 0}
}
_STAND_IN_PRIMARY = {
    "outcome": {"event": "unscored", "window": "1ms"},
    "better": "higher",
    "effect": "1pp",
}
_UNREADABLE_HEADER = {"x-router-upgrade": {"env": "RAMPGATE_UPGRADE_THIS_ROUTER"}}
_WINDOW_START = re.compile(r"stage/(.+)/(\d+)/start")


def additions_apart(record: BaseModel, dumped: dict[str, Any]) -> dict[str, Any]:
    """A record's JSON form, as it is stored."""
    additions = {}
    for name in _FIELDS[type(record).__name__]:
        if name not in dumped:
            continue
        if _uses_additions(record, name):
            additions[name] = dumped[name]
        if _is_released(record, name):
            dumped[name] = _released_form(getattr(record, name), dumped[name])
        else:
            del dumped[name]
    if type(record).__name__ == "Run":
        _withhold_candidates(record, dumped)
    return dumped | {"additions": additions} if additions else dumped


def _withhold_candidates(run: Any, dumped: dict[str, Any]) -> None:
    """Without `tls` a sound candidate would be rolled back, and without `match.models` it would
    get the calls for other models."""
    forms = (dumped["candidate"], *dumped.get("challengers", ()))
    for version, form in zip(run.arms[1:], forms, strict=True):
        if version.backend.tls or run.plan.match.models:
            form.setdefault("additions", {"backend": form["backend"]})
            form["backend"] = form["backend"] | {"headers": _UNREADABLE_HEADER}


def additions_restored(stored: dict[str, Any]) -> dict[str, Any]:
    additions = stored.get("additions")
    if not isinstance(additions, dict):
        return stored
    return {name: value for name, value in stored.items() if name != "additions"} | additions


def _is_released(model: BaseModel, name: str) -> bool:
    """Whether the release knows the field, and its value if that is one of a few words."""
    owner = type(model).__name__
    if words := _VALUES.get(f"{owner}.{name}"):
        return getattr(model, name) in words.split()
    return name in _FIELDS.get(owner, ())


def _uses_additions(model: BaseModel, name: str) -> bool:
    """A later field that has its default is not in use: reading puts the default back."""
    value = getattr(model, name)
    if not _is_released(model, name):
        return bool(value != type(model).model_fields[name].get_default(call_default_factory=True))
    return value is not None and _holds_additions(value)


def _holds_additions(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_additions, value))
    if isinstance(value, dict):
        return any(_holds_additions(part) for part in value.values() if isinstance(part, BaseModel))
    if isinstance(value, BaseModel):
        return any(_uses_additions(value, name) for name in type(value).model_fields)
    return False


def _released_form(value: object, dumped: Any) -> Any:
    if isinstance(value, tuple):
        return type(dumped)(map(_released_form, value, dumped))
    if isinstance(value, dict):
        models = {key: part for key, part in value.items() if isinstance(part, BaseModel)}
        return dumped | {key: _released_form(part, dumped[key]) for key, part in models.items()}
    if not isinstance(value, BaseModel):
        return dumped
    if isinstance(value, Metric) and _needs_stand_in(value):
        return _stand_in(value)
    form = {
        field.alias: _released_form(getattr(value, name), dumped[field.alias])
        for name, field in type(value).model_fields.items()
        if field.alias in dumped and _is_released(value, name)
    }
    if isinstance(value, PolicySpec):
        _stop_requiring_stand_ins(value, form["stages"])
    if isinstance(value, Backend) and value.remove:
        form["body"] = _with_nulls(value.body or {}, value.remove)
    return form


def _with_nulls(body: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    patch = deepcopy(body)
    for field in fields:
        *parents, name = field.split(".")
        place: Any = patch
        for parent in parents:
            place = place.setdefault(parent, {}) if isinstance(place, dict) else None
        if isinstance(place, dict):
            place.setdefault(name, None)
    return patch


def _needs_stand_in(metric: Metric) -> bool:
    """With a part of its source left out, a router would measure something else."""
    return any(_uses_additions(metric, name) for name in metric.choices)


def _stand_in(metric: Metric) -> dict[str, Any]:
    """It holds the metric's place, by which batches name it. Under a latency's own name a router
    would find that latency's threshold, and count requests against it."""
    name = digest(metric.name) if metric.latency else metric.name
    source = _STAND_IN_PRIMARY if isinstance(metric, Primary) else _STAND_IN_GUARDRAIL
    return {"name": name} | deepcopy(source)


def _stop_requiring_stand_ins(plan: PolicySpec, stages: list[dict[str, Any]]) -> None:
    """The release refuses a stage that requires a metric which the stage cannot settle."""
    replaced = {metric.name for metric in plan.metrics if _needs_stand_in(metric)}
    for stage, form in zip(plan.stages, stages, strict=True):
        if replaced.intersection(stage.step.require):
            form[stage.kind]["require"] = [n for n in stage.step.require if n not in replaced]


def with_typed_notes(run: dict[str, Any]) -> dict[str, Any]:
    """That release kept a run's `stageState` and `approvalWait` as `notes`, numbers by name."""
    notes = run["notes"] if isinstance(run["notes"], dict) else {}
    state = {
        "unitsBefore": notes.get("stage/before", 0),
        "growth": notes.get("stage/growth"),
        "rounds": notes.get("stage/rounds", 0),
        "approvedAt": notes.get("stage/approved"),
        "windows": [
            _window(notes, *found.groups())
            for found in map(_WINDOW_START.fullmatch, notes)
            if found
        ],
    }
    if "stage/census" in notes:
        state["census"] = {"age": notes.get("stage/census-age"), "gained": notes["stage/census"]}
    return run | {"stageState": state, "approvalWait": notes.get("waited", 0)}


def _window(notes: dict[str, float], metric: str, minutes: str) -> dict[str, Any]:
    prefix = f"stage/{metric}/{minutes}"
    counts = {
        arm: [notes.get(f"{prefix}/{arm}-events"), notes.get(f"{prefix}/{arm}-total")]
        for arm in ("control", "candidate")
    }
    return {"metric": metric, "minutes": minutes, "time": notes[f"{prefix}/start"]} | counts
