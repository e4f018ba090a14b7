"""A metric's chart as geometry. Places are percentages of the plot, so it fits any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from rampgate.spec.quantities import roughly

_LETTER = 1.5
"""About how much of the plot's width a letter takes."""
_LETTER_ON_A_PHONE = 2.4
_FAR = 150
"""Points further out than this are drawn here, outside the plot."""


@dataclass(frozen=True, slots=True)
class ChartPoint:
    time: float
    stage: str
    value: float | None
    interval: tuple[float, ...] | None = None


@dataclass(frozen=True, slots=True)
class ReferenceLine:
    """A level that the metric is held against."""

    value: float
    label: str
    harm: int = 0
    """1 if what lies above is too much worse, -1 if what lies below, 0 for a gain hoped for."""


@dataclass(frozen=True, slots=True)
class ChartLabel:
    at: float
    label: str
    harm: int = 0
    tight: bool = False
    """A phone has no room for the label."""


@dataclass(frozen=True, slots=True)
class Chart:
    line: str
    band: str
    last: tuple[float, float]
    ticks: list[ChartLabel]
    references: list[ChartLabel]
    stages: list[ChartLabel]
    start: float
    span: str


def chart(
    points: Sequence[ChartPoint], references: Sequence[ReferenceLine], scale: float, unit: str
) -> Chart | None:
    """`scale` turns a value into the `unit` of the axis."""
    known = [point for point in points if point.value is not None]
    if not known:
        return None
    low, high = _range(known, references)
    start = points[0].time
    span = points[-1].time - start

    def x(point: ChartPoint) -> float:
        return round(100 * (point.time - start) / span, 2) if span > 0 else 100.0

    def y(value: float) -> float:
        return round(min(max(100 * (high - value) / (high - low), 100 - _FAR), _FAR), 2)

    line = band = ""
    # Each breaks where there was no estimate.
    for has_value, stretch in groupby(points, lambda point: point.value is not None):
        if has_value:
            line += _path((x(point), y(point.value or 0)) for point in stretch)
    for has_interval, stretch in groupby(points, lambda point: bool(point.interval)):
        if has_interval:
            intervals = [(x(point), point.interval) for point in stretch if point.interval]
            upper = [(at, y(interval[1])) for at, interval in intervals]
            lower = [(at, y(interval[0])) for at, interval in reversed(intervals)]
            band += _path(upper + lower) + "Z"
    by_stage = groupby(points, lambda point: point.stage)
    return Chart(
        line=line,
        band=band,
        last=(x(known[-1]), y(known[-1].value or 0)),
        ticks=[ChartLabel(y(t / scale), _tick(t, unit)) for t in _ticks(low * scale, high * scale)],
        references=[ChartLabel(y(each.value), each.label, each.harm) for each in references],
        stages=_stage_labels([(x(next(stretch)), name) for name, stretch in by_stage]),
        start=start,
        span=roughly(span) if span > 0 else "",
    )


def _range(known: Sequence[ChartPoint], references: Sequence[ReferenceLine]) -> tuple[float, float]:
    """The first looks swing widely, and would flatten everything that matters. So the axis fits the
    reference lines, the later intervals and most estimates, and the rest runs off the plot."""
    values = sorted(point.value or 0.0 for point in known)
    outer = len(values) // 10
    wanted = [0.0, known[-1].value or 0.0, values[outer], values[-1 - outer]]
    wanted += [line.value * factor for line in references for factor in (1.3, -0.4)]
    low, high = min(wanted), max(wanted)
    reach = 1.5 * (high - low) or math.inf
    for end in (*(known[-1].interval or ()), *(known[len(known) * 2 // 3].interval or ())):
        low, high = min(low, max(end, low - reach)), max(high, min(end, high + reach))
    room = 0.14 * (high - low) or 1.0
    return low - room, high + room


def _path(places: Iterable[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in places)


def _ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * n for n in (1, 2, 5, 10, 20) if (high - low) / (power * n) <= 5)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tick(value: float, unit: str) -> str:
    if not value:
        return "0"
    sign = "+" if unit else ""
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:{sign}.3g}{letter}{unit}"
    return f"{value:{sign}.3g}{unit}"


def _stage_labels(starts: list[tuple[float, str]]) -> list[ChartLabel]:
    ends = [*(at for at, _ in starts[1:]), 100.0]
    labels = []
    for (at, name), end in zip(starts, ends, strict=True):
        room = (end - at) / max(len(name), 1)
        text = name if room >= _LETTER else ""
        labels.append(ChartLabel(at, text, tight=room < _LETTER_ON_A_PHONE))
    return labels
