from functools import cache
from pathlib import Path

import pytest
import torch

from tests.support import tiny_vision

JOB = """\
method: rloo
model: {name: MODEL}
data: {train: train.jsonl, val: val.jsonl, image_folder: images}
rewards: [exact_match]
sampling: {max_new_tokens: 1}
algorithm: {k: 4, kl_coef: 0}
optimizer: {lr: 3.0e-3}
train: {steps: 2, batch_size: 4, precision: fp32, threads: 1}
"""


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """A function that gives the folder of a tiny vision-language model of a Hugging Face type."""
    torch.set_num_threads(1)
    return cache(lambda kind, **text: tiny_vision.write(kind, tmp_path_factory.mktemp(kind), **text))


@pytest.fixture(autouse=True)
def shapes(tmp_path, monkeypatch, vlm):
    """The current folder, with rows of coloured squares and job.yaml, which trains a Qwen3-VL on them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    columns = {"completion": "{colour}", "chosen": "{colour}", "rejected": "{other}"}
    tiny_vision.write_rows("train", 32, **columns)
    tiny_vision.write_rows("val", 16, first=32, **columns)
    Path("job.yaml").write_text(JOB.replace("MODEL", str(vlm("qwen3_vl"))))
    pairs = "".join(
        line for line in JOB.splitlines(True) if line.startswith(("model", "data", "opt", "train"))
    )
    for method in ("sft", "dpo", "reward-model"):
        Path(f"{method}.yaml").write_text(
            f"method: {method}\n" + pairs.replace("MODEL", str(vlm("qwen3_vl")))
        )
