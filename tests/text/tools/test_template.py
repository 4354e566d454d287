"""The data of the templates `tools` and `agent`."""

import re
import runpy
from pathlib import Path

from trainer.assets import ROOT


def test_the_script_writes_the_templates_rows_and_holds_its_questions_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str((shipped := ROOT / "jobs/products") / "make_data.py"))
    written = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert written == {file.name: file.read_text() for file in shipped.glob("*.jsonl")}

    def numbers(name):
        return {tuple(re.findall(r"\d+", line)[:2]) for line in Path(name).read_text().splitlines()}

    assert not numbers("val.jsonl") & (numbers("train.jsonl") | numbers("transcripts.jsonl"))
