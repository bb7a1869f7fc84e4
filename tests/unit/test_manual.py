"""The documentation's links resolve, and its examples are valid for the current code."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from rackline.cli.main import app
from rackline.spec.loading import parse_job

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_readme_links_to_every_page():
    readme = PAGE_PATHS[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGE_PATHS[1:] if f"(docs/{page.name})" not in readme] == []


def test_example_manifests_are_valid():
    manifests = [
        block
        for page in PAGE_PATHS
        for block in extract_code_blocks(page, "yaml")
        if "kind: TrainingJob" in block
    ]
    assert manifests
    assert all(parse_job(manifest.encode(), "the manual").spec.workers for manifest in manifests)


def test_example_commands_use_existing_options():
    commands = typer.main.get_command(app).commands
    text = "".join(block for page in PAGE_PATHS for block in extract_code_blocks(page, "sh"))
    lines = re.findall(r"^(?:\S*/)?rackline ([^|>#\n]*)", text, re.MULTILINE)
    assert lines
    for name, *arguments in map(shlex.split, lines):
        known_options = {
            option
            for parameter in commands[name].params
            for option in (*parameter.opts, *parameter.secondary_opts)
        }
        rackline_arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
        assert {
            argument.partition("=")[0] for argument in rackline_arguments if re.match("--?[a-zA-Z]", argument)
        } <= known_options


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [("codecs.md", "payload"), ("decentralized.md", "loader"), ("workers.md", "report")],
)
def test_python_examples_run(name, expected_name):
    script_globals = {"dataset": range(100)}
    exec("\n".join(extract_code_blocks(REPOSITORY_ROOT / "docs" / name, "python")), script_globals)
    assert expected_name in script_globals
