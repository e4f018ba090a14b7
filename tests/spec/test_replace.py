"""A misspelt or mistyped change of a model is caught, by mypy and again when it runs."""

import subprocess
import sys
from pathlib import Path

import pytest

from rampgate.spec.state import Limit

MISTAKES = """
from rampgate.spec.state import Run

def change(run: Run) -> None:
    run.replace(paused=True)
    run.replace(pasued=True)
    run.replace(paused="yes")
"""


def test_an_unknown_field_is_refused():
    with pytest.raises(TypeError, match="Limit has no field ammount"):
        Limit(amount=1).replace(ammount=2)


def test_mypy_checks_the_changes_against_the_fields(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    command = [sys.executable, "-m", "mypy", tmp_path / "mistakes.py"]
    found = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    errors = [line.partition(".py:")[2] for line in found.stdout.splitlines() if "error:" in line]
    assert len(errors) == 2, found.stdout
    assert errors[0].startswith('6: error: Unexpected keyword argument "pasued"')
    assert errors[1].startswith('7: error: Argument "paused"')
