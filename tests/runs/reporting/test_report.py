"""The HTML report and the model card."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.support.running import rlk, train
from trainer.runs.reporting import report
from trainer.runs.reporting.report import Chart, Series

HOSTILE = "a </td><script>alert(1)</script> \x1b[2J {{ 7 * 7 }} ````"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self._in_cell = [], [], False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.rows += [[]] * (tag == "tr")
        if tag == "td":
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag != "td"

    def handle_data(self, text):
        if self._in_cell:
            self.rows[-1][-1] += text


def test_a_report_overlays_runs_shows_what_differs_and_keeps_text_as_text(project):
    Path("odd.jsonl").write_text(json.dumps({"prompt": HOSTILE}))
    first = train("rloo.yaml", "one", "data.val=odd.jsonl")
    train("rloo.yaml", "two", "data.val=odd.jsonl", "optimizer.lr=0.01", stop_after=3)
    rlk("report", "one", "two", "--out", "pages/both.html")
    page = Page(Path("pages/both.html").read_text())
    assert not [each for each in page.tags if each[0] == "link" or {"src", "href"} & set(each[1])]
    assert [each for tag, each in page.tags if tag == "script"] == [
        {"type": "application/json", "id": "data"},
        {},
    ]
    assert HOSTILE.replace("\x1b", "\\x1b") in [row[0] for row in page.rows if row]
    assert ["optimizer.lr", "0.003", "0.01"] in page.rows and "seed" not in [
        row[0] for row in page.rows if row
    ]
    before, after = (first.result()["metrics"]["val"][when]["reward"] for when in ("before", "after"))
    assert ["val", "reward", f"{before:.4g} \u2192 {after:.4g}"] in [row[:3] for row in page.rows]
    assert {"sample", "train", "update"} <= {row[0] for row in page.rows if row}
    lines = [each for tag, each in page.tags if tag == "polyline"][:4]
    assert [len(line["points"].split()) for line in lines] == [4, 6, 2, 3] and len(
        {line["stroke"] for line in lines}
    ) == 2
    assert "is not a run directory" in rlk("report", "models", code=2).stderr


def test_a_chart_places_points_and_round_ticks():
    chart = Chart.of("", [Series(0, "train", [(0, 0.1), (10, 0.5)])])
    assert chart.series[0].points == [
        (report.LEFT, report.HEIGHT - report.BOTTOM),
        (report.WIDTH - report.MARGIN, report.MARGIN),
    ]
    assert [label for _, label in chart.x_ticks] == ["0", "2", "4", "6", "8", "10"]
    long = Chart.of("", [Series(0, "train", [(step, 0.0) for step in range(10_000)])]).series[0].points
    assert len(long) == 200 and {y for _, y in long} == {(report.HEIGHT - report.BOTTOM + report.MARGIN) / 2}


@pytest.mark.parametrize("job", ["rloo.yaml", "trajectory.yaml"])
def test_the_export_has_a_card_with_its_job_and_scores_and_no_path(project, job):
    run = train(job, "run", f"notes={json.dumps(HOSTILE)}", "train.steps=1")
    card = ModelCard.load(run.export / "README.md")
    assert card.data.tags == ["rlk", job.removesuffix(".yaml")] and str(project) not in card.text
    name, value = next(iter(run.result()["metrics"]["val"]["after"].items()))
    assert any(line.startswith(name) and line.endswith(f"{value:.4g}") for line in card.text.splitlines())
    assert "`````yaml\n" in card.text and "steps: 1\n" in card.text
