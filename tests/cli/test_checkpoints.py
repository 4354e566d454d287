"""Keeping checkpoints, using one with `--step`, and shipping it."""

import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants
from safetensors.torch import load

from tests.support import hub
from tests.support.running import curve, rlk_here, train
from trainer.runs import checkpoints

pytestmark = pytest.mark.whole_runs

KEEP = "train={save_every: 2, keep_last: all}"


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.*")}


@pytest.mark.parametrize(
    ("job", "settings"), [("rloo-dapo", ["train.precision=bf16"]), ("reward-model", []), ("ilql", [])]
)
def test_a_checkpoint_of_an_unfinished_run_exports_and_scores_as_a_run_that_ended_there(
    project, job, settings
):
    run = train(f"{job}.yaml", "run", KEEP, *settings, stop_after=5)
    ended = train(f"{job}.yaml", "ended", KEEP, *settings, "train.until=2")
    assert "--step takes a checkpoint of the steps 2, 4, 5" in rlk_here("eval", "run", code=2).stderr
    before = set(run.path.iterdir())
    rlk_here("export", "run", "--step=2", "--out=two")
    found, expected = files_of("two"), files_of(ended.export)
    assert found.keys() == expected.keys() and "Step 2 of a run" in found["README.md"].decode()
    assert all(found[name] == expected[name] for name in found if name.endswith(".safetensors"))
    assert rlk_here("eval", "run", "--step=2", "--json").stdout == rlk_here("eval", "ended", "--json").stdout
    assert rlk_here("predict", "run", "--step=2", "a b").stdout == rlk_here("predict", "ended", "a b").stdout
    assert (run.samples / "eval/val-000002.jsonl").is_file() and set(run.path.iterdir()) == before
    rlk_here("export", "run", "--step=last", "--out=last")
    assert "Step 5 of a run" in Path("last/README.md").read_text()
    if not settings:  # in bf16, adapters round differently once they are merged
        last = json.loads(rlk_here("eval", "run", "--step=4", "--json").stdout)
        assert {"step": 4, "split": "val"} | last == pytest.approx(curve(run, "val")[-1])


def test_the_best_few_are_kept_and_mistakes_are_named(project):
    best = "train={eval_every: 1, keep_last: 1, best: {metric: loss, mode: max, keep: 3}}"
    run = train("sft.yaml", "run", "metrics=[]", best)
    ranked = sorted(curve(run, "val"), key=lambda record: -record["loss"])
    assert checkpoints.steps_in(run.checkpoints) == sorted({6, *(each["step"] for each in ranked[:3])})

    second = checkpoints.folder_for(run.checkpoints, ranked[1]["step"])
    (second / "optimizer.safetensors").unlink()  # which an export does not read
    rlk_here("export", "run", f"--step={ranked[1]['step']}", "--out=fine")
    (second / "policy.safetensors").write_bytes(b"")
    damaged = rlk_here("export", "run", f"--step={ranked[1]['step']}", "--out=new", code=1)
    assert "policy.safetensors is truncated or altered" in damaged.stderr and not Path("new").exists()
    for flags, cause in (
        (["--step=9", "--out=new"], "has no such checkpoint; --step takes"),
        (["--step=best", "--out=new"], "expected a number or `last`"),
        (["--out=fine"], "fine is not empty"),
        (["--out=new", "--set=seed=1"], "only the settings under `export`"),
        ([], "say where the model goes"),
    ):
        assert cause in rlk_here("export", "run", *flags, code=2).stderr
    assert "nor a cluster run" in rlk_here("export", "elsewhere", "--out=new", code=2).stderr


def test_a_push_uploads_the_model_with_its_card_and_replaces_an_earlier_one(project, monkeypatch):
    run = train("rloo-dapo.yaml", "run", KEEP)
    with hub.serving() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "a-token-that-may-only-read")
        assert (
            "the hub refuses to write team/model"
            in rlk_here("export", "run", "--push=team/model", code=2).stderr
        )
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        assert "cannot name a repository" in rlk_here("export", "run", "--push=a/b/c", code=2).stderr
        assert "pushed team/model, at the commit" in rlk_here("export", "run", "--push=team/model").stdout
        repository = server.repositories["team/model"]
        assert repository == {"private": True, "files": files_of(run.export)}
        assert "rlk" in ModelCard(repository["files"]["README.md"].decode()).data.tags

        repository["files"] |= {"model-00001-of-00002.safetensors": b"stale", "LICENSE": b"ours"}
        rlk_here("export", "run", "--push=team/model", "--step=2", "--set=export.dtype=bf16", "--out=two")
        assert repository["files"] == files_of("two") | {"LICENSE": b"ours"}
        assert {str(each.dtype) for each in load(repository["files"]["model.safetensors"]).values()} == {
            "torch.bfloat16"
        }
        rlk_here("export", "run", "--push=open", "--public")
        assert not server.repositories["me/open"]["private"]
        server.repositories["me/open"]["files"].clear()
        assert "me/open is public" in rlk_here("export", "run", "--push=open", code=2).stderr
        assert not server.repositories["me/open"]["files"]
        assert "is private" in rlk_here("export", "run", "--push=team/model", "--public", code=2).stderr


def test_eval_scores_every_named_set_and_overwrites_no_other_predictions(project):
    for name, text in (("a", "a b"), ("b", "c d")):
        Path(name).mkdir()
        Path(name, "test.txt").write_text(text)
    run = train("rloo.yaml", "run", "train.steps=1", "data.val={one: a/test.txt, two: b/test.txt}")
    scores = json.loads(rlk_here("eval", "run", "--json").stdout)
    for split in ("val.one", "val.two"):
        assert scores[f"{split}/reward"] == pytest.approx(run.result()["metrics"][split]["after"]["reward"])
    for name in "aba":
        rlk_here("eval", "run", f"--data={name}/test.txt")
    saved = {file.stem: json.loads(file.read_text())["prompt"] for file in (run.samples / "eval").iterdir()}
    assert saved == {"val.one": "a b", "val.two": "c d", "test": "a b", "test-2": "c d"}
