"""Write CommonGen as rows, with an SFT and a PPO job for t5-small: `python benchmarks/commongen.py DATA OUT`.

DATA holds line-aligned commongen.{train,val,test}.{src_alpha,tgt}.txt (Lin et al., 2020). Then:

    rlk run OUT/sft.yaml --out OUT/sft
    rlk run OUT/ppo.yaml --out OUT/ppo
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

COMMON = """\
data: {train: train.jsonl, val: val.jsonl, test: test.jsonl}
sampling: {max_new_tokens: 24}
"""
SFT = """\
method: sft
model: {name: google-t5/t5-small}
metrics: [rougeL, rouge2, bleu]
evaluation: {temperature: 0}
optimizer: {lr: 5.0e-4, warmup_steps: 5}
train: {steps: 150, batch_size: 32}
"""
PPO = """\
method: ppo
model: {name: "run:./sft"}
rewards: [rougeL]
metrics: [kl, perplexity, bleu]
algorithm: {kl_coef: 0.001, gamma: 1.0, gae_lambda: 1.0, critic: shared, epochs: 1, minibatches: 2}
optimizer: {lr: 1.0e-4}
train: {steps: 40, batch_size: 64}
"""


def rows(data, split):
    """A concept set is repeated for each of its references."""
    sources, targets = (
        (data / f"commongen.{split}.{side}.txt").read_text().splitlines() for side in ("src_alpha", "tgt")
    )
    references = defaultdict(list)
    for concepts, sentence in zip(sources, targets, strict=True):
        references[concepts].append(sentence)
    for concepts, sentences in references.items():
        yield {"prompt": f"generate a sentence with: {concepts}.", "references": sentences}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for split in ("train", "val", "test"):
        lines = (json.dumps(row) + "\n" for row in rows(arguments.data, split))
        (arguments.out / f"{split}.jsonl").write_text("".join(lines))
    (arguments.out / "sft.yaml").write_text(SFT + COMMON)
    (arguments.out / "ppo.yaml").write_text(PPO + COMMON)


if __name__ == "__main__":
    main()
