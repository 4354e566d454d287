"""GRPO jobs on random models with the shapes of real ones, so that nothing is downloaded."""

import json
import math
import random
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
import transformers

from trainer.spec import yaml_io

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _qwen(*sizes: int, key_heads: int, tied: bool = True) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=True)) | {
        "num_key_value_heads": key_heads,
        "tie_word_embeddings": tied,
    }


QWEN_1_5B = _qwen(151936, 1536, 8960, 28, 12, key_heads=2)
QWEN_7B = _qwen(152064, 3584, 18944, 28, 28, key_heads=4, tied=False)
SMALL = _qwen(8192, 512, 1024, 4, 4, key_heads=2) | {"initializer_range": 0.05}
TINY = _qwen(64, 16, 32, 1, 2, key_heads=1) | {"initializer_range": 0.2}
KL_COEF, LEARNING_RATE = 0.04, 1e-6
_STOP = "<stop>"
REWARD = "def variety(completion_ids, **_):\n    return [sum(ids) % 7 / 7 for ids in completion_ids]\n"


@dataclass(frozen=True)
class GrpoWorkload:
    """A step of GRPO with a KL term, whose completions have geometric lengths."""

    shape: dict[str, Any]
    prompts: int
    max_new_tokens: int
    mean_new_tokens: int  # before the cut at the maximum
    group_size: int = 8
    prompt_tokens: tuple[int, int] = (60, 140)
    lora_rank: int | None = None
    train: dict[str, Any] = field(default_factory=dict)

    def write(self, folder: Path, device: torch.device) -> Path:
        """Write the model, the prompts, the reward and the job into a folder, and return the job's file."""
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            **{"model_type": "qwen2"} | self.shape, bos_token_id=0, eos_token_id=0
        )
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        transformers.logging.disable_progress_bar()
        bias_stop_token(model, self.mean_new_tokens).save_pretrained(folder / "model")
        _tokenizer(config.vocab_size).save_pretrained(folder / "model")
        rows = "".join(json.dumps(row) + "\n" for row in self.rows())
        (folder / "prompts.jsonl").write_text(rows)
        (folder / "reward.py").write_text(REWARD)
        lora = {"lora": {"r": self.lora_rank}} if self.lora_rank else {}
        job = {
            "method": "rloo",
            "model": {"name": "./model"} | lora,
            "data": {"train": "prompts.jsonl"},
            "rewards": [{"type": "python", "function": "reward.py:variety"}],
            "sampling": {"max_new_tokens": self.max_new_tokens, "batch_size": self.prompts * self.group_size},
            "algorithm": {"variant": "grpo", "k": self.group_size, "kl_coef": KL_COEF},
            "optimizer": {"lr": LEARNING_RATE},
            "train": {"batch_size": self.prompts, "device": device.type} | self.train,
        }
        (folder / "job.yaml").write_text(yaml_io.dump(job))
        return folder / "job.yaml"

    def rows(self) -> list[dict[str, str]]:
        """Return the training rows: prompts of random letters, the same at every call."""
        draw = random.Random(0)
        prompts = (draw.choices(ascii_lowercase, k=draw.randint(*self.prompt_tokens)) for _ in range(400))
        return [{"prompt": "".join(letters)} for letters in prompts]


WORKLOADS = {
    "G1": GrpoWorkload(QWEN_1_5B, 8, 512, 250),
    "G2": GrpoWorkload(QWEN_1_5B, 64, 512, 250),
    # Left to itself, a pass would grow into whatever memory the GPU has.
    "G3": GrpoWorkload(QWEN_7B, 8, 512, 250, lora_rank=16, train={"micro_batch_tokens": 1536}),
    "G4": GrpoWorkload(QWEN_1_5B, 16, 4096, 2000),
}


@torch.no_grad()
def bias_stop_token(model: Any, mean_length: int) -> Any:
    """Give token 0 a probability of about 1 / mean_length at every position, and return the model.

    One feature is made large in every embedding, so that it is steady, and the token's logit then reads it.
    """
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    ids = torch.randint(1, len(embeddings), (4, 64), device=embeddings.device)
    # It must stand out from all that the blocks add to the residual stream.
    stream = model.base_model(ids, output_hidden_states=True).hidden_states[-2]
    embeddings[:, 0] = stream.float().norm(dim=-1).mean()
    if head is embeddings:  # the feature would add the same to every logit, and bf16 would lose the rest
        model.base_model.norm.weight[0] = 1 / math.sqrt(embeddings.shape[1]) / embeddings[0, 0]
    head[0, 1:] = 0
    hidden = model.base_model(ids).last_hidden_state
    logits = model.get_output_embeddings()(hidden).float()
    log_odds = (logits[..., 0] - logits[..., 1:].logsumexp(-1)).mean()
    head[0, 0] += (-math.log(mean_length - 1) - log_odds) / hidden[..., 0].float().mean()
    return model


def _tokenizer(vocabulary: int) -> Any:
    """Return a tokenizer with a token for each lower-case letter, and 0 as its stop token.

    Its other tokens are only ever written by a model.
    """
    words = [_STOP, *ascii_lowercase, *(f"_{n}" for n in range(1 + len(ascii_lowercase), vocabulary))]
    special = dict.fromkeys(("eos_token", "pad_token", "unk_token"), _STOP)
    return transformers.Qwen2Tokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[], **special)
