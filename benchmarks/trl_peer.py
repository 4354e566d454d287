"""Time TRL's RLOOTrainer at its best: `trl_peer.py WORKLOAD STEPS FOLDER` writes FOLDER/seconds.json.

At its best means pure bf16 weights, no activation checkpointing, no dropout, a bf16 reward model and a fused
optimiser. speed.py also gives it the allocator settings that rlk sets for itself.
"""

import json
import sys
import time
from pathlib import Path

import torch
from cheap_reward import variety
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)
from trl import RLOOConfig, RLOOTrainer
from workloads import CLASSIFIER, KL_COEF, LEARNING_RATE, WORKLOADS


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *args, **kwargs):
        self.start = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        self.seconds.append(time.perf_counter() - self.start)


def sentiment(device, dtype):
    tokenizer = AutoTokenizer.from_pretrained(CLASSIFIER)
    model = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER, dtype=dtype).to(device)

    @torch.no_grad()
    def positive(prompts, completions, **_):
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt").to(device)).logits
        return logits.float().softmax(-1)[:, 1].tolist()

    return positive


def main():
    workload, steps, folder = WORKLOADS[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3])
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = RLOOConfig(
        output_dir=str(folder),
        max_steps=steps,
        learning_rate=LEARNING_RATE,
        beta=KL_COEF,
        num_generations=workload.k,
        per_device_train_batch_size=workload.prompts_per_step * workload.k // workload.trl_micro_batches,
        gradient_accumulation_steps=workload.trl_micro_batches,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        bf16=False,
        model_init_kwargs={"dtype": dtype},  # the reference model too
        gradient_checkpointing=False,
        disable_dropout=True,
        optim="adamw_torch_fused",
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to=[],
    )
    stopwatch = Stopwatch()
    trainer = RLOOTrainer(
        model=workload.model,
        reward_funcs=sentiment(device, dtype) if workload.classifier_reward else variety,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": workload.prompts()}),
        processing_class=tokenizer,
        callbacks=[stopwatch],
    )
    assert trainer.model.dtype == trainer.ref_model.dtype == dtype
    trainer.train()
    (folder / "seconds.json").write_text(json.dumps(stopwatch.seconds))


if __name__ == "__main__":
    main()
