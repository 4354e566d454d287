"""The parts of the evidence's comparisons that need no training."""

import importlib
import json
import sys

import pytest

from trainer.assets import ROOT


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_no_logged_walk_is_right_throughout_though_every_right_move_is_logged(imported):
    relay = imported("comparisons.relay")
    rows = list(relay.logged_rows())
    assert max(row["reward"] for row in rows) < 1
    walks = " ".join(row["prompt"] + row["completion"] for row in rows)
    assert all(node + to in walks for node, to in relay.RIGHT.items())
    # From a, the right exits are b, e, d, a. The wrong exit of b is q, and b has none to c.
    assert relay.optimality(["a"] * 3, ["bedabeda", "bq", "bce"]) == [1, 1 / 8, 1 / 8]


def test_the_command_goes_on_from_the_seeds_that_have_finished(imported, tmp_path, monkeypatch, capsys):
    evidence = imported("evidence")
    for seed, value in zip(evidence.SEEDS, (1, 2, 3), strict=True):
        (folder := tmp_path / "tpdm" / str(seed)).mkdir(parents=True)
        (folder / "figures.json").write_text(json.dumps({"trained": {"reward": value}}))
    monkeypatch.setattr(sys, "argv", ["evidence.py", "tpdm", f"--out={tmp_path}"])
    evidence.main()
    assert capsys.readouterr().out.endswith("| tpdm | trained | reward 2 ± 1 |\n")


def test_a_missing_data_set_is_named_before_anything_trains(imported, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["evidence.py", "tpdm", "drl-gec", f"--out={tmp_path}"])
    with pytest.raises(SystemExit):
        imported("evidence").main()
    assert "holds eracond/" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_stopped_run_keeps_its_checkpoint_and_a_figure_is_measured_once(imported, tmp_path, monkeypatch):
    module = imported("comparisons.trial")
    trial = module.Trial(0, tmp_path, None)
    (checkpoint := tmp_path / "run/checkpoints/step-000002").mkdir(parents=True)
    stopped = module.api.Result("stopped", 2, {}, None, tmp_path / "run")
    monkeypatch.setattr(module.api, "run", lambda *_, **__: stopped)
    with pytest.raises(SystemExit, match="has stopped"):
        trial.train("run", "ilql")
    assert checkpoint.is_dir()
    assert [trial.once("figure", lambda value=value: {"a": value}) for value in (1, 2)] == [{"a": 1}] * 2
