"""How a router reads a status, which a later release may have written.

A router that refused a status would miss the rollback in it. So it keeps all that it understands:

- An unknown field is ignored, and so is an unknown value that a router has no use for.
- A metric whose source has anything unknown gets no values, since a guess could pass a bad
  candidate. The split goes on, and the other metrics are scored.
- Unknown capture settings may ask for redaction, so no text is captured or sent to a judge.
- Stable serves everyone during a stage of an unknown kind, and during a run whose unit, protocol,
  match or backends cannot be read.
"""

from contextlib import suppress
from itertools import takewhile
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from rampgate.spec.base import Model
from rampgate.spec.first_release import additions_restored
from rampgate.spec.metrics import Guardrail, Metric, Primary
from rampgate.spec.packing import unpacked
from rampgate.spec.policy import CaptureSettings, PolicySpec
from rampgate.spec.stages import Stage
from rampgate.spec.state import Limit, Run, State, Version
from rampgate.spec.status import Commands, Rollback, Status

AnyModel = TypeVar("AnyModel", bound=Model)
AnyMetric = TypeVar("AnyMetric", bound=Metric)
Extra = Literal["ignore", "forbid"]

_UNSCORED = {"outcome": {"event": "unscored"}, "better": "higher", "margin": "1pp"}
"""Holds a metric's place, by which batches name it. Routers give an outcome no values."""
_NO_TRAFFIC = {"preflight": {"cases": [{"name": "unknown", "request": {"unknown": True}}]}}
"""Holds a stage's place. In a preflight stage no user's request goes to the candidate."""


def read_router_status(raw: object) -> Status:
    """It has no state only if the keys or the serving version cannot be read."""
    try:
        return Status.model_validate(raw)
    except ValidationError:
        fields = _fields(raw)
    parts = {
        "phase": fields.get("phase"),
        "run": fields.get("run"),
        "commands": _commands(_fields(fields.get("commands"))),
        "state": _state(additions_restored(_fields(fields.get("state")))),
    }
    return _valid_part(Status, parts) or Status()


def _commands(raw: dict[str, Any]) -> Commands | None:
    """Only a rollback is a router's to obey, and it does so with as much of one as it can read."""
    if not isinstance(raw.get("rollback"), dict):
        return None
    return Commands(rollback=_valid_part(Rollback, raw["rollback"]) or Rollback())


def _state(raw: dict[str, Any]) -> State | None:
    with suppress(ValidationError):
        return State.model_validate(raw)
    try:
        raw = unpacked(raw)
    except ValueError:
        raw = {name: value for name, value in raw.items() if name != "packed"}
    # To skip an unreadable version would send a rollback to the one before it.
    earlier = takewhile(bool, (_whole(Version, each) for each in _items(raw.get("earlier"))))
    state = _valid_part(State, raw | {"run": None, "earlier": tuple(earlier)})
    return state and state.replace(run=_run(additions_restored(_fields(raw.get("run")))))


def _run(raw: dict[str, Any]) -> Run | None:
    plan = _fields(raw.get("plan"))
    needed = {name: plan[name] for name in ("unit", "protocol", "match") if name in plan}
    run = _whole(Run, raw | {"plan": needed | {"stages": [_NO_TRAFFIC]}})
    stages = tuple(
        _whole(Stage, stage) or Stage.model_validate(_NO_TRAFFIC)
        for stage in _items(plan.get("stages"))
    )
    if run is None or run.stage >= len(stages):
        return None
    scored = _with_metrics(run.plan.replace(stages=stages), plan)
    # A latency's threshold would have each fast request counted for the metric in its place.
    unscored = {m.name: Limit(amount=1) for m in scored.metrics if _is_unscored(m)}
    return run.replace(plan=scored, limits=run.limits | unscored)


def _with_metrics(plan: PolicySpec, raw: dict[str, Any]) -> PolicySpec:
    capture = _whole(CaptureSettings, raw.get("capture", {}), "forbid")

    def metric(model: type[AnyMetric], given: object) -> AnyMetric:
        known = _valid_part(model, given, "forbid")
        if known and (capture or not known.judge):
            return known
        unnamed = model.model_validate(_UNSCORED | {"name": "unscored"})
        return _whole(model, _UNSCORED | {"name": _fields(given).get("name")}) or unnamed

    return plan.replace(
        primary=metric(Primary, raw["primary"]) if raw.get("primary") else None,
        guardrails=tuple(metric(Guardrail, each) for each in _items(raw.get("guardrails"))),
        capture=capture or CaptureSettings(samples=0),
    )


def _is_unscored(metric: Metric) -> bool:
    return metric.outcome is not None and metric.outcome.event == "unscored"


def _whole(model: type[AnyModel], raw: object, extra: Extra = "ignore") -> AnyModel | None:
    try:
        return model.model_validate(raw, extra=extra)
    except ValidationError:
        return None


def _valid_part(model: type[AnyModel], raw: object, extra: Extra = "ignore") -> AnyModel | None:
    """Without the fields that have a fault at any depth. None if it needs one of them."""
    try:
        return model.model_validate(raw, extra=extra)
    except ValidationError as error:
        faulty = {fault["loc"][0] for fault in error.errors() if fault["loc"]}
    kept = {name: value for name, value in _fields(raw).items() if name not in faulty}
    return _whole(model, kept, extra) if kept else None


def _fields(raw: object) -> dict[str, Any]:
    return raw if isinstance(raw, dict) else {}


def _items(raw: object) -> list[Any]:
    return raw if isinstance(raw, list) else []
