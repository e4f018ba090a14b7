"""Runs `plan`, `simulate` or `analyze` on a policy's spec, in this process."""

import json
from dataclasses import dataclass

import yaml
from typer.testing import CliRunner

from rampgate.cli.main import app
from rampgate.errors import UserError


@dataclass
class CommandResult:
    code: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    def metric(self, name):
        return next(metric for metric in self.json["metrics"] if metric["name"] == name)


def run_command(folder, verb, spec, *arguments, output="json"):
    """A refusal is exit 2 and its message, as `main` has it."""
    policy = folder / "policy.yaml"
    head = {"apiVersion": "rampgate.dev/v1alpha1", "kind": "RolloutPolicy"}
    policy.write_text(yaml.safe_dump(head | {"metadata": {"name": "p"}, "spec": spec}))
    words = [verb, "-f", str(policy), "-o", output, *map(str, arguments)]
    try:
        result = CliRunner().invoke(app, words, catch_exceptions=False)
    except UserError as error:
        return CommandResult(2, str(error))
    return CommandResult(result.exit_code, result.stdout)
