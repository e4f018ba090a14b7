"""A metric's chart as geometry. Places are percentages of the plot, so it fits any width."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from rampgate.spec.quantities import roughly

_LETTER, _LETTER_ON_A_PHONE = 1.5, 2.4
"""About how much of the plot's width a letter takes."""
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
    zero: float
    ticks: list[ChartLabel]
    rules: list[ChartLabel]
    stages: list[ChartLabel]
    start: float
    span: str


def chart(
    points: Sequence[ChartPoint], rules: Sequence[ReferenceLine], scale: float, unit: str
) -> Chart | None:
    """`scale` turns a value into the `unit` of the axis."""
    known = [point for point in points if point.value is not None]
    if not known:
        return None
    low, high = _range(known, rules)
    start, span = points[0].time, points[-1].time - points[0].time

    def x(point: ChartPoint) -> float:
        return round(100 * (point.time - start) / span, 2) if span > 0 else 100.0

    def y(value: float) -> float:
        return round(min(max(100 * (high - value) / (high - low), 100 - _FAR), _FAR), 2)

    return Chart(
        line="".join(
            _path((x(p), y(p.value or 0)) for p in run)
            for run in _runs(points, lambda p: p.value is not None)
        ),
        band="".join(_band(run, x, y) for run in _runs(points, lambda p: bool(p.interval))),
        last=(x(known[-1]), y(known[-1].value or 0)),
        zero=y(0),
        ticks=[ChartLabel(y(t / scale), _tick(t, unit)) for t in _ticks(low * scale, high * scale)],
        rules=[ChartLabel(y(rule.value), rule.label, rule.harm) for rule in rules],
        stages=_stages([(x(next(run)), name) for name, run in groupby(points, lambda p: p.stage)]),
        start=start,
        span=roughly(span) if span > 0 else "",
    )


def _range(known: Sequence[ChartPoint], rules: Sequence[ReferenceLine]) -> tuple[float, float]:
    """The first looks swing widely, and would flatten everything that matters. So the axis fits the
    rules, the later intervals and most of the estimates, and the rest runs off the plot."""
    values = sorted(point.value or 0.0 for point in known)
    outer = len(values) // 10
    wanted = [0.0, known[-1].value or 0.0, values[outer], values[-1 - outer]]
    wanted += [rule.value * factor for rule in rules for factor in (1.3, -0.4)]
    low, high = min(wanted), max(wanted)
    reach = 1.5 * (high - low) or math.inf
    for end in (*(known[-1].interval or ()), *(known[len(known) * 2 // 3].interval or ())):
        low, high = min(low, max(end, low - reach)), max(high, min(end, high + reach))
    room = 0.14 * (high - low) or 1.0
    return low - room, high + room


def _runs(
    points: Sequence[ChartPoint], has: Callable[[ChartPoint], bool]
) -> Iterator[list[ChartPoint]]:
    """A line breaks where there was no estimate."""
    return (list(run) for present, run in groupby(points, has) if present)


def _path(places: Iterator[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in places)


def _band(
    run: list[ChartPoint], x: Callable[[ChartPoint], float], y: Callable[[float], float]
) -> str:
    edge = [(point, 1) for point in run] + [(point, 0) for point in reversed(run)]
    return _path((x(p), y(p.interval[end])) for p, end in edge if p.interval) + "Z"


def _ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * n for n in (1, 2, 5, 10, 20) if (high - low) / (power * n) <= 5)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tick(value: float, unit: str) -> str:
    if not value:
        return "0"
    size, letter = next(
        (pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(value) >= pair[0]), (1, "")
    )
    return f"{value / size:{'+' if unit else ''}.3g}{letter}{unit}"


def _stages(starts: list[tuple[float, str]]) -> list[ChartLabel]:
    ends = [*(at for at, _ in starts[1:]), 100.0]
    marks = []
    for (at, name), end in zip(starts, ends, strict=True):
        room = (end - at) / max(len(name), 1)
        marks.append(
            ChartLabel(at, name if room >= _LETTER else "", tight=room < _LETTER_ON_A_PHONE)
        )
    return marks
