"""Whole jobs: users' images, the two stages, pictures and prediction."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.running import build, curve, load, rlk_here, train
from trainer import inference
from trainer.errors import InputError
from trainer.launch.prepare import check


def test_flow_learns_to_draw_each_class(project):
    for name, shade in (("dark", 40), ("light", 220)):
        Path("shades", name).mkdir(parents=True)
        Image.new("L", (4, 4), shade).save(f"shades/{name}/one.png")
    settings = (
        "data={train: shades, val: shades}",
        "model.channels=1",
        "sampling.steps=8",
        "train={steps: 150, batch_size: 32, eval_every: null}",
        "optimizer.lr=0.01",
    )
    run = train("flow.yaml", "run", *settings)
    task = inference.open_export(load("flow.yaml", *settings), run, [])
    for made, shade in zip(task.predict([{"prompt": "dark"}, {"prompt": "light"}]), (40, 220), strict=True):
        Path("made.png").write_bytes(made["png"])
        assert np.abs(np.asarray(Image.open("made.png"), int) - shade).mean() < 20


def test_images_of_any_kind_are_read_as_they_look(project):
    Path("mine").mkdir()
    Image.new("RGBA", (9, 5), (0, 0, 0, 0)).save("mine/1-transparent.PNG")
    Image.fromarray(np.full((5, 5), 100 * 257, np.uint16)).save("mine/2-deep.tif")
    turned = Image.new("L", (4, 4))
    turned.paste(255, (0, 0, 4, 2))
    exif = Image.Exif()
    exif[0x0112] = 3  # the camera was upside down
    turned.save("mine/3-turned.png", exif=exif)
    for junk in ("mine/notes.txt", "mine/._1.png"):
        Path(junk).write_text("not an image")
    method = build("flow.yaml", "data={train: mine, val: null}")
    assert method.task.pixels["train"][:, 0, :, 0].tolist() == [[255] * 4, [100] * 4, [0, 0, 255, 255]]
    assert method.task.network.config.classes == ["image"]


def test_the_digits_are_split_with_none_in_both_parts():
    data = load("flow").read_data()
    assert sorted(row["digit"] for rows in data.values() for row in rows) == list(range(1797))
    assert len(data["val"]) == 180 and len({row["prompt"] for row in data["val"]}) == 10


@pytest.mark.parametrize(
    ("job", "setting", "message"),
    [
        ("flow.yaml", "data.val=broken", r"broken/cats/0.png: not a readable image"),
        (
            "flow.yaml",
            "data.val=strange",
            r"strange/cat/0.png: the model has no class 'cat'; did you mean 'cats'",
        ),
        ("flow.yaml", "data.train=models/gpt2", "holds no file ending in .png"),
        ("flow.yaml", "model.size=5", "multiple of patch"),
        ("diffusion.yaml", "data.val=digits.txt", r"digits.txt:1: the model has no class '7'"),
        ("diffusion.yaml", "model.name=models/gpt2", "has no model_index.json"),
        ("diffusion.yaml", "model.name=null", "name a backbone"),
        ("diffusion.yaml", "algorithm.minibatches=7", "above the 6 images"),
        ("diffusion", "data.train=digits.txt", r"digits.txt:2: the model has no class 'seven'"),
        ("diffusion", "model.name=models/sd3", "set `first: null`"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(project, job, setting, message):
    picture = Path("pictures/cats/0.png").read_bytes()
    for name, content in (("broken/cats/0.png", picture[:-60]), ("strange/cat/0.png", picture)):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(content)
    Path("digits.txt").write_text("7\nseven\n")
    with pytest.raises(InputError, match=message):
        check(load(job, setting))


def test_two_stages_leave_pictures_for_the_trackers_and_an_export_that_stands_alone(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    Path("pets.txt").write_text("cats\ndogs\n")
    settings = (
        "first=flow.yaml",
        "model.name=null",
        "data={train: pets.txt, val: pets.txt}",
        "train.steps=2",
    )
    run = train("diffusion.yaml", "run", *settings, "evaluation.strips=2", "report_to=[tensorboard, wandb]")
    steps = [record["steps"] for record in run.predictions("val", 2)]
    with Image.open(run.picture("val", "strips", 2)) as strips:
        assert strips.size == (max(steps) * 50 - 2, 2 * 50 - 2)
        last = strips.crop((steps[0] * 50 - 50, 0, steps[0] * 50 - 2, 48))
    with Image.open(run.picture("val", "grid", 2)) as grid:
        assert last.tobytes() == grid.crop((0, 0, 48, 48)).tobytes()
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    (offline,) = run.path.glob("wandb/offline-run-*")
    for name in ("grid", "strips", "schedule"):
        assert [event.step for event in events.Images(f"val/{name}")] == [0, 2]
        assert len(list(offline.rglob(f"{name}_*.png"))) == 2

    shutil.rmtree(run.path / "stages")
    Path("predictions").mkdir()
    Path("predictions/0001.png").write_text("an earlier one")
    made = [
        json.loads(line) for line in rlk_here("predict", "run", "dogs", "dogs", "--json").stdout.splitlines()
    ]
    assert [record["image"] for record in made] == ["predictions/0002.png", "predictions/0003.png"]
    assert Path("predictions/0001.png").read_text() == "an earlier one"
    first, second = (Image.open(record["image"]) for record in made)
    assert first.size == (4, 4) and first.tobytes() != second.tobytes()
    assert made[0]["sigmas"][-1] < 0.01 and len(made[0]["sigmas"]) == made[0]["steps"]


def test_the_even_schedule_has_each_images_own_length(project):
    """The reward here is closeness to 8 even steps, so only an even schedule of 8 scores 1."""
    run = train("diffusion.yaml", "run", "algorithm={init_alpha: 4, max_inference_steps: 8}", "train.steps=1")
    before = curve(run, "val")[0]
    assert (before["steps"], before["even_quality"]) == (8, 1) and before["quality"] < 0.5


OWN_CODE = """
from trainer.methods.diffusion.backbone import FlowBackbone, FlowTransformer

def load(folder, sampling, device, dtype):
    return FlowBackbone(FlowTransformer.load(folder / "inner").to(device, dtype))

def nothing(folder, sampling, device, dtype):
    return object()

def brightness(images):
    return [image.getpixel((0, 0))[0] for image in images]
"""


def test_a_users_backbone_and_metrics_train_to_the_same_bits_and_serve_the_export(project):
    Path("own.py").write_text(OWN_CODE)
    shutil.copytree("models/flow", "mine/inner")
    own = (
        "model={name: mine, loader: 'own.py:load'}",
        "metrics=[{type: python, function: 'own.py:brightness'}]",
    )
    run, usual = (
        train("diffusion.yaml", name, "train.steps=2", *more) for name, more in (("a", own), ("b", ()))
    )
    assert curve(run, "train") == curve(usual, "train")
    assert len({(each.export / "policy.safetensors").read_bytes() for each in (run, usual)}) == 1
    last = curve(run, "val")[-1]
    assert last["quality"] == curve(usual, "val")[-1]["quality"] and 1 < last["metrics/brightness"] < 255
    assert str(last["metrics/brightness"]) in rlk_here("eval", "a", "--json").stdout
    assert "steps" in rlk_here("predict", "a", "c").stdout
    with pytest.raises(InputError, match="is no Backbone; it lacks network, "):
        build("diffusion.yaml", "model.loader=own.py:nothing")


def test_a_fixed_schedule_is_scored_on_the_same_noise(project):
    def scored(fixed):
        metrics = build("diffusion.yaml", f"evaluation.fixed={fixed}").evaluate("val").metrics
        return metrics["fixed_quality"], metrics["fixed_reward"]

    assert scored("{steps: 8}") == pytest.approx(
        (1, (1 - 0.9**8) / 0.8)
    )  # which is what `closeness` compares with
    assert scored("{steps: 2, shift: 3}") == scored("{sigmas: [0.75, 0]}") != scored("{steps: 2}")
    with pytest.raises(InputError, match="sigmas must fall"):
        scored("{sigmas: [0.2, 0.5]}")
