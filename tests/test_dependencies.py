"""Whatever the product imports has a lower bound, and `make test-lowest` runs on those bounds."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(text) for text in PROJECT["dependencies"]]
BOUNDS = {
    canonicalize_name(each.name): Version(bound.version)
    for each in REQUIRED
    for bound in each.specifier
    if bound.operator == ">=" and (not each.marker or each.marker.evaluate())
}
WITH_OTHERS = {"rampgate", "pydantic_core", "compression", "backports"}
"""pydantic pins its core, and the last two stand in for each other by Python's version."""


def imported():
    for file in (ROOT / "controller").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_every_library_that_is_imported_has_a_lower_bound():
    modules = {name.partition(".")[0] for name in imported()}
    providers = packages_distributions()
    unbounded = {
        module
        for module in modules - sys.stdlib_module_names - WITH_OTHERS
        if not BOUNDS.keys() & map(canonicalize_name, providers[module])
    }
    assert not unbounded


@pytest.mark.skipif(Path(sys.prefix).name != "lowest", reason="is for `make test-lowest`")
def test_the_lowest_versions_are_the_bounds_themselves():
    assert {name: Version(version(name)) for name in BOUNDS} == BOUNDS
