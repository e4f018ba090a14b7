"""A log's time column, as seconds since 1970. A time with no offset is taken as UTC."""

from dataclasses import dataclass, field
from itertools import product

import polars as pl

from rampgate.analyze.file_formats import refuse_any
from rampgate.errors import UserError

_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y")
_CLOCKS = ("%H:%M:%S", "%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_ZONES = ("Z", "", " UTC", "%#z", " %#z")
_LAYOUTS = (*map("".join, product(_DATES, "T ", _CLOCKS, _ZONES)), *_DATES)
EARLIEST_EPOCH = 1e8
"""Smaller numbers in a time column only put the rows in order."""
_YEAR_LAST = r"^(\d\d?)[/-](\d\d?)[/-](\d{4}),?"
_ORDERS = {"month": "$3-$1-$2", "day": "$3-$2-$1"}
"""By what comes first in such a date: the same date with its year first."""
_AMBIGUOUS = "could have the day or the month first; write dates like 2024-01-31"


@dataclass
class TimeParser:
    """Reads one file's times. Any row may settle whether 1/2/2024 has the day or the month first,
    so until one does they are read both ways."""

    _readings: dict[str, list[pl.Series]] = field(
        default_factory=lambda: {first: [] for first in _ORDERS}
    )
    _ambiguity: UserError | None = None

    def read(self, cells: pl.Series, lines: pl.Series) -> None:
        text = cells.str.strip_chars(' \t"')
        numbers = text.cast(pl.Float64, strict=False)
        seconds = _from_epoch(numbers)
        if seconds.has_nulls() and text.str.contains(_YEAR_LAST).any():
            self._read_year_last(text, lines)
            return
        if seconds.has_nulls():
            seconds = _from_dates(text)
        _refuse_unread(seconds, cells, lines)
        for reading in self._readings.values():
            reading.append(seconds)

    def _read_year_last(self, text: pl.Series, lines: pl.Series) -> None:
        figures = text.str.extract_groups(_YEAR_LAST).struct.unnest().cast(pl.Int32)
        left, right, _ = figures.get_columns()
        for first, month in (("month", left), ("day", right)):
            if first in self._readings and len(self._readings) == 1:
                problem = f"cannot have the {first} first, as other rows do; write it as 2024-01-31"
                refuse_any(month > 12, text, lines, problem)
            elif (month > 12).any():
                self._readings.pop(first, None)
        for first, reading in self._readings.items():
            reading.append(_from_dates(text.str.replace(_YEAR_LAST, _ORDERS[first])))
            _refuse_unread(reading[-1], text, lines)
        try:
            refuse_any(left != right, text, lines, _AMBIGUOUS)
        except UserError as error:
            self._ambiguity = self._ambiguity or error

    def finish(self) -> pl.Series:
        if self._ambiguity and len(self._readings) > 1:
            raise self._ambiguity
        return pl.concat(next(iter(self._readings.values())))


def _refuse_unread(seconds: pl.Series, cells: pl.Series, lines: pl.Series) -> None:
    if not seconds.has_nulls():
        return
    unread = seconds.is_null()
    text = cells.str.strip_chars(' \t"')
    short_year = unread & text.str.contains(r"^\d\d?[/-]\d\d?[/-]\d\d\b")
    refuse_any(short_year, cells, lines, "has no four-digit year; write dates like 2024-01-31")
    wrong = unread & ~text.cast(pl.Float64, strict=False).is_finite().fill_null(False)
    problem = "is no time; write one like 2024-01-31T09:30:00Z, or seconds since 1970"
    refuse_any(wrong if wrong.any() else unread, cells, lines, problem)


def _from_epoch(numbers: pl.Series) -> pl.Series:
    """Milli-, micro- and nanoseconds since 1970 are told from seconds by their size."""
    for _ in range(3):
        numbers = (numbers / 1000).zip_with(numbers.abs() > 1e11, numbers)
    return numbers.set(~(numbers.abs() <= 1e11).fill_null(False), None)


def _from_dates(text: pl.Series) -> pl.Series:
    """By the layout of the first cell, and what that leaves by the layout of the next."""
    layout = next((each for each in _LAYOUTS if _by_layout(text[:1], each)[0] is not None), None)
    if layout is None:
        return pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    seconds = _by_layout(text, layout)
    unread = seconds.is_null().arg_true()
    return seconds.scatter(unread, _from_dates(text.gather(unread))) if len(unread) else seconds


def _by_layout(text: pl.Series, layout: str) -> pl.Series:
    moments = text.str.to_datetime(
        layout, time_unit="us", time_zone="UTC", strict=False, cache=False
    )
    seconds = moments.dt.epoch("us") / 1e6
    # The year 24 of "31.01.24" is a misreading, not a date.
    return seconds.set((seconds < EARLIEST_EPOCH).fill_null(False), None)
