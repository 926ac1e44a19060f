"""The manual's links, and that its reference names the whole public surface."""

import argparse
import importlib
import inspect
import re

import pytest

import ftrt
from ftrt.launch import cli
from tests.docs.pages import BLOCK, PATHS, ROOT, Page


def anchors(path):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        yield (path.parent / target).resolve() if target else path, anchor


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_links_lead_somewhere(path):
    for target, anchor in links(path):
        assert target.exists() and (not anchor or anchor in anchors(target)), (target, anchor)


def test_the_readme_leads_to_every_page():
    linked = {target.name for target, _ in links(PATHS["README.md"])}
    assert PATHS.keys() - linked == {"README.md"}


def test_the_pages_that_code_names_exist():
    folders = ("ftrt", "benchmarks", "examples", "tests")
    files = [
        f for name in folders for kind in ("py", "yaml") for f in ROOT.glob(f"{name}/**/*.{kind}")
    ]
    named = {name for file in files for name in re.findall(r"docs/([\w-]+\.md)", file.read_text())}
    assert named and named <= PATHS.keys()


def missing(words, *pages):
    text = " ".join(Page(page).text for page in pages)
    return [word for word in words if not re.search(rf"(?<![\w-]){word}(?![\w-])", text)]


def test_the_api_has_every_public_name_and_argument():
    modules = [ftrt, ftrt.comm, ftrt.ckpt, ftrt.coord]
    words = [name for module in modules for name in module.__all__]
    words += [name for name in vars(ftrt.Manager) if not name.startswith("_")]
    for name in ("Manager", "DistributedDataParallel", "ElasticLoader", "StreamLoader", "DiLoCo"):
        parameters = inspect.signature(getattr(ftrt, name)).parameters.values()
        words += [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
    assert missing(words, "api.md") == []


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_commands_has_every_flag_of(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(cli._COMMANDS[command][0]).add_arguments(parser)
    flags = [flag for action in parser._actions for flag in action.option_strings[:1]]
    assert flags and missing(flags, "commands.md") == []
