"""Whole jobs with images: they learn from them, keep their bits, and leave a model that reads them."""

import json
from pathlib import Path

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from typer.testing import CliRunner

from tests.support import pretend_cuda, tiny_vision, vllm_stand_in
from tests.support.running import build, curve, load, train
from trainer import inference
from trainer.cli.app import app
from trainer.data.images import Image
from trainer.errors import RlkError
from trainer.launch.prepare import Launch
from trainer.launch.replay import replay_of
from trainer.launch.trained import Trained
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.testing import three_ranks
from trainer.text.config.images import part_of
from trainer.text.config.prompts import image_places
from trainer.text.generation.generator import Request
from trainer.text.rollout.conversation import Conversation
from trainer.text.types import Completion, ToolCall

LEARN = (
    "train={steps: 50, batch_size: 8}",
    "algorithm={k: 16, kl_coef: 0.05}",
    "optimizer={lr: 5e-3, schedule: constant}",
    "evaluation.temperature=0",
)
ANY_REWARD = "rewards=[{type: python, function: lengths.py:odd}]"  # it varies in every group
EXACT = ("train={exact: true, steps: 3, batch_size: 5, micro_batch_size: 2}", "sampling.batch_size=3")
TOOLS = '''
import random
from tests.support.tiny_vision import COLOURS, shape


class Camera:
    def reset(self, completion, **_):
        self.colour = completion

    def look(self):
        """Take a picture."""
        return [{"type": "image", "image": shape(self.colour, random.randrange(99))}]


class Screen:
    def reset(self, completion, **_):
        image = shape(completion, random.randrange(99))
        return [{"type": "text", "text": "!"}, {"type": "image", "image": image}]

    def wait(self):
        """Do nothing."""


def agent(row, base_url, api_key):
    import base64, io, httpx2

    shape("blue", random.randrange(99), (24, 16)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    messages, key = row["prompt"], {"Authorization": f"Bearer {api_key}"}
    for _ in range(2):
        answer = httpx2.post(f"{base_url}/chat/completions", json={"messages": messages}, headers=key)
        reply = answer.raise_for_status().json()["choices"][0]["message"]
        messages += [reply, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    return float(len(reply["content"]) % 3)
'''
AGENT = (
    "agent=tools.py:agent",
    "rewards=[]",
    "sampling={max_new_tokens: 40, stop: [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o]}",
    "data.val=null",
)
SCREEN = (
    "environment=tools.py:Screen",
    "model.images=true",
    "data={train: blind.jsonl, val: blind.jsonl, image_folder: null}",
)


@pytest.fixture(autouse=True)
def tools(shapes):
    Path("tools.py").write_text(TOOLS)
    Path("lengths.py").write_text(
        "def odd(completion_ids, **_): return [sum(each) % 3 for each in completion_ids]"
    )
    rows = (json.dumps({"prompt": "?", "completion": each}) + "\n" for each in tiny_vision.COLOURS)
    Path("blind.jsonl").write_text("".join(rows))


def command(*words, **options):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options)
    assert done.exit_code == 0, done.output
    return done.stdout


def weights(run):
    return run.result()["weights_sha256"]


def test_rloo_learns_what_only_the_image_tells_and_not_from_shuffled_images():
    assert curve(train("job.yaml", "run", *LEARN), "val")[-1]["reward"] > 0.9
    tiny_vision.write_rows("train", 32, shuffled=True, completion="{colour}")
    assert curve(train("job.yaml", "blind", *LEARN), "val")[-1]["reward"] < 0.45


@pytest.mark.long
def test_the_task_is_learned_when_a_tool_returns_the_image():
    def transcript(number):  # it shows how to look, and answers whatever it has seen
        call = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}
        seen = {"role": "tool", "name": "look", "content": [{"type": "image"}]}
        answer = {"role": "assistant", "content": list(tiny_vision.COLOURS)[number // 4]}
        return {
            "messages": [{"role": "user", "content": "?"}, call, seen, answer],
            "image": f"train{number}.png",
            "tools": [{"type": "function", "function": {"name": "look"}}],
        }

    Path("shown.jsonl").write_text("".join(json.dumps(transcript(n)) + "\n" for n in range(16)))
    first = train(
        "sft.yaml",
        "sft",
        "data={train: shown.jsonl, val: null}",
        "train={steps: 20, batch_size: 16}",
        "optimizer.lr=1e-2",
    )
    settings = [*SCREEN, "environment=tools.py:Camera", f"model.name={first.export}", "evaluation.samples=8"]
    settings += [
        "sampling.max_new_tokens=16",
        "train.steps=60",
        "algorithm={k: 8, kl_coef: 0.05}",
        "optimizer={lr: 3e-3, schedule: constant}",
    ]
    before, *_, after = curve(run := train("job.yaml", "run", *settings), "val")
    assert before["reward"] < 0.45 and after["reward"] > 0.85
    assert any(each["tool_calls"][1:] for each in run.train_samples) and any(
        (run.samples / "images").iterdir()
    )


def test_a_tools_image_that_does_not_fit_is_left_out_whole():
    images = [part_of(Image.of(tiny_vision.shape("red", size=size))) for size in ((16, 16), (64, 64))]
    for setting, kept in [
        ("sampling.max_new_tokens=99", [4, 64]),
        ("sampling.max_new_tokens=50", [4]),
        ("tool_use.max_result_tokens=67", [4]),
    ]:
        method = build(
            "job.yaml",
            *SCREEN,
            "environment=tools.py:Camera",
            "sampling.max_new_tokens=99",
            "model.processor.max_pixels=4096",
            setting,
        )
        example, dataset = method.dataset.examples["train"][0], method.dataset
        own = Conversation(
            method.job, dataset, example.row, 0, Request(example.prompt, 0, method.loader.sampling)
        )
        calls = own.add_turn(
            Completion(dataset.renderer.tokenizer.encode(tiny_vision.CALL + "<end>"), [0.0, 0.0], True)
        )
        assert own.add_results(calls, [ToolCall(1, "look", {}, images)])
        assert [len(places) for _, places in image_places(own.trajectory.completion_ids)] == kept
        assert own.trajectory.tool_calls[0].shown == ("all" if kept[1:] else "part")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(AGENT, marks=pytest.mark.long),
        (*SCREEN, "sampling={max_new_tokens: 4, lag: 1, round_tokens: 2}"),
    ],
    ids=["agent", "rounds"],
)
def test_images_of_agents_and_environments_are_trained_on_and_replayed(settings):
    run = train("job.yaml", "run", *settings, ANY_REWARD, "optimizer.lr=1e-7")
    assert all(each["sampler_gap"] < 1e-3 and each["grad_norm"] for each in curve(run, "train"))
    assert all("sha256:" in str(each["messages"]) and "base64" not in str(each) for each in run.train_samples)
    lock, job = Lock.read(run.lock), load("job.yaml", *settings, ANY_REWARD, "optimizer.lr=1e-7")
    replayed = train(Launch(job, replay=replay_of(lock, job, str(run.path))), "again")
    assert weights(replayed) == weights(run)


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("dpo", "qwen3_vl"),
        pytest.param("reward-model", "qwen2_5_vl", marks=pytest.mark.long),
        pytest.param("reward-model", "qwen3_5", marks=pytest.mark.long),
    ],
)
def test_a_pairs_margin_changes_sign_when_the_image_is_swapped(vlm, method, kind):
    run = train(f"{method}.yaml", "run", f"model.name={vlm(kind)}", "train={steps: 30, batch_size: 8}")
    rows = [
        {"prompt": "?", "image": f"images/val{n}.png", "chosen": "red", "rejected": "green"} for n in (32, 33)
    ]
    Path("swapped.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    job = Trained.find(run.path, ["data.val=swapped.jsonl"], split="val").job
    red, green = inference.evaluate(inference.open_export(job, run, ["val"]), job, "val").samples
    assert red["chosen_reward"] > red["rejected_reward"] and green["chosen_reward"] < green["rejected_reward"]


@pytest.mark.long
def test_a_student_learns_the_images_from_its_teacher(vlm):
    teacher = train("sft.yaml", "teacher", "train={steps: 40, batch_size: 8}", "optimizer.lr=1e-2")
    Path("distill.yaml").write_text(Path("sft.yaml").read_text().replace("sft", "distill"))
    settings = (f"model.teacher={teacher.export}", "sampling.max_new_tokens=1", "rewards=[exact_match]")
    run = train(
        "distill.yaml",
        "run",
        *settings,
        "train={steps: 40, batch_size: 8}",
        "algorithm.beta=0",
        "optimizer.lr=1e-2",
    )
    assert curve(run, "val")[-1]["reward"] > 0.8


@pytest.mark.parametrize(
    "tuning", ["freeze_towers=auto", pytest.param("freeze_towers=false", marks=pytest.mark.long)]
)
def test_the_export_has_its_processor_and_the_commands_take_images(vlm, tuning):
    settings = (
        f"model.name={vlm('idefics3')}",
        "model.processor={do_image_splitting: false}",
        f"model.{tuning}",
    )
    assert "[4 image tokens]" in command(
        "check", "sft.yaml", "--show", 1, *(f"--set={each}" for each in settings)
    )
    generate = ("sampling.max_new_tokens=2", "evaluation.temperature=0", "rewards=[exact_match]")
    run = train(
        "sft.yaml", "run", *settings, *generate, "train={steps: 40, batch_size: 8}", "optimizer.lr=1e-2"
    )
    before, after = (load_file(each / "model.safetensors") for each in (vlm("idefics3"), run.export))
    assert any(not torch.equal(before[name], after[name]) for name in before if "vision" in name) == (
        "false" in tuning
    )
    processor, model = (
        each.from_pretrained(run.export) for each in (AutoProcessor, AutoModelForImageTextToText)
    )
    chat = [
        {
            "role": "user",
            "content": [
                {"type": "image", "image": PIL.Image.open("images/val33.png")},
                {"type": "text", "text": "?"},
            ],
        }
    ]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert inputs["pixel_values"].shape[1] == 1
    assert processor.decode(model(**inputs).logits[0, -1].argmax()) == "green"
    assert command("predict", "run", "?", "--image", "images/val34.png").strip() == "blue"
    assert command("predict", "run", "--data", "val.jsonl").split()[:4] == list(tiny_vision.COLOURS)
    assert command("chat", "run", input="/image images/val35.png\n?\n").split() == ["yellow"]
    assert "reward" in command("eval", "run")
    command("report", "run", "--out", "report.html")
    data = json.loads(Path("report.html").read_text().partition('id="data">')[2].partition("</script>")[0])
    assert data["thumbnails"] and all(name in str(data["runs"]) for name in data["thumbnails"])


def test_vllm_samples_from_images_and_proves_each_update_on_one(vlm):
    with vllm_stand_in.serving(vlm("idefics3")) as server:
        settings = [f"model.name={vlm('idefics3')}", f"sampling={{engine: vllm, url: '{server.url}'}}"]
        run = train(
            "job.yaml",
            "run",
            *settings,
            ANY_REWARD,
            "data.val=null",
            "model.freeze_towers=false",
        )
        assert all(each["sampler_gap"] < 1e-4 and each["grad_norm"] for each in curve(run, "train"))
        assert "/v1/completions" not in server.asked
        method = build("job.yaml", *settings)
        stray = method.dataset.examples["train"][0].prompt.then([method.dataset.renderer.images.token_id])
        method.loader.engine.sync_weights()
        assert method.loader.engine.generate_all([Request(stray, 0, method.loader.sampling)])[0].ids
        method.close()
        with pytest.raises(RlkError, match="other tokens of a prompt's images"):
            train("job.yaml", "other", *settings, "model.processor.do_image_splitting=false")


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "text", "settings"),
    [
        ("qwen3_vl", {}, ["train.precision=bf16", "model={lora: {r: 2}, freeze_towers: false}"]),
        ("qwen2_5_vl", {}, ["model={lora: {r: 2}, quantization: nf4}"]),
        (
            "qwen3_vl_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
            ["model.router_aux_loss_coef=0.1"],
        ),
        ("qwen3_5", {}, ["train.precision=bf16", "model.trainable_layers=1"]),
        ("gemma3", {}, ["model.freeze_towers=false", "evaluation={beams: 2, temperature: 0}"]),
        ("llava", {}, ["model.freeze_towers=false", "train.exact=true"]),
    ],
)
def test_images_go_with_each_way_of_training_and_a_checkpoint_exports_as_its_run(vlm, kind, text, settings):
    usual = (
        f"model.name={vlm(kind, **text)}",
        ANY_REWARD,
        "algorithm.kl_coef=0.1",
        "sampling.max_new_tokens=4",
    )
    run = train("job.yaml", "run", *usual, *settings, "optimizer.lr=1e-2")
    rounding = 0.05 if "bf16" in str(settings) else 1e-4
    assert all(each["sampler_gap"] < rounding and each["grad_norm"] for each in curve(run, "train"))
    assert [each["kl"] != 0 for each in curve(run, "train")][1]
    command("export", "run", "--step", 2, "--out", "again", "--set", "export.dtype=fp32")
    for name in ("model.safetensors", "preprocessor_config.json"):
        assert (run.export / name).read_bytes() == Path("again", name).read_bytes()


def test_trainable_layers_counts_the_blocks_of_the_language_model():
    names = build("job.yaml", "model.trainable_layers=1").policy.state_dict()
    assert names and all(name.startswith("model.language_model.layers.1.") for name in names)


def test_a_stopped_exact_run_resumes_to_the_same_bits_and_a_changed_pixel_is_changed_data():
    settings = (*EXACT, ANY_REWARD, "data={val: null, shuffle: false}")
    whole = train("job.yaml", "whole", *settings)
    train("job.yaml", "run", *settings, stop_after=1)
    original, image = Path("images/train0.png").read_bytes(), PIL.Image.open("images/train0.png")
    image.putpixel((0, 0), (254, 255, 255))
    image.save("images/train0.png")
    with pytest.raises(RlkError, match=r"data\.image_folder"):
        train("job.yaml", "run", *settings)
    other = train("job.yaml", "other", *settings)
    assert [
        a["checksums/data"] == b["checksums/data"] for a, b in zip(curve(whole), curve(other), strict=True)
    ] == [False, True, True]
    Path("images/train0.png").write_bytes(original)
    assert weights(train("job.yaml", "run", *settings)) == weights(whole)


@pytest.mark.long
@pytest.mark.ranks
def test_an_exact_run_keeps_its_bits_on_any_number_of_ranks():
    Path("mixed.jsonl").write_text(
        Path("train.jsonl").read_text() + '{"prompt": "?", "completion": "red"}\n' * 40
    )
    common = (
        *EXACT,
        ANY_REWARD,
        "sampling.max_new_tokens=3",
        "algorithm.kl_coef=0.1",
        "train.steps=2",
    )
    jobs = {
        "frozen": (*common, "data.val=null"),
        "trained": (
            *common,
            "model.freeze_towers=false",
            "train.sharding=fsdp",
            "data={train: mixed.jsonl, val: null, chat: {}}",
        ),
        "screen": (*common, *SCREEN, "train.sharding=fsdp", "metrics=[kl]"),
    }
    plain = (
        ANY_REWARD,
        "sampling.max_new_tokens=3",
        "model.freeze_towers=false",
        "data.val=null",
        "train.steps=1",
    )
    job, here = Path("job.yaml").absolute(), Path.cwd()
    launches = [
        (count, [(job, here / f"{name}-{count}", own, None) for name, own in jobs.items()])
        for count in (1, 3)
    ]
    launches.append((2, [(job, here / "shared", (*plain, "train.context_parallel=2"), None)]))
    three_ranks.train_in_turn(launches)
    for name in jobs:
        one, three = (RunDirectory(here / f"{name}-{count}") for count in (1, 3))
        assert weights(one) == weights(three) and curve(one) == curve(three)
        assert all(each["grad_norm"] for each in curve(one, "train"))
    (shared,), (alone,) = curve(RunDirectory(here / "shared")), curve(train("job.yaml", "alone", *plain))
    assert shared["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [["model.freeze_towers=false", "train.sharding=fsdp"], ["model.kernels=torch"]]
)
def test_images_train_on_pretended_gpus(settings):
    usual = (
        ANY_REWARD,
        "train={precision: auto, batch_size: 2}",
        "data.val=null",
        "sampling.max_new_tokens=2",
    )
    outcome = pretend_cuda.train(
        "job.yaml", "run", *usual, "algorithm={k: 2, kl_coef: 0.1}", *settings, ranks=2
    )
    assert all(each["sampler_gap"] < 0.1 for each in curve(outcome.result, "train"))
    assert not outcome.result.result().get("fallbacks")
