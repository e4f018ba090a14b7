import csv
import json
from dataclasses import dataclass

import pytest
import yaml
from typer.testing import CliRunner

from rampgate.cli.main import app
from rampgate.errors import UserError


@dataclass
class Ran:
    code: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    def metric(self, name):
        return next(metric for metric in self.json["metrics"] if metric["name"] == name)


@pytest.fixture
def command(tmp_path):
    """Runs a command on a policy's spec. A refusal is exit 2 and its message, as `main` has it."""

    def run(verb, spec, *arguments, output="json"):
        policy = tmp_path / "policy.yaml"
        head = {"apiVersion": "rampgate.dev/v1alpha1", "kind": "RolloutPolicy"}
        policy.write_text(yaml.safe_dump(head | {"metadata": {"name": "p"}, "spec": spec}))
        words = [verb, "-f", str(policy), "-o", output, *map(str, arguments)]
        try:
            result = CliRunner().invoke(app, words, catch_exceptions=False)
        except UserError as error:
            return Ran(2, str(error))
        return Ran(result.exit_code, result.stdout)

    return run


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
