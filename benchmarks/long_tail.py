"""Count the decode steps that drafts and rounds save: `python benchmarks/long_tail.py --gsm8k train.jsonl`.

Counts do not depend on the device. The weights are all but frozen, so every setting draws the same tokens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from workloads import SMOL, WORKLOADS

from trainer.runs.directory import RunDirectory

JOB = {
    "method": "grpo",
    "data": {"train": "rows.jsonl", "shuffle": False},
    "rewards": ["length"],
    "algorithm": {"k": 8, "kl_coef": 0},
    "optimizer": {"lr": 1e-30},
}
MEAN_LENGTH, MOST_TOKENS = 25, 256  # lengths are geometric, as in G1 to G4


def train(folder: Path, name: str, job: dict, rows: list, *settings: str) -> RunDirectory:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "job.yaml").write_text(json.dumps(JOB | job))
    command = [sys.executable, "-m", "trainer.cli", "run", folder / "job.yaml", f"--out={folder / name}"]
    subprocess.run([*command, *(f"--set={each}" for each in settings)], check=True, stdout=sys.stderr)
    return RunDirectory(folder / name)


def total(run: RunDirectory, metric: str) -> float:
    return sum(each[metric] for each in run.metrics)


def compare(name: str, run: RunDirectory, plain: RunDirectory) -> str:
    pairs = zip(run.train_samples, plain.train_samples, strict=True)
    same = [ours["completion_ids"] == theirs["completion_ids"] for ours, theirs in pairs]
    steps, ratio = (
        total(run, "sample/decode_steps"),
        total(plain, "sample/decode_steps") / total(plain, "tokens"),
    )
    return (
        f"{name}: {steps:.0f} decode steps, {ratio * total(run, 'tokens') / steps:.2f} times fewer; "
        f"{total(run, 'sample_seconds') / total(plain, 'sample_seconds'):.2f} of the time to sample; "
        f"{sum(same)} of {len(same)} completions are the same"
    )


def drafts(folder: Path, gsm8k: Path, steps: int) -> None:
    workload = WORKLOADS["C"]
    job = {
        "model": {"name": workload.model, "trainable_layers": 1},
        "sampling": {"max_new_tokens": workload.new_tokens},
        "train": {"steps": steps, "batch_size": 2, "precision": "fp32"},
    }
    runs = {}
    for tokens in (0, 4, "auto"):
        runs[tokens] = train(
            folder, f"drafts-{tokens}", job, workload.rows(gsm8k), f"sampling.draft_tokens={tokens}"
        )
        print(compare(f"draft_tokens {tokens}", runs[tokens], runs[0]), flush=True)


def write_a_model_with_a_long_tail(folder: Path) -> None:
    """Save a small model that draws its stop token once in `MEAN_LENGTH` tokens, whatever it has read."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL).train_new_from_iterator(["a b c"], 300)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    model = LlamaForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight.fill_(1)
    model.lm_head.weight.zero_()[config.eos_token_id] = (
        torch.tensor((len(tokenizer) - 1) / (MEAN_LENGTH - 1)).log() / 16
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def rounds(folder: Path, steps: int) -> None:
    write_a_model_with_a_long_tail(folder / "model")
    job = {
        "model": {"name": "model"},
        "sampling": {"max_new_tokens": MOST_TOKENS, "batch_size": 128},
        "train": {"steps": steps, "batch_size": 8, "precision": "fp32"},
    }
    rows = [{"prompt": f"a {number}"} for number in range(8 * steps)]
    plain = train(folder, "plain", job, rows)
    print(compare("no rounds", plain, plain))
    for lag, tokens in ((1, 64), (2, 40), (3, 32)):
        run = train(folder, f"lag-{lag}", job, rows, f"sampling={{lag: {lag}, round_tokens: {tokens}}}")
        lengths = ([length for _, length in each["policy_versions"]] for each in run.train_samples)
        again = sum(sum(own[:count]) for own in lengths for count in range(len(own)))
        print(
            compare(f"lag {lag}, round_tokens {tokens}", run, plain),
            f"{again / total(run, 'tokens'):.2f} tokens prefilled again for each",
            f"mean age {total(run, 'policy_age') / steps:.1f}",
            sep="; ",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gsm8k", type=Path, help="GSM8K's training set; without it, rounds alone are counted"
    )
    parser.add_argument("--draft-steps", type=int, default=4)
    parser.add_argument("--round-steps", type=int, default=40)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.round_steps:
            rounds(Path(folder), arguments.round_steps)
        if arguments.gsm8k:
            drafts(Path(folder), arguments.gsm8k, arguments.draft_steps)


if __name__ == "__main__":
    main()
