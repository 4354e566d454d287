"""ILQL on Pang and Lee's sentence polarity data: `python benchmarks/ilql_polarity.py FOLDER --out DIR`.

FOLDER has train/ and val/, each with rt-polarity.pos and rt-polarity.neg. distilgpt2 learns from every
training line, with reward 1 or 0, and then continues the first words of held-out lines of both kinds.
Further arguments, such as `--set seed=1`, go to `rlk run`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from trainer.runs.records import to_lines
from trainer.spec import yaml_io

REWARDS = {"pos": 1, "neg": 0}
PROMPTS_PER_LABEL, PROMPT_WORDS = 128, 4
JOB = {
    "extends": "ilql-sentiment",
    "data": {"train": "train.jsonl", "val": "val.jsonl"},
    "sampling": {"max_new_tokens": 24},
    "evaluation": {"beta": [0, 8, 32]},
    "optimizer": {"betas": [0.9, 0.999]},
    "train": {"steps": 460, "batch_size": 16},  # about one pass over 7,464 lines
}


def lines(folder, label):
    return [line.strip() for line in (folder / f"rt-polarity.{label}").read_text("utf-8").split("\n") if line]


def write_job(data, out):
    train = [
        {"text": line, "reward": reward}
        for label, reward in REWARDS.items()
        for line in lines(data / "train", label)
    ]
    val = [
        {"prompt": " ".join(line.split()[:PROMPT_WORDS])}
        for label in REWARDS
        for line in lines(data / "val", label)[:PROMPTS_PER_LABEL]
    ]
    out.mkdir(parents=True, exist_ok=True)
    (out / "train.jsonl").write_text(to_lines(train))
    (out / "val.jsonl").write_text(to_lines(val))
    (out / "job.yaml").write_text(yaml_io.dump(JOB))
    return out / "job.yaml"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/ilql-polarity"))
    arguments, rest = parser.parse_known_args()
    job = write_job(arguments.folder, arguments.out)
    command = [sys.executable, "-m", "trainer.cli", "run", job, "--out", arguments.out / "run", *rest]
    sys.exit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main()
