"""A logged experiment: the rows of its two arms, as arrays."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rampgate.analyze import file_formats
from rampgate.analyze.file_formats import LINE, CellBlock, DecimalMark, NumberParser, read_blocks
from rampgate.analyze.times import EARLIEST_EPOCH, TimeParser
from rampgate.errors import UserError
from rampgate.messages.numbers import counted
from rampgate.metrics.comparable import ARMS
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED

Places = NDArray[np.intp]
"""Of rows, or of units."""

MOST_ROWS = 200_000_000
_MOST_ARMS = 1000
_LONGEST_ID = 100
_ARM, _UNIT = "\0arm", "\0unit"
"""Like `LINE`, no header can have these names."""


@dataclass(frozen=True, slots=True)
class LogLayout:
    """What the user has said about the file."""

    arm: str
    control: str
    candidate: str
    unit: str | None = None
    time: str | None = None
    decimal: DecimalMark | None = None
    encoding: str = "utf-8-sig"


@dataclass(frozen=True)
class ExperimentLog:
    line: NDArray[np.uint32]
    arm: NDArray[np.int8]
    unit: NDArray[np.int32]
    """Units are numbered from 0. With no unit column, each row is one."""
    time: NDArray[np.float64] | None
    values: dict[str, NDArray[np.float64]]
    """By column. NaN is a missing value."""
    other_arms: dict[str, int]
    """The rows that were ignored, by their arm."""
    without_unit: int
    in_both_arms: int
    """Units that were found in both arms, and left out."""
    notes: tuple[str, ...]

    @cached_property
    def units(self) -> int:
        return int(self.unit.max()) + 1

    @cached_property
    def unit_arm(self) -> NDArray[np.int8]:
        arms = np.empty(self.units, np.int8)
        arms[self.unit] = self.arm
        return arms

    @cached_property
    def units_of(self) -> list[Places]:
        """By arm."""
        return [np.flatnonzero(self.unit_arm == arm) for arm in ARMS]

    @cached_property
    def rows_of(self) -> list[Places]:
        """By arm."""
        return [np.flatnonzero(self.arm == arm) for arm in ARMS]

    def by_arm(self, rows: Places) -> list[Places]:
        arms = self.arm[rows]
        return [rows[arms == arm] for arm in ARMS]

    def units_among(self, rows: Places) -> tuple[Places, Places]:
        """The units that have these rows, each once, and each row's place among them."""
        units = self.unit[rows].astype(np.intp)
        if self.units == len(self.unit):
            return units, np.arange(len(rows))
        return np.unique(units, return_inverse=True)

    @cached_property
    def first_seen(self) -> NDArray[np.float64] | None:
        """By unit."""
        if self.time is None:
            return None
        first = np.full(self.units, np.inf)
        np.minimum.at(first, self.unit, self.time)
        return first

    @cached_property
    def age(self) -> NDArray[np.float32] | None:
        """Each row's seconds since its unit's first. None unless units return, with dates."""
        if self.time is None or self.first_seen is None or not self.dated:
            return None
        age = (self.time - self.first_seen[self.unit]).astype(np.float32)
        return age if age.any() else None

    @cached_property
    def dated(self) -> bool:
        """Whether times are dates, and not numbers that merely put the rows in order."""
        return self.time is not None and bool(self.time.min() >= EARLIEST_EPOCH)


def read_log(
    path: Path, layout: LogLayout, columns: Sequence[str], errors_columns: Sequence[str] = ()
) -> ExperimentLog:
    try:
        numbers = NumberParser(layout.decimal, errors_columns)
        reader = _LogReader(layout, list(dict.fromkeys(columns)), numbers)
        keys = [name for name in (layout.arm, layout.unit, layout.time) if name]
        for block in read_blocks(path, list(dict.fromkeys([*keys, *columns])), layout.encoding):
            reader.add(block)
        return reader.finish()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def unit_ids(path: Path, layout: LogLayout, log: ExperimentLog, units: set[int]) -> dict[int, str]:
    """Ids are not kept, as they would double the memory, so the file is read again for these few.
    A pipe cannot be, and then a unit goes by its first line."""
    lines = {int(log.line[(log.unit == unit).argmax()]): unit for unit in units}
    if not (layout.unit and path.is_file()):
        return {unit: f"on line {line}" for line, unit in lines.items()}
    ids: dict[int, str] = {}
    for block in read_blocks(path, list(dict.fromkeys([layout.arm, layout.unit])), layout.encoding):
        rows = block.cells.filter(pl.col(LINE).is_in(list(lines)))
        for line, name in zip(rows[LINE], file_formats.labels(rows[layout.unit]), strict=True):
            ids[lines[line]] = name[:_LONGEST_ID]
        if len(ids) == len(units):
            break
    return ids


@dataclass
class _LogReader:
    layout: LogLayout
    columns: list[str]
    numbers: NumberParser
    times: TimeParser = field(default_factory=TimeParser)
    arms: Counter[str] = field(default_factory=Counter)
    without_unit: int = 0
    parts: dict[str, list[pl.Series]] = field(default_factory=dict)

    def add(self, block: CellBlock) -> None:
        rows = block.cells
        arm = self._arms(rows)
        kept = arm != UNENROLLED
        if self.layout.unit:
            unit = self._units(rows[self.layout.unit], rows[LINE])
            self.without_unit += int((kept & unit.is_null()).sum())
            kept &= unit.is_not_null()
            self._keep(_UNIT, unit.filter(kept).hash())
        rows = rows.filter(kept)
        self._keep(_ARM, arm.filter(kept))
        self._keep(LINE, rows[LINE])
        if self.layout.time:
            self.times.read(rows[self.layout.time], rows[LINE])
        self.numbers.settle([rows[name] for name in self.columns])
        for name in self.columns:
            self._keep(name, self.numbers.read(rows[name], rows[LINE], block.separator))
        if self.arms.total() > MOST_ROWS:
            raise UserError(f"has more than {MOST_ROWS:,} rows; write one row a unit, or a sample")

    def _keep(self, name: str, part: pl.Series) -> None:
        self.parts.setdefault(name, []).append(part)

    def _pop(self, name: str) -> NDArray[np.generic]:
        return np.concatenate([part.to_numpy() for part in self.parts.pop(name)])

    def _arms(self, rows: pl.DataFrame) -> pl.Series:
        names = file_formats.labels(rows[self.layout.arm])
        if names.has_nulls():
            filled = rows.drop(LINE).select(pl.any_horizontal(pl.all().str.strip_chars() != ""))
            names = pl.repeat("", len(rows), eager=True).zip_with(
                names.is_null() & filled.to_series().fill_null(False), names
            )
        counts: dict[str, int] = dict(names.drop_nulls().rename("").value_counts().rows())
        self.arms.update(counts)
        if len(self.arms) > _MOST_ARMS:
            raise UserError(
                f"column {self.layout.arm!r} has over {_MOST_ARMS:,} different values; "
                "give --arm the column that says which version served the row"
            )
        numbered = {name: self._arm_of(name) for name in counts}
        return names.replace_strict(numbered, default=UNENROLLED, return_dtype=pl.Int8)

    def _arm_of(self, name: str) -> int:
        given = pl.Series([self.layout.control, self.layout.candidate])
        wanted = file_formats.labels(given).fill_null("")
        for form in (str, _loosely):
            arms = [arm for arm in ARMS if form(wanted[arm]) == form(name)]
            if len(arms) == 1:
                return arms[0]
        return UNENROLLED

    def _units(self, column: pl.Series, lines: pl.Series) -> pl.Series:
        ids = file_formats.labels(column)
        rounded = ids.str.contains(r"^\d\.\d{1,9}[eE]\+\d\d$")
        problem = "is an id that a spreadsheet has rounded; export the column as text"
        file_formats.refuse_any(rounded, column, lines, problem)
        return ids.set(ids.is_in(["NA", "N/A", "#N/A", "NaN", "NULL", "null", "None", "\\N"]), None)

    def finish(self) -> ExperimentLog:
        self._check_arms()
        line = np.asarray(self._pop(LINE), np.uint32)
        arm = np.asarray(self._pop(_ARM), np.int8)
        unit = _numbered(self._pop(_UNIT)) if self.layout.unit else np.arange(len(arm), dtype="i4")
        mixed = _in_both_arms(unit, arm)
        kept = ~mixed[unit] if mixed.any() else slice(None)
        if len(np.unique(arm[kept])) < 2:
            raise UserError(
                f"an arm has no {self.layout.unit!r} of its own; "
                "give --unit the column of the ids that were randomised"
            )
        others = {name: n for name, n in self.arms.most_common() if self._arm_of(name) not in ARMS}
        notes = []
        if others:
            notes.append(f"Ignored the rows of other arms: {_list_arms(others)}.")
        if self.without_unit:
            rows = counted(self.without_unit, "row")
            notes.append(f"Ignored {rows} with no {self.layout.unit!r}.")
        if mixed.any():
            notes.append(
                f"Left out {counted(int(mixed.sum()), 'unit')} found in both arms, the first on "
                f"line {line[mixed[unit].argmax()]}. Check how units were assigned."
            )
        return ExperimentLog(
            line=line[kept],
            arm=arm[kept],
            unit=_numbered(unit[kept]) if mixed.any() else unit,
            time=self.times.finish().to_numpy()[kept] if self.layout.time else None,
            values={name: np.asarray(self._pop(name), float)[kept] for name in self.columns},
            other_arms=others,
            without_unit=self.without_unit,
            in_both_arms=int(mixed.sum()),
            notes=tuple(notes),
        )

    def _check_arms(self) -> None:
        if not self.arms:
            raise UserError("has no rows below its header")
        found = {self._arm_of(name) for name in self.arms}
        for arm, flag in ((CONTROL, "control"), (CANDIDATE, "candidate")):
            if arm not in found:
                raise UserError(
                    f"no row has {getattr(self.layout, flag)!r} in column {self.layout.arm!r}; "
                    f"give --{flag} one of {_list_arms(dict(self.arms.most_common()))}"
                )


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _list_arms(arms: dict[str, int]) -> str:
    shown = [
        f"{repr(name[:40]) if name else 'none'} ({counted(count, 'row')})"
        for name, count in list(arms.items())[:8]
    ]
    return ", ".join(shown) + (f" and {len(arms) - 8} more" if len(arms) > 8 else "")


def _numbered(keys: NDArray[np.generic]) -> NDArray[np.int32]:
    """Equal keys get equal numbers. It takes half the memory of `np.unique`."""
    order = np.argsort(keys)
    keys = keys[order]
    numbers = np.zeros(len(keys), np.int32)
    numbers[order[1:]] = np.cumsum(keys[1:] != keys[:-1], dtype=np.int32)
    return numbers


def _in_both_arms(unit: NDArray[np.int32], arm: NDArray[np.int8]) -> NDArray[np.bool_]:
    seen = np.zeros((2, unit.max(initial=0) + 1), bool)
    seen[arm, unit] = True
    return np.asarray(seen.all(axis=0))
