"""The memory estimate beside the peaks of real runs: `python benchmarks/memory.py [KIND ...]`.

Each kind is up to three steps of GRPO with a reference, on random weights, so this needs no network.
The kinds with a cap leave every size to the planner, on a machine that claims to have only so much memory.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
import transformers

from trainer import api
from trainer.engine import hardware
from trainer.gpu_test.workloads import REWARD, bias_stop_token
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.testing import tiny
from trainer.text.memory.architecture import Architecture, ModelFiles
from trainer.text.memory.sizing import GIB, Sizing

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_SHARED = {"vocab_size": 32768, "num_hidden_layers": 12, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
_NARROW = _SHARED | {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 12}
_WIDE = _SHARED | {"hidden_size": 1280, "num_attention_heads": 20, "num_key_value_heads": 4}
MODELS = {
    "small": transformers.LlamaConfig(**_NARROW, intermediate_size=2048, tie_word_embeddings=True),
    "large": transformers.LlamaConfig(**_WIDE, intermediate_size=4096, tie_word_embeddings=False),
    "judge": transformers.LlamaConfig(**_NARROW, intermediate_size=2048, num_labels=1, pad_token_id=tiny.EOS),
}
JOB = """
method: rloo
model: {name: ./small}
data: {train: prompts.txt}
rewards: [{type: python, function: "reward.py:variety"}]
sampling: {min_new_tokens: 56, max_new_tokens: 56}
algorithm: {variant: grpo, k: 4, kl_coef: 0.04}
train: {steps: 2, batch_size: 3, micro_batch_size: 12, save_every_minutes: null}
"""
LORA = {"model.lora.r": 16}
ONE_STEP = LORA | {"train.steps": 1}  # the moments of adapters are too small to wait for
PLANNED = {"train.micro_batch_size": "auto"}
CAP = """
import psutil
memory = psutil.virtual_memory()._replace(total={})
psutil.virtual_memory = lambda: memory
"""
SHORT = {"sampling.min_new_tokens": 2, "sampling.max_new_tokens": 2, "algorithm.k": 2}


@dataclass(frozen=True)
class Kind:
    settings: dict = field(default_factory=dict)
    model: str = "small"
    ranks: int = 1
    prompt_tokens: int = 8
    cap_gib: float | None = None  # of all ranks together


KINDS = {
    "full": Kind({"train.steps": 3, "train.save_every": 2}),  # on a GPU, the third step runs beside a save
    "lora": Kind(LORA | {"train.batch_size": 1, "train.micro_batch_size": 4}, "large"),
    "checkpointing": Kind(
        ONE_STEP
        | SHORT
        | {"model.gradient_checkpointing": True, "train.batch_size": 4, "train.micro_batch_size": 5},
        prompt_tokens=124,
    ),
    "fsdp": Kind(
        SHORT | {"train.sharding": "fsdp", "train.batch_size": 2, "train.micro_batch_size": 2},
        ranks=2,
        prompt_tokens=60,
    ),
    "reward-model": Kind(
        ONE_STEP
        | SHORT
        | {"rewards": [{"type": "classifier", "model": "./judge"}]}
        | {"train.batch_size": 1, "train.micro_batch_size": 2},
        prompt_tokens=60,
    ),
    # These completions end after some eight tokens. The KV cache has room for the longest from the start.
    "decoding": Kind(
        ONE_STEP
        | {"sampling.min_new_tokens": 0, "sampling.max_new_tokens": 1528}
        | {"train.batch_size": 4, "train.micro_batch_size": 1}
    ),
    "capped-micro-batch": Kind(PLANNED | {"train.batch_size": 4}, cap_gib=5.5),
    "capped-checkpointing": Kind(
        PLANNED | ONE_STEP | SHORT | {"train.batch_size": 2}, prompt_tokens=1000, cap_gib=3.2
    ),
    "capped-cache": Kind(
        PLANNED
        | ONE_STEP
        | {"sampling.min_new_tokens": 0, "sampling.max_new_tokens": 1528, "train.batch_size": 8},
        cap_gib=4.5,
    ),
    "capped-sharding": Kind(
        PLANNED | SHORT | {"train.batch_size": 2}, "large", ranks=2, prompt_tokens=60, cap_gib=17
    ),
}


def write_model(name):
    if Path(name).exists():
        return
    torch.manual_seed(0)
    if name == "judge":
        model = transformers.AutoModelForSequenceClassification.from_config(MODELS[name])
    else:
        model = bias_stop_token(transformers.AutoModelForCausalLM.from_config(MODELS[name]).eval(), 8)
    tiny.save(model.to(torch.bfloat16), Path(name))


def watch(command, cap_gib):
    """Run a command, and return the most bytes that its processes held together, without mapped files."""
    Path("cap").mkdir(exist_ok=True)
    Path("cap/sitecustomize.py").write_text(CAP.format(int(cap_gib * GIB)) if cap_gib else "")
    path = os.pathsep.join(filter(None, [str(Path("cap").absolute()), os.environ.get("PYTHONPATH")]))
    process, most = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": path}), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            held = (each.memory_info() for each in (process, *process.children(recursive=True)))
            most = max(most, sum(each.rss - each.shared for each in held))
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(process.returncode)
    return most


def compare(name, kind):
    for model in (kind.model, *["judge"] * ("rewards" in kind.settings)):
        write_model(model)
    prompts = (f"{letter} " * (kind.prompt_tokens - 1) for letter in "abcdefgh")  # BOS is a token too
    Path("prompts.txt").write_text("\n".join(prompts))
    settings = kind.settings | {"model.name": f"./{kind.model}"}
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    rlk = [sys.executable, "-m", "trainer.cli"]
    host = watch(
        [*rlk, "run", "job.yaml", f"--out=runs/{name}", f"--procs={kind.ranks}", *flags], kind.cap_gib
    )
    # The second step is the first with the optimiser's moments, and no save has begun.
    run = RunDirectory(Path("runs", name))
    rank = list(run.metrics)[:2][-1]["peak_memory_gib"] * GIB

    job, model = (
        Lock.read(run.lock).pins().apply(api.load("job.yaml", settings)),
        Architecture.of(MODELS[kind.model].to_dict()),
    )
    itemsize = 2 if hardware.choose_precision(DEVICE) == "bf16" else 4
    longest, micro_batch = kind.prompt_tokens + job.sampling.max_new_tokens, job.train.micro_batch_size
    sizing = Sizing(
        job,
        model,
        longest,
        kind.ranks,
        DEVICE.type,
        itemsize,
        ranks_per_node=kind.ranks,
        files=ModelFiles.of(job),
    )
    pairs = ((sizing.need(micro_batch).peak, rank), (sizing.host(micro_batch), host))
    cells = (f"{ours / GIB:.2f} / {seen / GIB:.2f} = {ours / seen:.2f}" for ours, seen in pairs)
    if kind.cap_gib:
        name += f" at {kind.cap_gib} GiB: micro-batch {micro_batch}, cache {job.sampling.kv_cache_gib} GiB"
        name += ", checkpointing" * job.model.gradient_checkpointing + ", sharded" * sizing.is_sharded
    return f"| {name} | {model.weights / 1e6:.0f}M | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    names = parser.parse_args().kinds
    if unknown := set(names) - set(KINDS):
        parser.error(f"no kind is called {min(unknown)}")
    transformers.logging.disable_progress_bar()
    print("| kind | weights | a rank's GiB, estimated / measured | the host's GiB, estimated / measured |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("job.yaml").write_text(JOB)
        Path("reward.py").write_text(REWARD)
        for name in names:
            print(compare(name, KINDS[name]), flush=True)
            shutil.rmtree("runs")


if __name__ == "__main__":
    main()
