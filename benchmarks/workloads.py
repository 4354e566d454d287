"""The workloads that rlk and TRL are both timed on."""

from dataclasses import dataclass

from transformers import AutoTokenizer

from trainer.assets import JOBS

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KL_COEF = 0.05
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    model: str
    prompts_per_step: int
    prompt_tokens: int | None  # None leaves the template's review openings as they are, about 8 tokens
    k: int
    new_tokens: int
    classifier_reward: bool
    trl_micro_batches: int

    def prompts(self) -> list[str]:
        openings = (JOBS / "reviews" / "train.txt").read_text().splitlines()
        if self.prompt_tokens is None:
            return openings
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        texts = (" ".join(openings[start : start + 40]) for start in range(0, 200, 4))
        return [tokenizer.decode(tokenizer(text)["input_ids"][: self.prompt_tokens]) for text in texts]


WORKLOADS = {
    "A": Workload("distilbert/distilgpt2", 8, None, 4, 24, True, 1),
    "B": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 128, 8, 32, False, 4),
}
