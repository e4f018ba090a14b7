"""The docs' resources, commands and links are real."""

import re
from pathlib import Path

import pytest
import typer

from rampgate.cli.main import app
from rampgate.lifecycle.admission import problems_in
from rampgate.spec.load import read_policy, resources_in
from rampgate.spec.yaml_files import parse_documents

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_whole_resource_is_valid(tmp_path):
    blocks = [
        (page.name, block)
        for page in PAGES
        for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        if re.search("^apiVersion: rampgate.dev", block, re.MULTILINE)
    ]
    assert blocks
    for name, block in blocks:
        if name == "analyze.md":  # A logged experiment needs neither a unit nor stages.
            (tmp_path / name).write_text(block)
            assert read_policy(tmp_path / name, live=False).metrics
            continue
        assert problems_in(resources_in(parse_documents(block.encode(), name), name)) == []


@each_page
def test_every_command_and_option_exists(page):
    commands = typer.main.get_command(app).commands
    mention = r"(?:^\s*|`|\$ |kubectl )rampgate ([a-z]+)([^`|#&;\n]*)"
    for verb, rest in re.findall(mention, page.read_text(), re.MULTILINE):
        assert verb in commands
        known = {name for option in commands[verb].params for name in option.opts} | {"--help"}
        assert set(re.findall(r"(?<= )--?[a-z][a-z-]*", rest)) <= known, f"rampgate {verb}{rest}"


@each_page
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
