"""The YAML on the pages about routes and Prometheus, and the policies that they name."""

import re
from pathlib import Path

import pytest
import yaml

from rampgate.spec.config import Config
from rampgate.spec.load import parse
from tests.cluster.routes.test_compatibility import found
from tests.support.processes import rampgate
from tests.support.routes import backend

ROOT = Path(__file__).parents[3]


def blocks(page):
    return re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["migrating.md", "gateway.md"])
def test_the_resources_are_valid(page, tmp_path):
    (ours,) = (block for block in blocks(page) if "rampgate.dev/v1alpha1" in block)
    policy = (ROOT / "policies/prompt-change.yaml").read_text()
    (tmp_path / "all.yaml").write_text(f"{policy}---\n{ours}")
    done = rampgate("validate", "-f", tmp_path / "all.yaml")
    assert done.returncode == 0, done.stderr


def test_the_servers_and_the_metrics_are_valid():
    servers, *metrics = map(yaml.safe_load, blocks("prometheus.md"))
    assert parse(Config, servers).prometheus["mimir"].serves("ml-search")
    rollout = {"candidate": backend("v2", workload={"name": "v2"})}
    assert [found(each, rollout) for each in metrics] == ["", ""]


@pytest.mark.parametrize("path", sorted(ROOT.glob("policies/gateway-*.yaml")), ids=lambda p: p.name)
def test_the_gateway_policies_need_no_router(path):
    assert found(yaml.safe_load(path.read_text())["spec"]) == ""
