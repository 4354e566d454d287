"""The HTML report and the model card."""

import json
import math
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.support import made_up_runs
from tests.support.running import rlk, rlk_here, train
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, Parent
from trainer.runs.reporting.curves import Curves
from trainer.runs.reporting.relations import Origin, Relations
from trainer.runs.reporting.run_view import RunView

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


def data_of(file):
    return json.loads(re.search(r'id="data">(.*?)</script>', file.read_text())[1])


def test_a_report_overlays_runs_shows_what_differs_and_keeps_text_as_text(project):
    Path("odd.jsonl").write_text(json.dumps({"prompt": HOSTILE}))
    first = train("rloo.yaml", "one", "data.val=odd.jsonl")
    train("rloo.yaml", "two", "data.val=odd.jsonl", "optimizer.lr=0.01", stop_after=3)
    rlk("report", "one", "two", "--out", "pages/both.html")
    page = Page(Path("pages/both.html").read_text())
    assert not [each for each in page.tags if each[0] == "link" or {"src", "href"} & set(each[1])]
    assert [each for tag, each in page.tags if tag == "script"] == [
        {"type": "application/json", "id": "data"},
        *[{}] * 3,
    ]
    data = data_of(Path("pages/both.html"))
    assert data["runs"][0]["samples"][0]["prompt"] == [["prompt", HOSTILE.replace("\x1b", "\\x1b")]]
    assert ["optimizer.lr", "0.003", "0.01"] in page.rows and "seed" not in [
        row[0] for row in page.rows if row
    ]
    before, after = (first.result()["metrics"]["val"][when]["reward"] for when in ("before", "after"))
    assert ["val", "reward", f"{before:.4g} at step 0 \u2192 {after:.4g} at step 6"] in [
        row[:3] for row in page.rows
    ]
    assert {"sample", "train", "update"} <= {row[0] for row in page.rows if row}
    assert [len(line["steps"]) for line in data["charts"][0]["lines"]] == [4, 6, 2, 3]
    assert len({run["colour"] for run in data["runs"]}) == 2 and not data["seeds"]
    assert "is not a run directory" in rlk_here("report", "models", code=2).stderr


def test_a_long_curve_is_averaged_in_windows_and_a_value_that_is_not_finite_is_left_out(tmp_path):
    run = made_up_runs.write(tmp_path, steps=1, splits=())
    run.metrics.rewind(0)
    run.metrics.append({"step": n, "split": "train", "loss": n, "norm": math.nan} for n in range(1, 1002))
    curves = Curves(Relations([RunView(run, Lock.read(run.lock))]))
    (line,) = curves.charts["loss"]["lines"]
    assert (curves.window, list(curves.charts)) == (3, ["loss"])
    assert (line["steps"][:2], line["values"][:2], line["values"][-1]) == ([3, 6], [2, 5], 1000.5)


def test_runs_are_named_by_the_ends_of_their_paths_and_are_seeds_if_nothing_else_differs(tmp_path):
    def view(name, seed, lr):
        run = made_up_runs.write(tmp_path / name, steps=1, seed=seed, splits=())
        lock = Lock.read(run.lock)
        lock.job["optimizer"]["lr"] = lr
        return RunView(run, lock)

    found = Relations([view("a/x", 0, 0.1), view("b/x", 0, 0.2), view("y", 1, 0.1), view("z", 0, 0.2)])
    assert found.names == ["a/x", "b/x", "y", "z"]
    assert [(each.name, each.places) for each in found.seeds] == [("2 seeds of optimizer.lr=0.1", [0, 2])]


def test_a_branch_with_its_own_copy_of_a_checkpoint_finds_its_parent_by_the_name_in_its_lock(tmp_path):
    runs = [made_up_runs.write(tmp_path / name, steps=2, splits=()) for name in ("other", "trunk", "twig")]
    other, trunk, twig = (RunView(run, Lock.read(run.lock)) for run in runs)
    twig.first_step, twig.lock.origin.parent = 2, Parent(name="trunk", step=2)
    twig.job["train"]["from_checkpoint"] = str(tmp_path / "twig" / "parent" / "step-000002")
    assert Relations([other, trunk, twig]).origins == [None, None, Origin("trunk", 2, 1)]
    assert Relations([twig]).origins == [Origin("trunk", 2, None)]


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_run_of_an_earlier_release_has_a_report(tmp_path, release):
    run = RunDirectory(Path(__file__).parents[2] / "fixtures" / release / "stopped")
    rlk_here("report", run.path, "--out", tmp_path / "report.html")
    groups = data_of(tmp_path / "report.html")["runs"][0]["groups"]
    held = [each for group in groups if group["split"] == "train" for each in group["rollouts"]]
    assert len(held) == len(list(run.train_samples)) > 0


def test_a_failure_in_an_earlier_stage_is_read_from_the_root_of_the_run(tmp_path):
    stage = made_up_runs.write(tmp_path / "stages" / "1-rloo", steps=2, splits=(), status="running")
    lock, root = Lock.read(stage.lock), RunDirectory(tmp_path)
    lock.job, lock.stages = lock.job | {"first": lock.job}, lock.stages * 2
    root.update_result(status="failed", error="no memory")
    result = RunView(root, lock, stage=0).result
    assert (result["status"], result["error"], result["step"]) == ("failed", "no memory", 2)


@pytest.mark.parametrize("job", ["rloo.yaml", "trajectory.yaml"])
def test_the_export_has_a_card_with_its_job_and_scores_and_no_path(project, job):
    run = train(job, "run", f"notes={json.dumps(HOSTILE)}", "train.steps=1")
    card = ModelCard.load(run.export / "README.md")
    assert card.data.tags == ["rlk", job.removesuffix(".yaml")] and str(project) not in card.text
    name, value = next(iter(run.result()["metrics"]["val"]["after"].items()))
    assert any(line.startswith(name) and line.endswith(f"{value:.4g}") for line in card.text.splitlines())
    assert "`````yaml\n" in card.text and "steps: 1\n" in card.text
