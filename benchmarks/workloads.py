"""The workloads that rlk and TRL are both timed on, and their models and rows."""

import json
from dataclasses import dataclass, replace
from itertools import pairwise

from transformers import AutoTokenizer

from trainer.assets import JOBS

GPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QWEN = "Qwen/Qwen2.5-1.5B-Instruct"
LONG_TAILED = "a small Llama with random weights, whose lengths are geometric"
KL_COEF = 0.05
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    model: str
    batch_size: int
    # The length of a prompt. None leaves the rows as they are: review openings, or GSM8K questions.
    prompt_tokens: int | None = None
    gsm8k: bool = False
    k: int | None = None  # None is supervised
    new_tokens: int = 0
    mean_new_tokens: int | None = None  # of a random model, before the cut at `new_tokens`
    classifier: str | None = None
    trl_micro_batches: tuple[int, ...] = (2, 4, 8)  # the numbers in a step that are probed
    timed_steps: int = 4
    on_pairs: str | None = None  # `dpo` or `reward-model`
    variant: str = "rloo"  # or `grpo`
    lag: int = 0  # with `round_tokens`, rlk samples in rounds
    round_tokens: int | None = None

    def rows(self, gsm8k):
        if self.gsm8k:
            rows = list(map(json.loads, gsm8k.read_text().splitlines()[:401]))
            return [self.chat(row | {"other": other["answer"]}) for row, other in pairwise(rows)]
        texts = (JOBS / "reviews" / "train.txt").read_text().splitlines()
        if self.prompt_tokens:
            tokenizer, texts = AutoTokenizer.from_pretrained(self.model), texts * 3
            long = (" ".join(texts[start : start + self.prompt_tokens // 3]) for start in range(0, 200, 4))
            texts = [tokenizer.decode(tokenizer(text)["input_ids"][: self.prompt_tokens]) for text in long]
        return [{"prompt": text} for text in texts]

    def chat(self, row):
        columns = {"chosen": "answer", "rejected": "other"} if self.on_pairs else {"completion": "answer"}
        answer = (
            {}
            if self.k
            else {name: [{"role": "assistant", "content": row[key]}] for name, key in columns.items()}
        )
        return {"prompt": [{"role": "user", "content": row["question"]}]} | answer

    @property
    def method(self):
        return self.variant if self.k else self.on_pairs or "sft"

    @property
    def min_new_tokens(self):
        return 0 if self.gsm8k or self.mean_new_tokens else self.new_tokens


_LONG_TAIL = Workload(LONG_TAILED, 8, k=8, new_tokens=256, mean_new_tokens=25)
_REAL = Workload(QWEN, 16, gsm8k=True, k=8, new_tokens=1024, trl_micro_batches=(4, 8, 16))
WORKLOADS = {
    "A": Workload(
        GPT2, 8, k=4, new_tokens=24, classifier=CLASSIFIER, trl_micro_batches=(1, 2, 4), timed_steps=8
    ),
    "B": Workload(SMOL, 2, prompt_tokens=128, k=8, new_tokens=32),
    "C": Workload(SMOL, 2, gsm8k=True, k=8, new_tokens=256, timed_steps=2),
    "L": _LONG_TAIL,
    "L-rounds": replace(_LONG_TAIL, lag=3, round_tokens=32),
    "SFT": Workload(SMOL, 8, gsm8k=True),
    "DPO": Workload(SMOL, 4, gsm8k=True, trl_micro_batches=(1, 2, 4), on_pairs="dpo"),
    "RM": Workload(SMOL, 4, gsm8k=True, trl_micro_batches=(1, 2, 4), on_pairs="reward-model"),
}
# These are for a GPU. Random weights give a drafter nothing to guess, so the model is a real one.
REAL_WORKLOADS = {"R": _REAL, "R-rounds": replace(_REAL, lag=2, round_tokens=256)}
