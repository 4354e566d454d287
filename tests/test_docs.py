"""The manual against the product."""

import re

import pytest
import typer

from tests.support.running import rlk
from tests.support.tutorials import commands_of
from tools import reference
from trainer.assets import ROOT
from trainer.cli.app import app

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
QUICK = ("templates", "init", "schema", "render")


def rlk_commands_of(page):
    return [words for program, *words in commands_of(page) if program == "rlk"]


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.reference(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_parse(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                anchor
            )
    for words in rlk_commands_of(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        if not hasattr(command, "commands"):
            command.make_context("rlk", words)


def test_the_quick_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick = {tuple(words) for page in PAGES for words in rlk_commands_of(page) if words[0] in QUICK}
    assert {words[0] for words in quick} == set(QUICK)
    for words in sorted(quick):
        assert rlk(*words).stdout
