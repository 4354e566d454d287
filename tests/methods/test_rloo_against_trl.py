"""For fixed samples our gradient is TRL's.

That holds in fp32, on-policy, with dropout off, no whitening or clipping, and a model with rotary positions:
TRL passes no position ids, which is wrong for a left-padded GPT-2.
"""

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import RLOOConfig, RLOOTrainer

from tests.support import tiny
from tests.support.running import build


def move_away_from_the_reference(model):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn(weight.shape, generator=generator)


@pytest.mark.filterwarnings("ignore")
def test_gradient_equals_that_of_trls_rloo_trainer(project):
    ours = build("rloo.yaml", "model.name=models/llama", "sampling.temperature=1.5", "algorithm.kl_coef=0.1")
    move_away_from_the_reference(ours.policy.master)
    groups = ours.task.roll_out(ours.policy, 1, 3)
    learned = ours.accumulate(groups)
    assert len({len(entry.episode.completion.ids) for entry in learned}) > 1
    assert len({len(group[0].example.ids) for group in groups}) > 1
    assert all(abs(entry.kl) > 1e-3 for entry in learned)

    episodes = [entry.episode for entry in learned]
    theirs = {}

    class FixedSamples(RLOOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            assert prompt_ids == [episode.example.ids for episode in episodes]
            return [episode.completion.ids for episode in episodes]

    class KeepGradient(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.update({name: weight.grad.clone() for name, weight in model.named_parameters()})

    config = RLOOConfig(
        output_dir="trl",
        max_steps=1,
        per_device_train_batch_size=6,
        num_generations=3,
        beta=0.1,
        temperature=1.5,
        max_grad_norm=0,
        disable_dropout=True,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    trainer = FixedSamples(
        model="models/llama",
        reward_funcs=lambda **_: [episode.scored.reward for episode in episodes],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [group[0].example.row["prompt"] for group in groups]}),
        processing_class=AutoTokenizer.from_pretrained("models/llama", padding_side="left"),
        callbacks=[KeepGradient()],
    )
    for module in (*trainer.model.modules(), *trainer.ref_model.modules()):
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = 0  # functional, so `disable_dropout` misses it
    move_away_from_the_reference(trainer.model)
    trainer.train()

    assert theirs["lm_head.weight"][tiny.EOS].norm() > 0
    for name, weight in ours.policy.master.named_parameters():
        torch.testing.assert_close(weight.grad, theirs[name], atol=1e-5, rtol=1e-4)
