import csv
from functools import partial

import pytest

from tests.support.policy_commands import run_command


@pytest.fixture
def command(tmp_path):
    return partial(run_command, tmp_path)


@pytest.fixture
def analyze(command, tmp_path):
    """Analyzes columns, whose `arm` is 0 for the control and 1 for the candidate."""

    def run(spec, columns, *arguments, output="json"):
        data = tmp_path / "log.csv"
        with data.open("w", newline="") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
        arms = "--arm", "arm", "--control", "0", "--candidate", "1"
        return command("analyze", spec, data, *arms, *arguments, output=output)

    return run
