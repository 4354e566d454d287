"""The tutorial's files make the template `tools`, so its figures hold for both."""

import re
import runpy
from pathlib import Path

from tests.support.running import load
from tests.support.tutorials import write_files
from trainer.runs.changes import identity
from trainer.spec.inputs import Inputs


def test_the_tutorial_builds_the_template_and_holds_its_questions_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files("teach-a-tool.md")
    runpy.run_path("make_data.py")
    built, template = (
        identity(job.to_dict(), Inputs(job).hashes()) for job in map(load, ("job.yaml", "tools"))
    )
    assert built == template

    def numbers(name):
        return {tuple(re.findall(r"\d+", line)[:2]) for line in Path(name).read_text().splitlines()}

    assert not numbers("val.jsonl") & (numbers("train.jsonl") | numbers("transcripts.jsonl"))
