"""Distillation against numbers worked by hand and against TRL, and teachers that do not fit."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

from tests.support import agents, tiny, trl_peer
from tests.support.running import build, rlk_here, train
from trainer.errors import InputError
from trainer.methods.distill import maths
from trainer.text.models import head

STUDENT = "model={name: models/llama, teacher: teacher}"


@pytest.mark.parametrize(
    ("beta", "temperature", "expected"),
    [(0, 1, 0.368064), (0.5, 1, 0.101749), (1, 1, 0.510826), (1, 2, 0.143841)],
)
def test_the_divergence_worked_by_hand(beta, temperature, expected):
    student, teacher = torch.tensor([[[0.5, 0.5]], [[0.9, 0.1]]]).log()
    assert maths.divergences(student, teacher, beta, temperature).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_gradient_in_chunks_equals_trls(project, beta, monkeypatch):
    monkeypatch.setitem(head.LOGITS_AT_ONCE, "cpu", 8 * 3 * len(tiny.WORDS))  # three tokens at a time
    tiny.save(tiny.model("llama", hidden_size=64), Path("teacher"))
    ours = build("distill.yaml", STUDENT, f"algorithm={{beta: {beta}, k: 1}}", trl_peer.PLAIN_SGD)
    drawn = ours.sample(1, 1)
    assert sum(each.action_count for each in drawn) > 6

    class FixedSamples(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            assert prompt_ids == [each.prompt_ids for each in drawn]
            return [each.completion_ids for each in drawn]

    config = DistillationConfig(
        **trl_peer.SETTINGS, per_device_train_batch_size=2, beta=beta, temperature=0.9, shuffle_dataset=False
    )
    trainer = FixedSamples(
        model="models/llama",
        teacher_model="teacher",
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [each.row["prompt"] for each in drawn]}),
        processing_class=AutoTokenizer.from_pretrained("models/llama", padding_side="left"),
    )
    gradients = trl_peer.our_gradients(ours)[1]
    torch.testing.assert_close(gradients, trl_peer.their_gradients(trainer), atol=1e-5, rtol=1e-4)


def test_a_student_with_lora_nears_a_teacher_whose_head_is_padded(project):
    tiny.save(tiny.model("qwen2", vocab_size=24), Path("teacher"))
    run = train("distill.yaml", "run", STUDENT, "model.lora.r=4", "optimizer.lr=0.01", "train.batch_size=6")
    before, after = run.result()["metrics"]["val"].values()
    assert after["loss"] < 0.8 * before["loss"]
    assert json.loads(rlk_here("eval", "run", "--json").stdout) == pytest.approx(after, rel=1e-3)


def test_a_teacher_whose_tokenizer_only_adds_tokens_teaches_the_shared_ones(project):
    def loss():
        return build("distill.yaml", "model={name: student, teacher: teacher}").step(1).metrics["loss"]

    model = tiny.model("llama", vocab_size=24, tie_word_embeddings=False)
    tiny.save(model, Path("student"))
    model.lm_head.weight.data[16:] += 1  # so the two differ only in tokens that the student lacks
    tokenizer = AutoTokenizer.from_pretrained(tiny.save(model, Path("teacher")))
    assert loss() > 1e-3
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained("teacher")
    assert loss() == pytest.approx(0, abs=1e-6)


def test_a_model_learns_nothing_from_itself_also_with_tools_and_no_reward(project):
    settings = [f"{key}={json.dumps(value)}" for key, value in agents.make_an_agent().items()]
    name = build("rloo.yaml", *settings).job.model.name
    report = build("distill.yaml", *settings, f"model.teacher={name}", "rewards=[]").step(1)
    assert any(0 in each["action_mask"] for each in report.samples)
    assert report.metrics["loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "2 tokens differ, such as 'a', which is number 6 in the student and number 7 in the teacher"),
        ({"vocab_size": 12}, "it has 12 embeddings, and the student 16"),
        ({"max_position_embeddings": 8}, "has 8 positions"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused_before_any_model_loads(project, changes, cause):
    file = tiny.save(tiny.model("llama", **changes), Path("teacher")) / "tokenizer.json"
    if not changes:  # a vocabulary of the same size
        stored = json.loads(file.read_text())
        stored["model"]["vocab"] |= {"a": 7, "b": 6}
        file.write_text(json.dumps(stored))
    Path("models/llama/model.safetensors").unlink()
    with pytest.raises(InputError, match=cause):
        build("distill.yaml", STUDENT)


def test_the_memory_estimate_counts_the_teacher(project):
    def gib(size):
        config = json.loads(Path("models/llama/config.json").read_text()) | {"intermediate_size": size}
        Path("teacher").mkdir(exist_ok=True)
        Path("teacher/config.json").write_text(json.dumps(config))
        return json.loads(rlk_here("check", "distill.yaml", "--set", STUDENT, "--json").stdout)["memory"]

    # Two blocks of three matrices of 32 x 2^25 weights take 24 GiB in fp32, and the estimate adds a tenth.
    assert gib(2**25)["gib_per_gpu"] - gib(1)["gib_per_gpu"] == pytest.approx(26.4, abs=0.11)
