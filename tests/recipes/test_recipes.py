"""Every recipe, from its name and its data to two steps of a tiny model."""

import functools
import json
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest

from tests.support import agents, tiny_images, tiny_vision
from tests.support.running import curve, load, rlk_here, train
from trainer.data import public
from trainer.errors import InputError, RlkError
from trainer.spec import loading

pytestmark = pytest.mark.whole_runs


@pytest.fixture(scope="session")
def image_models(tmp_path_factory):
    folder = tiny_images.write_inputs(tmp_path_factory.mktemp("images")) / "models"
    tiny_images.write_judges(folder)
    return folder


def scores(entries):
    """The same rewards or metrics, with a tiny judge, and without WordNet or 1,024 positions."""
    tiny = {
        "classifier": {"model": "models/classifier"},
        "meteor": {"synonyms": False},
        "perplexity": {"stride": 8},
    }
    given = (entry.model_dump(mode="json", exclude_unset=True) for entry in entries)
    return json.dumps([each | (tiny.get(each["type"], {}) if "of" not in each else {}) for each in given])


def made_tiny(stage, request):
    """Yield the overrides that shrink a stage, and leave its method and its data as they are."""
    yield "train={steps: 2, batch_size: 2, eval_every: null, precision: fp32, threads: 1}"
    if stage.method == "trajectory":
        yield "model={layers: 1, width: 8}"
        yield "algorithm={scale_epochs: false, bins: 5}"
        yield "planning={horizon: 2, beam_width: 2}"
        yield "environment={episodes: 1, max_steps: 2}"
    elif stage.method == "diffusion":
        models = request.getfixturevalue("image_models")
        yield from (f"model.name={models}/sd3", f"metrics.0.model={models}/clip", "evaluation.strips=0")
        yield from (f"rewards.0.model={models}/image_reward", f"rewards.0.tokenizer={models}/clip")
        yield from ("sampling={height: 16, width: 16}", "algorithm={max_inference_steps: 3, channels: 8}")
        yield "evaluation.fixed.steps=3"
    elif stage.method.startswith("gec"):
        yield "model.name=models/bert"
    elif stage.model.processor:
        yield from (f"data.{split}.revision={'a' * 40}" for split in ("train", "val"))
        yield from (
            f"model.name={tiny_vision.write('qwen2_5_vl', Path('vl').absolute())}",
            "sampling.max_new_tokens=5",
        )
    elif stage.has_agent:
        yield from ("model.name=models/llama", f"data.chat.template={agents.FILES / 'chat.jinja'}")
        yield from (
            "data.max_prompt_tokens=30",
            "sampling.max_new_tokens=5",
            "algorithm.k=2",
            "data.val=0.01",
        )
    else:
        kind = "t5" if "t5" in stage.model.name else "llama" if stage.data.chat else "gpt2"
        yield f"model.name=models/{kind}"
        yield from ["data.mix.puzzles.train.size=100", "train.batch_size=4"] * bool(stage.data.mix)
        yield from ("data.max_prompt_tokens=12", "sampling={max_new_tokens: 5, min_new_tokens: 1}")
        yield from (f"rewards={scores(stage.rewards)}", f"metrics={scores(stage.metrics)}")
        yield from ["algorithm={minibatches: 2, epochs: 1}"] * (stage.method in ("ppo", "nlpo"))


@pytest.mark.parametrize("name", loading.recipes())
def test_a_recipe_gets_its_data_and_takes_two_steps(project, public_data, request, name):
    rlk_here("data", name)
    stages = load(name).stages()
    overrides = [
        "first." * depth + each
        for depth, stage in enumerate(reversed(stages))
        for each in made_tiny(stage, request)
    ]
    run = train(name, "run", *overrides)
    assert run.result()["status"] == "succeeded"
    assert [(record["step"], record["grad_norm"] >= 0) for record in curve(run, "train")] == [
        (1, True),
        (2, True),
    ]
    assert {record["split"] for record in curve(run)} == {"train", *stages[-1].eval_splits()}


@pytest.mark.parametrize("name", loading.recipes())
def test_a_recipe_states_its_aim_cost_and_status_and_has_a_name_of_its_own(name):
    opening = loading.recipes()[name].read_text().splitlines()[1:4]
    assert [line.partition(":")[0] for line in opening] == ["# Aim", "# Cost", "# Status"]
    assert name not in loading.templates()


@pytest.mark.parametrize(
    ("recipe", "file", "count", "first"),
    [
        (
            "commongen-sft",
            "commongen/val",
            3,
            {"prompt": "generate a sentence with: a b.", "references": ["a b c d e f", "b a d c f e"]},
        ),
        (
            "wmt16-ppo",
            "wmt16/train",
            4,
            {"prompt": "translate English to German: b a d c f e", "references": ["b a d c f e"]},
        ),
        ("narrativeqa-ppo", "narrativeqa/val", 1, {"prompt": "d e? \\n a b, c.", "references": ["f", "g"]}),
        (
            "tldr-ilql",
            "tldr/pairs",
            5,
            {"prompt": "POST: a b c d e f TL;DR:", "chosen": "a b", "rejected": "c"},
        ),
        (
            "dailydialog-ppo",
            "dailydialog/test",
            5,
            {
                "prompt": " a <EOU> b <EOU> c <EOU> d <EOU> e  <EOU>",
                "references": [" f <EOU>"],
                "last_utterance": " e  ",
                "intent": 0,
            },
        ),
        (
            "totto-sft",
            "totto/val",
            3,
            {
                "prompt": "<page_title> a </page_title> <table> <cell> i <col_header> c </col_header> "
                "<col_header> f </col_header> <row_header> g </row_header> </cell> </table>",
                "references": ["g i"],
            },
        ),
    ],
)
def test_rows_are_worded_as_in_the_papers(project, public_data, recipe, file, count, first):
    rlk_here("data", recipe)
    rows = list(map(json.loads, Path(f"{file}.jsonl").read_text().splitlines()))
    assert (len(rows), rows[0]) == (count, first)


def test_imdb_is_cut_in_half_and_validation_is_held_out(project, public_data):
    rlk_here("data", "imdb-ppo")
    data = load("imdb-ppo").read_data()
    assert (len(data["train"]), len(data["val"])) == (4, 1)
    assert len({row["references"][0] for row in (*data["train"], *data["val"])}) == 5
    assert all(row["prompt"] == row["references"][0][:5] for row in data["test"])


def test_data_lies_beside_the_users_file_and_is_never_overwritten(project, public_data):
    with pytest.raises(InputError, match=r"no such file: .*commongen/train.jsonl. `rlk data JOB` downloads"):
        load("commongen-nlpo")
    said = rlk_here("init", "commongen-nlpo", "mine/job.yaml").stdout
    assert "next: rlk data mine/job.yaml && rlk run mine/job.yaml" in said
    Path("mine/commongen").mkdir()
    Path("mine/commongen/val.jsonl").write_text("mine")
    assert rlk_here("data", "mine/job.yaml").stdout == f"wrote {project}/mine/commongen/train.jsonl\n"
    assert Path("mine/commongen/val.jsonl").read_text() == "mine"
    assert {stage.data.train for stage in load("mine/job.yaml").stages()} == {
        f"{project}/mine/commongen/train.jsonl"
    }
    assert rlk_here("data", "mine/job.yaml").stdout == "no file is missing\n"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("d4rl/hopper_medium_reply-v2.hdf5", "did you mean 'hopper_medium_replay-v2.hdf5'"),
        ("logs/a.h5", "not named after a data set"),
    ],
)
def test_a_file_that_is_no_public_data_is_refused(project, public_data, path, message):
    assert message in rlk_here("data", "d4rl-hopper", f"--set=data.train={path}", code=2).stderr


def test_a_download_that_fails_half_way_leaves_no_file(project, public_data, monkeypatch):
    def table(*arguments):
        yield {"article": "a", "highlights": "b"}
        raise RlkError("the connection was lost")

    monkeypatch.setattr(public, "hub_table", table)
    rlk_here("data", "cnndm-ppo", code=1)
    assert list(Path("cnn_dailymail").iterdir()) == []


def test_an_archive_is_downloaded_and_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache")
    (tmp_path / "a.m2").write_text("S a")
    with tarfile.open(tmp_path / "a+b.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.m2", "inner/a.m2")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        assert (public.download(f"{address}/a+b.tar.gz") / "inner/a.m2").read_text() == "S a"
        assert public.download(f"{address}/a.m2").read_text() == "S a"
        with pytest.raises(RlkError, match=r"cannot download .*absent"):
            public.download(f"{address}/absent")
        server.shutdown()


def test_a_recipe_is_listed_extended_and_rendered_by_name(project, public_data):
    assert "7B model" in json.loads(rlk_here("templates", "--json").stdout)["gsm8k-grpo-7b"]
    Path("mine.yaml").write_text(
        "extends: gsm8k-grpo\nmodel: {name: models/llama}\nsampling: {max_new_tokens: 8}"
    )
    assert json.loads(rlk_here("check", "mine.yaml", "--json").stdout)["rows"] == {"train": 5, "val": 5}
    assert (
        "kind: PyTorchJob"
        in rlk_here(
            "render",
            "gsm8k-grpo",
            "--gpus=8",
            "--set=model.name=models/llama",
            "--set=sampling.max_new_tokens=8",
        ).stdout
    )
