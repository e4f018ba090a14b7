"""Files as people save them give the clean file's rows, or a message that names the cause."""

import gzip
import json

import numpy as np
import pytest

from rampgate.analyze import file_formats
from rampgate.analyze.experiment_log import LogLayout, read_log
from rampgate.errors import UserError

CLEAN = "user,arm,ok,cost\n1,old,true,1.25\n2,new,false,1200.5\n2,new,true,\n"
RECORDS = [
    {"user": 1, "arm": "old", "ok": True, "cost": 1.25},
    {"arm": "new", "user": "2", "ok": 0, "cost": "1200.5", "more": {"a": [1]}},
    {"user": 2.0, "arm": "new", "ok": "yes", "cost": float("nan")},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", columns=("ok", "cost"), **layout):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(path, LogLayout("arm", "old", "new", **{"unit": "user"} | layout), columns)

    return read


def assert_clean(log):
    assert log.arm.tolist() == [0, 1, 1]
    assert log.unit[0] != log.unit[1] == log.unit[2]
    assert log.values["ok"].tolist() == [1, 0, 1]
    np.testing.assert_array_equal(log.values["cost"], [1.25, 1200.5, np.nan])


SAME = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip("\n"),
    "blank lines": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "title": "Export by arm\narm\n\n" + CLEAN,
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "header in capitals": CLEAN.replace("user,arm,ok", "User,ARM,Ok"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "words": CLEAN.replace("true", "YES").replace("false", "No").replace(",\n", ",NA\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands spaces": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1\xa0200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "an id as a float": CLEAN.replace("2,new,true", "2.0,New,true"),
    "no-break space in an id": CLEAN.replace("2,new,f", "a b,new,f").replace("2,n", "a\xa0b,n"),
    "json lines": LINES,
    "json lines from windows": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
}


@pytest.mark.parametrize("block", [file_formats.BLOCK, 70])
@pytest.mark.parametrize("form", SAME)
def test_reads_the_same_rows(read, form, block, monkeypatch):
    monkeypatch.setattr(file_formats, "BLOCK", block)
    log = read(SAME[form])
    assert_clean(log)
    assert not log.notes


def test_reads_gzip_and_a_named_encoding(read):
    assert_clean(read(gzip.compress(LINES.encode()), "log.jsonl.gz"))
    assert_clean(read(CLEAN.encode("utf-16"), encoding="utf-16"))


REFUSED = {
    "": "empty",
    "user,arm,ok,cost\n": "no rows below its header",
    CLEAN.replace("cost", "price"): "no column 'cost'; line 1 has 'user', 'arm', 'ok', 'price'",
    CLEAN.replace("cost", "cost,cost"): "2 columns named 'cost'",
    CLEAN.replace("1200.5", "1,200.5"): "line 3: '2,new,false,1,200.5' has more cells",
    CLEAN.replace("1200.5", "1,200,5,6"): "line 3: .* has more cells",
    CLEAN.replace("1200.5", '12" wide'): "line 3: .* stray quote",
    CLEAN.replace("1200.5", "about 7"): "line 3: 'about 7' in column 'cost' is no number",
    CLEAN.replace("1200.5", "#DIV/0!"): "line 3: '#DIV/0!'",
    CLEAN.replace("1200.5", "inf"): "line 3: 'inf' .* too large",
    CLEAN.replace("1200.5", '"12,5"'): "line 3: '12,5' .* like 1234.5",
    "user;arm;ok;cost\n1;old;1;1.250\n2;new;0;7\n": "line 2: '1.250' .* --decimal",
    'user,arm,ok,cost\n1,old,1,7\n2,new,0,"1,250"\n': "line 3: '1,250' .* --decimal",
    CLEAN.replace("1,old", "1.23457E+15,old"): "line 2: .* spreadsheet has rounded",
    CLEAN.replace("new", "b"): r"no row has 'new' .* --candidate one of 'b' \(2 rows\), 'old'",
    CLEAN.replace("2,new", "1,new"): "an arm has no 'user' of its own",
    CLEAN.replace("2,new", ",new"): "an arm has no 'user' of its own",
    CLEAN.replace("old", "älter").encode("cp1252"): "--encoding",
    json.dumps(RECORDS): "one JSON array",
    LINES + "\n// done\n": "line 5: '// done'",
    LINES.replace("1.25", "Infinity"): "line 1: .*Infinity is no JSON number",
    LINES.replace("cost", "price"): "no line has a value for 'cost'",
}


@pytest.mark.parametrize(("content", "message"), REFUSED.items(), ids=REFUSED.values())
def test_names_the_cause(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_decimal_mark_can_be_given(read):
    content = "user;arm;ok;cost\n1;old;1;1.250\n2;new;0;7\n"
    assert read(content, decimal=",").values["cost"][0] == 1250
    assert read(content, decimal=".").values["cost"][0] == 1.25


@pytest.mark.parametrize("block", [file_formats.BLOCK, 40])
def test_lines_are_counted_through_quoted_line_breaks(read, block, monkeypatch):
    monkeypatch.setattr(file_formats, "BLOCK", block)
    rows = "".join(f'{n},old,"two\nlines, ""quoted""",1,2\n' for n in range(20))
    with pytest.raises(UserError, match="line 42: 'oops'"):
        read(f"user,arm,text,ok,cost\n{rows}99,new,x,1,oops\n")


def test_says_what_it_left_out(read):
    log = read(CLEAN + "3,third,x,x\n,Total,2,9\n,new,1,1\n4,old,1,1\n4,new,1,1\n")
    assert_clean(log)
    assert log.other_arms == {"third": 1, "Total": 1}
    assert (log.without_unit, log.in_both_arms) == (1, 1)
    assert "1 unit found in both arms, the first on line 8" in log.notes[-1]


def test_without_a_unit_column_duplicate_rows_are_kept(read):
    assert read("arm,ok\nold,1\nold,1\nnew,1\n", unit=None, columns=["ok"]).units == 3


@pytest.mark.parametrize(
    "time",
    [
        "2024-01-31T09:30:00Z",
        "2024-01-31 09:30:00.000",
        "2024-01-31 09:30",
        "2024-01-31T15:00:00+05:30",
        "2024-01-31 04:30:00 -0500",
        "2024-01-31 09:30:00+00",
        "2024-01-31 09:30:00 UTC",
        "2024/01/31 09:30:00",
        "31.01.2024 09:30",
        "31 Jan 2024 09:30:00",
        "1706693400",
        "1706693400000",
        "1706693400000000000",
    ],
)
def test_reads_times(read, time):
    log = read(f"user,arm,at\n1,old,{time}\n2,new,{time}\n", columns=[], time="at")
    assert log.time.tolist() == pytest.approx([1706693400] * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("time", "message"),
    [("01/02/2024", "day or the month first"), ("noon", "is no time"), ("", "is no time")],
)
def test_refuses_an_unclear_time(read, time, message):
    with pytest.raises(UserError, match=f"line 3: .*{message}"):
        read(f"user,arm,at\n1,old,2024-01-31\n2,new,{time}\n", columns=[], time="at")


@pytest.mark.parametrize("block", [file_formats.BLOCK, 30])
@pytest.mark.parametrize(
    "dates", [("9/2/2016 1:30 PM", "9/24/2016"), ("02/09/2016 13:30", "24-09-2016")]
)
def test_any_row_settles_the_order_of_day_and_month(read, dates, block, monkeypatch):
    monkeypatch.setattr(file_formats, "BLOCK", block)
    rows = f"1,old,{dates[0]}\n" * 5 + f"2,new,{dates[1]}\n"
    log = read(f"user,arm,at\n{rows}", columns=[], time="at")
    assert log.time.tolist() == [1472823000] * 5 + [1474675200]


def test_refuses_dates_in_both_orders(read):
    with pytest.raises(UserError, match=r"line 2: '9/24/2016' .* cannot have the day first"):
        read("user,arm,at\n1,old,9/24/2016\n2,new,24/9/2016\n", columns=[], time="at")
