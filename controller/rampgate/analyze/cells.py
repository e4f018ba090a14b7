"""Text cells to numbers, times and labels. What could be read in two ways is refused."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import polars as pl

from rampgate.errors import UserError

DecimalMark = Literal[".", ","]

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n", "-"]
_WORDS = dict.fromkeys(["true", "t", "yes", "y"], "1") | dict.fromkeys(
    ["false", "f", "no", "n"], "0"
)
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
"""1,234 or 1.234: a little over one, or over a thousand."""
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y")
_CLOCKS = ("%H:%M:%S", "%H:%M:%S%.f", "%H:%M")
_ZONES = ("Z", "", " UTC", "%#z", " %#z")
_LAYOUTS = (*map("".join, product(_DATES, "T ", _CLOCKS, _ZONES)), *_DATES)
_LARGEST = 1e100
"""Past this, sums of squares could overflow."""
EARLIEST_EPOCH = 1e8
"""Smaller numbers in a time column only put the rows in order."""


def refuse_any(wrong: pl.Series, cells: pl.Series, lines: pl.Series, problem: str) -> None:
    if wrong.any():
        row = wrong.arg_true()[0]
        value = str(cells[row] or "")[:60]
        raise UserError(f"line {lines[row]}: {value!r} in column {cells.name!r} {problem}")


def labels(cells: pl.Series) -> pl.Series:
    """Ids and arm names, such that 42, 42.0 and " 42" are one. Null where there is none."""
    text = cells.str.strip_chars(' \t\xa0\0"')
    if text.str.contains(r"[^ -\-/-~]").any():  # Anything but plain ASCII without a point.
        text = text.str.normalize("NFC").str.replace_all("\xa0", " ", literal=True)
        text = text.str.replace(r"^(-?\d+)\.0+$", "$1")
    return text.set(text == "", None)


def missing(text: pl.Series) -> pl.Series:
    return text.str.to_lowercase().is_in(_MISSING).fill_null(True)


@dataclass
class NumberParser:
    """Reads one file's numbers. Its first unmistakable number settles the decimal mark."""

    mark: DecimalMark | None = None

    def settle(self, columns: list[pl.Series]) -> None:
        if self.mark or not columns:
            return
        text = pl.concat([column.rename("") for column in columns]).str.strip_chars()
        plain = text.filter(text.str.contains(r"^[+-]?[\d.,\s']*[.,]\d+([eE][+-]?\d+)?$"))
        telling = plain.filter(~plain.str.contains(_EITHER))
        if len(telling):
            first: str = telling[0]
            point_last = first.rfind(".") > first.rfind(",")
            repeated = first.count("." if point_last else ",") > 1
            self.mark = "." if point_last != repeated else ","

    def read(self, cells: pl.Series, lines: pl.Series, separator: str | None) -> pl.Series:
        """Yes is 1 and no is 0. NaN stands for a missing value."""
        point = self.mark == "." or (self.mark is None and separator != ";")
        values = cells.cast(pl.Float64, strict=False) if point else None
        if values is None or values.null_count() > cells.null_count():
            values = self._spelt(cells, lines, point)
        values = values.fill_null(float("nan"))
        endless = values.is_not_nan() & (values.abs() > _LARGEST)
        refuse_any(endless, cells, lines, "is too large to average; correct it or leave it empty")
        return values

    def _spelt(self, cells: pl.Series, lines: pl.Series, point: bool) -> pl.Series:
        # Each distinct spelling is read once: a yes-or-no column has only a few.
        spellings = cells.unique().drop_nulls()
        text = spellings.str.normalize("NFKC").str.strip_chars(' \t"').str.to_lowercase()
        text = text.replace(_WORDS).str.replace("\u2212", "-", literal=True)
        if self.mark is None:
            unsure = text.str.contains(_EITHER) & (text.str.contains(",") | (not point))
            problem = "could hold a decimal mark or a thousands mark; give --decimal . or ,"
            refuse_any(cells.is_in(spellings.filter(unsure).implode()), cells, lines, problem)
        mark, group = (",", ".") if self.mark == "," else (".", ",")
        grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}([{group} ']\d{{3}})+([{mark}]\d*)?$")
        bare = text.str.replace_all(f"[{group} ']", "").zip_with(grouped, text)
        numbers = bare.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
        wrong = (numbers.is_null() | bare.str.contains(group, literal=True)) & ~missing(text)
        problem = f"is no number; write one like 1234{mark}5, true or false, or leave it empty"
        refuse_any(cells.is_in(spellings.filter(wrong).implode()), cells, lines, problem)
        return cells.replace_strict(spellings, numbers, default=None, return_dtype=pl.Float64)


def times(cells: pl.Series, lines: pl.Series) -> pl.Series:
    """Seconds since the epoch. A time with no offset is taken as UTC."""
    text = cells.str.strip_chars(' \t"')
    seconds = _epoch(text.cast(pl.Float64, strict=False))
    if seconds.has_nulls():
        seconds = _dated(text)
    if seconds.has_nulls():
        slashed = seconds.is_null() & text.str.contains(r"^\d\d?[/-]\d\d?[/-]\d{2,4}")
        problem = "could have the day or the month first; write dates like 2024-01-31"
        refuse_any(slashed, cells, lines, problem)
        wrong = seconds.is_null() & ~text.cast(pl.Float64, strict=False).is_finite().fill_null(
            False
        )
        problem = "is no time; write one like 2024-01-31T09:30:00Z, or seconds since 1970"
        refuse_any(wrong if wrong.any() else seconds.is_null(), cells, lines, problem)
    return seconds


def _epoch(numbers: pl.Series) -> pl.Series:
    """Milli-, micro- and nanoseconds since 1970 are told from seconds by their size."""
    for _ in range(3):
        numbers = (numbers / 1000).zip_with(numbers.abs() > 1e11, numbers)
    return numbers.set(~(numbers.abs() <= 1e11).fill_null(False), None)


def _dated(text: pl.Series) -> pl.Series:
    """By the layout of the first cell, and what that leaves by the layout of the next."""
    layout = next((each for each in _LAYOUTS if _by_layout(text[:1], each)[0] is not None), None)
    if layout is None:
        return pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    seconds = _by_layout(text, layout)
    unread = seconds.is_null().arg_true()
    return seconds.scatter(unread, _dated(text.gather(unread))) if len(unread) else seconds


def _by_layout(text: pl.Series, layout: str) -> pl.Series:
    moments = text.str.to_datetime(
        layout, time_unit="us", time_zone="UTC", strict=False, cache=False
    )
    seconds = moments.dt.epoch("us") / 1e6
    # The year 24 of "31.01.24" is a misreading, not a date.
    return seconds.set((seconds < EARLIEST_EPOCH).fill_null(False), None)
