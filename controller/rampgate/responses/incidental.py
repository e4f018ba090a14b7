"""The fields in which two equal predictions may differ: the call's ids and times, and the
model's name. A field that could be the prediction itself is kept."""

import re
from collections import defaultdict
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

_CALL_FIELD = re.compile(
    r"(x_)?(request|req|trace|span|correlation|response|completion|prediction|inference|call|run)"
    r"_(id|uuid)|system_fingerprint|model_version|timings?"
    r"|(latency|took|elapsed|(processing|inference|response|execution|elapsed)_time)"
    r"(_(ms|us|ns|s|secs?|seconds|millis))?|(time|duration)_(ms|us|ns)|(load|(prompt_)?eval)_duration"
)
_CREATION_FIELD = re.compile(r"created|timestamp|ts|(created|generated|processed|served)_at")
_TIME_FIELD = re.compile(r"(.*_)?(created|timestamp|ts|time|date|datetime|at|now)(_(ms|ns|utc))?")
_ID_FIELDS = ("id", "uuid", "uid")
_SERVERS_FIELDS = {
    "model": ("choices", "done", "usage"),
    "model_name": ("model_version",),
    "total_duration": ("done",),
}
"""Each could be a prediction, of a car or a trip, except beside one of a model server's fields."""
_GENERATED = re.compile(
    r"(req|request|pred|resp|cmpl|chatcmpl|msg|call)[-_].+"
    r"|([a-z]+[-_])?([0-9a-f]{8}[0-9a-f-]*|[0-9a-z_-]{20,})",
    re.IGNORECASE,
)
_CLOCK_SKEW = 120.0
_LEAST_REPEATS = 0.01
_MOST_IDS = 4096
_MOST_PLACES = 32


class _Ids:
    """The recent values of one field. A call's id never comes twice, and an item's does."""

    def __init__(self) -> None:
        self._recent: dict[int, None] = {}
        self._seen = 0
        self._repeats = 0

    def is_fresh(self, value: str) -> bool:
        key = hash(value)
        self._seen += 1
        self._repeats += key in self._recent
        self._recent[key] = None
        if len(self._recent) > 2 * _MOST_IDS:
            self._recent = dict.fromkeys([*self._recent][_MOST_IDS:])
        return self._repeats <= _LEAST_REPEATS * self._seen


class IncidentalFields:
    def __init__(self) -> None:
        self._ids: dict[str, _Ids] = defaultdict(_Ids)

    def removed(self, predictions: list[Any], began: float, ended: float) -> list[Any]:
        """The predictions for one request, each without the fields that are incidental in all."""
        return self._removed(predictions, "$", (began - _CLOCK_SKEW, ended + _CLOCK_SKEW))

    def _removed(self, values: list[Any], place: str, during: tuple[float, float]) -> list[Any]:
        if all(isinstance(value, dict) for value in values):
            return self._removed_from_objects(values, place, during)
        if not all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            return values
        if not (values[0] and isinstance(values[0][0], dict | list)):
            return values
        rows = [self._removed([*row], f"{place}[]", during) for row in zip(*values, strict=True)]
        return [list(column) for column in zip(*rows, strict=True)]

    def _removed_from_objects(
        self, objects: list[dict[str, Any]], place: str, during: tuple[float, float]
    ) -> list[dict[str, Any]]:
        kept: list[dict[str, Any]] = [{} for _ in objects]
        for name in dict.fromkeys(name for each in objects for name in each):
            holders = [n for n, each in enumerate(objects) if name in each]
            values = [objects[n][name] for n in holders]
            if not self._is_incidental(name, values, objects[holders[0]], place, during):
                inner = self._removed(values, f"{place}.{name}", during)
                for n, value in zip(holders, inner, strict=True):
                    kept[n][name] = value
        # An answer that holds nothing but an id or a time predicts it.
        return objects if place in ("$", "$[]") and not any(kept) else kept

    def _is_incidental(
        self,
        name: str,
        values: list[Any],
        holder: dict[str, Any],
        place: str,
        during: tuple[float, float],
    ) -> bool:
        name = _snake_case(name[:64])
        if is_about_the_call(name, holder, outermost=place == "$"):
            return True
        if name in _ID_FIELDS and len(holder) > 1:
            return self._are_fresh(values, f"{place}.{name}"[-256:])
        return bool(_TIME_FIELD.fullmatch(name)) and all(_is_within(v, *during) for v in values)

    def _are_fresh(self, values: list[Any], place: str) -> bool:
        if not all(isinstance(value, str) and _GENERATED.fullmatch(value) for value in values):
            return False
        if all(value.isdigit() for value in values):
            return False
        ids = self._ids[place if place in self._ids or len(self._ids) < _MOST_PLACES else "*"]
        return [ids.is_fresh(value) for value in values][-1]


def is_about_the_call(name: str, holder: dict[str, Any], outermost: bool = True) -> bool:
    """By a field's name alone. Further in, a `timestamp` may be a forecast's."""
    if _CALL_FIELD.fullmatch(name) or (outermost and _CREATION_FIELD.fullmatch(name)):
        return True
    return any(field in holder for field in _SERVERS_FIELDS.get(name, ()))


def without_envelope(prediction: Any) -> Any:
    """One prediction, less the outermost fields that even a dead model's server fills in."""
    if not isinstance(prediction, dict):
        return prediction
    kept = {
        name: value
        for name, value in prediction.items()
        if not is_about_the_call(_snake_case(name[:64]), prediction)
        and not (name in _ID_FIELDS and len(prediction) > 1 and _GENERATED.fullmatch(str(value)))
    }
    return kept or prediction


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def _is_within(value: Any, earliest: float, latest: float) -> bool:
    """Whether it is such a time, in ISO 8601 or since the epoch, in seconds or a finer unit."""
    if type(value) in (int, float):
        return any(earliest * unit <= value <= latest * unit for unit in (1, 1e3, 1e6, 1e9))
    try:
        moment = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return False
    return earliest <= moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() <= latest
