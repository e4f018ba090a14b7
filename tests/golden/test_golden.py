"""Seeded decisions and commands give what was recorded. See record.py to change that."""

import pytest

from tests.golden.cases import GOLDEN, HERE


@pytest.mark.parametrize("path", GOLDEN)
def test_the_output_is_as_recorded(path):
    assert GOLDEN[path]().splitlines() == (HERE / path).read_text(encoding="utf-8").splitlines()


def test_every_golden_file_is_checked():
    assert {path.relative_to(HERE).as_posix() for path in HERE.rglob("*.txt")} == set(GOLDEN)
