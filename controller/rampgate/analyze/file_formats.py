"""CSV and JSON Lines files as blocks of text cells, and cells as numbers and labels.

A file is read a block at a time, so memory follows the columns that are used, not the file's size.
A cell that could be read in two ways is refused, with its line.
"""

import csv
import gzip
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Literal

import polars as pl

from rampgate.errors import UserError

LINE = "\0line"
"""The column of line numbers. No header can have this name."""
BLOCK = 8 * 2**20
LONGEST_ROW = 16 * 2**20
HEADER_WITHIN = 50
_SEPARATORS = ",;\t|"
_BARE_NAN = re.compile(r'(?<=":) ?NaN(?= ?[,}])')

DecimalMark = Literal[".", ","]
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n", "-"]
_WORDS = dict.fromkeys(["true", "t", "yes", "y"], "1")
_WORDS |= dict.fromkeys(["false", "f", "no", "n"], "0")
_ENDINGS = dict.fromkeys(["ok", "success", "succeeded", "successful"], "0")
_ENDINGS |= dict.fromkeys(["error", "fail", "failed", "failure", "timeout"], "1")
"""Words for how a request ended, which only an errors column may hold."""
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
"""1,234 or 1.234: a little over one, or over a thousand."""
_LARGEST = 1e100
"""Past this, sums of squares could overflow."""


@dataclass(frozen=True, slots=True)
class CellBlock:
    cells: pl.DataFrame
    """`LINE`, and each wanted column as text."""
    separator: str | None = None


def read_blocks(path: Path, columns: Sequence[str], encoding: str) -> Iterator[CellBlock]:
    """The wanted columns. The header is the first line that names the first of them."""
    texts = _read_text(path, encoding)
    first = next(texts, "")
    opening = first.lstrip()
    if not opening:
        raise UserError("the file is empty; export it again")
    if re.match(r"\[\s*[{\]]", opening):
        raise UserError("the file is one JSON array; write one object a line, as jq -c '.[]' does")
    named_json = {".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes}
    if named_json or opening.startswith("{"):
        return _json_blocks(chain([first], texts), columns)
    return _csv_blocks(first, texts, columns)


def _read_text(path: Path, encoding: str) -> Iterator[str]:
    """Whole lines, about a block at a time."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            while text := file.read(BLOCK):
                rest = file.readline(LONGEST_ROW)
                if len(rest) == LONGEST_ROW:
                    raise UserError("a line is longer than 16 MB; write one row a line")
                yield (text + rest).removesuffix("\n") + "\n"
    except UnicodeError:
        raise UserError(
            f"the file is not {encoding.removesuffix('-sig')} text; save it as CSV UTF-8, or name "
            "its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except (OSError, EOFError, LookupError) as error:
        raise UserError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _json_blocks(texts: Iterator[str], columns: Sequence[str]) -> Iterator[CellBlock]:
    line = 1
    unseen = set(columns)
    sample = ""
    for text in texts:
        if "NaN" in text:  # Python's json module writes it for a missing number.
            text = _BARE_NAN.sub("null", text)
        count = text.count("\n")
        if not text.isspace():
            cells = _json_cells(text, range(line, line + count), columns)
            unseen = {name for name in unseen if cells[name].null_count() == len(cells)}
            sample = sample or text.lstrip().partition("\n")[0]
            yield CellBlock(cells)
        line += count
    if unseen:
        keys = _listed(list(json.loads(sample)))
        raise UserError(f"no line has a value for {min(unseen)!r}; the first line has {keys}")


def _json_cells(text: str, lines: range, columns: Sequence[str]) -> pl.DataFrame:
    try:
        cells = pl.read_ndjson(text.encode(), schema=dict.fromkeys(columns, pl.String))
    except pl.exceptions.PolarsError as error:
        raise _json_error(text.split("\n"), lines.start, error) from None
    numbers = pl.Series(LINE, lines, pl.UInt32)
    if len(cells) < len(lines):
        numbers = numbers.filter([bool(row.strip(" \t")) for row in text.split("\n")[:-1]])
    return cells.with_columns(numbers)


def _json_error(lines: list[str], first: int, error: Exception) -> UserError:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is no JSON number")

    for number, row in enumerate(lines, first):
        try:
            if row.strip() and not isinstance(json.loads(row, parse_constant=refuse), dict):
                raise ValueError("not an object")
        except (ValueError, RecursionError) as fault:
            cause = getattr(fault, "msg", fault)
            return UserError(
                f"line {number}: {row[:60]!r} cannot be read ({cause}); "
                "write one JSON object a line and nothing else"
            )
    return UserError(f"is not JSON Lines from line {first} on: {str(error)[:200]}")


def _csv_blocks(first: str, rest: Iterator[str], columns: Sequence[str]) -> Iterator[CellBlock]:
    *top, tail = first.split("\n", HEADER_WITHIN)
    index, separator, header = _find_header(top, columns[0])
    places = {name: _column_index(name, header, index + 1) for name in columns}
    line = index + 2
    for text in _whole_rows(chain(["\n".join([*top[index + 1 :], tail])], rest)):
        if text.strip():
            yield CellBlock(_csv_cells(text, line, separator, len(header), places), separator)
        line += text.count("\n")


def _find_header(lines: list[str], column: str) -> tuple[int, str, list[str]]:
    """The widest parse of the top lines that names the column, which passes over titles."""
    parses = [
        (index, separator, _split_line(line[:100_000], separator))
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    naming = [each for each in parses if _loosely(column) in map(_loosely, each[2])]
    index, separator, header = max(naming or parses, key=lambda each: sum(map(bool, each[2])))
    return index, separator, [name.strip() for name in header]


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _column_index(name: str, header: list[str], line: int) -> int:
    exact = [place for place, title in enumerate(header) if title == name]
    places = exact or [i for i, title in enumerate(header) if _loosely(title) == _loosely(name)]
    if not places:
        raise UserError(f"there is no column {name!r}; line {line} has {_listed(header)}")
    if len(places) > 1:
        raise UserError(f"line {line} has {len(places)} columns named {name!r}; rename all but one")
    return places[0]


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) + (" and more" if names[30:] else "")


def _whole_rows(texts: Iterator[str]) -> Iterator[str]:
    """Moves a row whose quoted cell spans two blocks into the second."""
    held = ""
    for text in texts:
        held += text
        if held.count('"') % 2 == 0 or len(held) > BLOCK + LONGEST_ROW:
            yield held
            held = ""
        else:
            lines = held.split("\n")[:-1]
            whole = _row_starts(lines)[-1]
            yield "".join(f"{row}\n" for row in lines[:whole])
            held = "".join(f"{row}\n" for row in lines[whole:])
    yield held


def _row_starts(lines: list[str]) -> list[int]:
    """The indexes of the lines that begin outside quotes."""
    quotes = accumulate((line.count('"') for line in lines[:-1]), initial=0)
    return [index for index, before in enumerate(quotes) if before % 2 == 0]


def _csv_cells(
    text: str, line: int, separator: str, width: int, places: dict[str, int]
) -> pl.DataFrame:
    # One column more than the header has, to notice a row whose cells have shifted.
    header = separator.join(map(str, range(width + 1)))
    try:
        cells = pl.read_csv(f"{header}\n{text}".encode(), separator=separator, infer_schema=False)
    except pl.exceptions.PolarsError:
        raise _csv_error(text, line, separator, width) from None
    if len(cells) == text.count("\n"):
        starts = pl.int_range(len(cells), dtype=pl.UInt32, eager=True)
    else:
        starts = pl.Series(_row_starts(text.split("\n")[:-1]), dtype=pl.UInt32)
    if len(starts) != len(cells) or (cells[str(width)].str.strip_chars() != "").any():
        raise _csv_error(text, line, separator, width)
    wanted = (pl.col(str(place)).alias(name) for name, place in places.items())
    return cells.select(*wanted, (starts + line).alias(LINE))


def _csv_error(text: str, first: int, separator: str, width: int) -> UserError:
    lines = text.split("\n")[:-1]
    starts = _row_starts(lines)
    quoted = '"[^"]*"(?:"[^"]*")*'
    cell = re.compile(f'(?:{quoted}|[^"{separator}\n]*)(?:[{separator}]|$)')
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        row = "\n".join(lines[start:end])
        cells = cell.findall(row)
        shown = f"line {first + start}: {lines[start][:80]!r}"
        if "".join(cells) != row:
            return UserError(
                f"{shown} has a stray quote; put quotes around the whole cell, straight after "
                "the separator, and double those inside it"
            )
        if any(extra.strip(f" {separator}") for extra in cells[width:]) or len(cells) > width + 2:
            return UserError(
                f"{shown} has more cells than the header's {width}; "
                f"put quotes around any value that holds {separator!r}"
            )
    return UserError(f"is not CSV from line {first} on; save it again as CSV")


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


@dataclass
class NumberParser:
    """Reads one file's numbers. Its first unmistakable number settles the decimal mark."""

    mark: DecimalMark | None = None
    errors_columns: Sequence[str] = ()

    def settle(self, columns: list[pl.Series]) -> None:
        if self.mark or not columns:
            return
        text = pl.concat([column.rename("") for column in columns]).str.strip_chars()
        plain = text.filter(text.str.contains(r"^[+-]?[\d.,\s']*[.,]\d+([eE][+-]?\d+)?$"))
        telling = plain.filter(~plain.str.contains(_AMBIGUOUS))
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
            values = self._read_spellings(cells, lines, point)
        values = values.fill_null(float("nan"))
        endless = values.is_not_nan() & (values.abs() > _LARGEST)
        refuse_any(endless, cells, lines, "is too large to average; correct it or leave it empty")
        return values

    def _read_spellings(self, cells: pl.Series, lines: pl.Series, point: bool) -> pl.Series:
        # Each distinct spelling is read once: a yes-or-no column has only a few.
        spellings = cells.unique().drop_nulls()
        text = spellings.str.normalize("NFKC").str.strip_chars(' \t"').str.to_lowercase()
        of_errors = cells.name in self.errors_columns
        text = text.replace(_WORDS | _ENDINGS if of_errors else _WORDS).str.replace(
            "\u2212", "-", literal=True
        )
        if self.mark is None:
            unsure = text.str.contains(_AMBIGUOUS) & (text.str.contains(",") | (not point))
            problem = "could hold a decimal mark or a thousands mark; give --decimal . or ,"
            refuse_any(cells.is_in(spellings.filter(unsure).implode()), cells, lines, problem)
        mark, group = (",", ".") if self.mark == "," else (".", ",")
        grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}([{group} ']\d{{3}})+([{mark}]\d*)?$")
        bare = text.str.replace_all(f"[{group} ']", "").zip_with(grouped, text)
        numbers = bare.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
        unread = numbers.is_null() | bare.str.contains(group, literal=True)
        wrong = unread & ~text.is_in(_MISSING)
        problem = f"is no number; write one like 1234{mark}5, true or false, or leave it empty"
        if of_errors:
            problem = "is no HTTP status; write one like 503, true or false, or ok or error"
        refuse_any(cells.is_in(spellings.filter(wrong).implode()), cells, lines, problem)
        return cells.replace_strict(spellings, numbers, default=None, return_dtype=pl.Float64)
