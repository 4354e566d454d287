"""The real W&B and TensorBoard, offline, reading back what they wrote."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import wandb
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto import wandb_internal_pb2

from tests.support.running import curve, load, said, train
from trainer.engine.logging import trackers
from trainer.engine.method import RewardError
from trainer.errors import InputError

_BLOCK, _HEADER = 32768, 7


def wandb_records(file):
    """A .wandb file is a LevelDB log: after its own header, records that are cut at the edges of blocks."""
    raw, at, record = file.read_bytes(), _HEADER, b""
    while at < len(raw):
        if (left := _BLOCK - at % _BLOCK) < _HEADER:
            at += left
            continue
        size, kind = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        record += raw[at + _HEADER : at + _HEADER + size]
        at += _HEADER + size
        if kind in (1, 4):  # a whole record, or its last part
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


def wandb_logs(run):
    """The records of each start, in order. A folder's name has its time only to the second."""
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    return [list(wandb_records(file)) for file in files]


def wandb_rows(logs):
    return [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for log in logs
        for record in log
        if record.HasField("history")
    ]


def assert_wandb_has_the_curve(run, rows=None):
    """W&B's server keeps a row only if its own step is above all before it."""
    rows = rows or wandb_rows(wandb_logs(run))
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    for split in ("train", "val"):
        name = f"{split}/reward"
        found = [(row["train/global_step"], row[name]) for row in rows if name in row]
        assert found == [(record["step"], record["reward"]) for record in curve(run, split)]


def go_back_and_finish(*settings):
    """As after a kill at step 5: the steps from 3 on are computed twice."""
    run = train("rloo.yaml", "run", "train={save_every: 2, keep_last: 9}", *settings, stop_after=5)
    for step in (4, 5):
        shutil.rmtree(run.checkpoints / f"step-00000{step}")
    return train("rloo.yaml", "run", *settings)


def test_tensorboard_gets_each_step_once_with_the_job_and_samples(project):
    run = go_back_and_finish("report_to=[tensorboard]")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/reward")] == [
        (record["step"], pytest.approx(record["reward"])) for record in curve(run, "train")
    ]
    assert b"    method: rloo" in events.Tensors("job/text_summary")[0].tensor_proto.string_val[0]
    # Texts are read as the server reads them; the older reader above does not purge them.
    events = plugin_event_accumulator.EventAccumulator(str(run.path / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("val/samples/text_summary")] == [0, 2, 4, 6]


def test_wandb_gets_one_run_with_each_step_once(project):
    run = go_back_and_finish(
        "report_to=[wandb]", "wandb={entity: team, project: films, group: g, tags: [a, b]}"
    )
    logs = wandb_logs(run)
    starts = [record.run for log in logs for record in log if record.HasField("run")]
    assert len({start.run_id for start in starts}) == 1
    assert {(each.entity, each.project, each.run_group, *each.tags) for each in starts} == {
        ("team", "films", "g", "a", "b")
    }
    assert json.loads({item.key: item.value_json for item in starts[0].config.update}["algorithm"])["k"] == 3
    assert_wandb_has_the_curve(run)
    (table,) = run.path.glob("wandb/offline-run-*/files/media/table/val/samples_6_*.json")
    assert [row[0] for row in json.loads(table.read_text())["data"]] == [
        each["prompt"] for each in run.predictions("val", 6)
    ]
    (table,) = run.path.glob("wandb/offline-run-*/files/media/table/train/samples_*.json")
    columns, rows = (json.loads(table.read_text())[name] for name in ("columns", "data"))
    assert [(row[columns.index("completion")], float(row[columns.index("advantage")])) for row in rows] == [
        (each["completion"], each["advantage"]) for each in run.train_samples if each["step"] == 1
    ]


def test_an_evaluation_that_a_stop_has_cut_off_still_reaches_wandb(project):
    run = train("rloo.yaml", "run", "report_to=[wandb]", "train.steps=2", stop_after=2)
    assert [record["step"] for record in curve(run, "val")] == [0]
    train("rloo.yaml", "run", "report_to=[wandb]", "train.steps=2")
    assert_wandb_has_the_curve(run)
    logs = wandb_logs(run)
    assert [record.exit.exit_code for log in logs for record in log if record.HasField("exit")] == [143, 0]
    assert [any(record.HasField("preempting") for record in log) for log in logs] == [True, False]


def test_the_rows_that_a_kill_has_kept_from_the_server_are_sent_again(project, monkeypatch):
    """No server may be reached here, so this stand-in keeps its rule: it resumes after its last row."""
    rows = []

    def init(**options):
        def log(row, step, commit):
            assert step >= len(rows) and commit
            rows.append(row | {"_step": step})

        return mock.Mock(offline=False, step=len(rows), log=log)

    monkeypatch.setattr(wandb, "init", init)
    train("rloo.yaml", "run", "report_to=[wandb]", stop_after=4)
    del rows[2:]
    assert_wandb_has_the_curve(train("rloo.yaml", "run", "report_to=[wandb]"), rows)


def test_a_failed_run_is_marked_so_and_a_corrected_job_starts_a_new_curve(project):
    Path("broken.py").write_text("def reward(completions):\n    raise KeyError\n")
    settings = ["report_to=[wandb, tensorboard]", "train.steps=1"]
    with pytest.raises(RewardError):
        train("rloo.yaml", "run", *settings, "rewards.0.function=broken.py:reward", "rewards.0.retries=0")
    run = train("rloo.yaml", "run", *settings)
    logs = wandb_logs(run)
    assert [record.exit.exit_code for log in logs for record in log if record.HasField("exit")] == [1, 0]
    assert len({record.run.run_id for log in logs for record in log if record.HasField("run")}) == 2
    assert len(list((run.path / "tensorboard").iterdir())) == 1
    assert_wandb_has_the_curve(run)


def test_without_a_key_or_a_server_wandb_is_kept_offline(project, monkeypatch):
    real = wandb.init

    def init(mode="online", **options):
        if mode == "online":
            real(mode="offline", **options)  # a start that times out has claimed the run's id too
            raise wandb.errors.UsageError("no API key")
        return real(mode=mode, **options)

    monkeypatch.setattr(wandb, "init", init)
    run = train("rloo.yaml", "run", "report_to=[wandb]", "train.steps=1")
    assert "no W&B (no API key); `wandb sync`" in said(run) and list(run.path.glob("wandb/offline-run-*"))


def with_a_server(monkeypatch, refusal):
    """Stand in for a server, and return its rows. `refusal` gives the error of a start, if it fails."""
    rows, real = [], wandb.init

    def init(mode="online", **options):
        if mode == "offline":
            return real(mode=mode, **options)
        if error := refusal(options):
            raise error
        return mock.Mock(
            offline=False, step=0, log=lambda row, step, commit: rows.append(row | {"_step": step})
        )

    monkeypatch.setattr(wandb, "init", init)
    return rows


def test_a_server_that_comes_back_gets_the_whole_curve(project, monkeypatch):
    monkeypatch.setattr(trackers, "_RETRY_SECONDS", 0)
    errors = [wandb.errors.CommError("timed out")] * 2
    rows = with_a_server(monkeypatch, lambda options: errors and errors.pop())
    run = train("rloo.yaml", "run", "report_to=[wandb]", "train.save_every=2")
    assert said(run).count("no W&B (timed out)") == said(run).count("W&B answers again") == 1
    assert_wandb_has_the_curve(run, rows)


def test_a_run_that_was_deleted_on_the_server_gets_a_new_id(project, monkeypatch):
    ids = []

    def refusal(options):
        ids.append(options["id"])
        if ids[1:] and ids[-1] == ids[0]:
            (options["dir"] / "wandb").mkdir(exist_ok=True)
            (options["dir"] / "wandb/debug-internal.log").write_text("run was previously created and deleted")
            return wandb.errors.CommError("timed out")

    rows = with_a_server(monkeypatch, refusal)
    train("rloo.yaml", "run", "report_to=[wandb]", stop_after=3)
    rows.clear()
    assert_wandb_has_the_curve(train("rloo.yaml", "run", "report_to=[wandb]"), rows)
    assert len(ids) == 3 and ids[0] == ids[1] != ids[2]


def test_a_tracker_that_fails_does_not_fail_the_run(project, monkeypatch):
    monkeypatch.setattr("wandb.init", mock.Mock(side_effect=ConnectionError("outage")))
    run = train("rloo.yaml", "run", "report_to=[wandb]")
    assert "training goes on without wandb" in said(run)
    assert run.result()["status"] == "succeeded"


def test_wandb_settings_are_not_ignored(project):
    with pytest.raises(InputError, match="no effect without"):
        load("rloo.yaml", "wandb.project=films")
