"""The check of `rlk gpu-test` that each way of sending weights gives a real vLLM server the trainer's."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch

from trainer.errors import RlkError
from trainer.gpu_test import workloads
from trainer.runs.directory import RunDirectory
from trainer.text.memory.servers import missing_program

# A rate at which a server that missed an update would fail its proof, and a sample's gap would show it.
_SETTINGS = ("train={steps: 3}", "optimizer={lr: 3e-4, schedule: constant}")
_MOST_GAP = 0.1


def check_transfer(device: torch.device, folder: Path) -> dict[str, Any]:
    """Train a few steps through vLLM with each transport that the machine allows, and return their figures.

    Each is asked for by name, so that none can fall back to another.
    """
    if program := missing_program():
        return {"skipped": f"there is no command '{program}'"}
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    cases = {"patches, colocated": "{weights: patches, colocate: true}"}
    if gpus > 1:
        cases["nccl, colocated"] = "{weights: nccl, colocate: true, gpus: 1}"
        cases["nccl, apart"] = "{weights: nccl, colocate: false, servers: 1, gpus: 1}"
    folder = Path(tempfile.mkdtemp(dir=folder))
    shape, new_tokens = (workloads.SMALL, 32) if gpus else (workloads.TINY, 4)
    workload = workloads.GrpoWorkload(shape, 8, new_tokens, 16, group_size=4, prompt_tokens=(3, 18))
    job = workload.write(folder, device)
    return {name: _train(job, folder / str(n), settings) for n, (name, settings) in enumerate(cases.items())}


def _train(job: Path, out: Path, servers: str) -> dict[str, float]:
    settings = [f"--set={each}" for each in (*_SETTINGS, f"sampling={{engine: vllm, vllm: {servers}}}")]
    command = [sys.executable, "-m", "trainer.cli", "run", str(job), f"--out={out}", *settings]
    variables = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RlkError(f"with sampling.vllm={servers}, rlk run failed: {done.stderr.strip()[-600:]}")
    steps = [each for each in RunDirectory(out).metrics if each["split"] == "train"]
    if (gap := max(each["sampler_gap"] for each in steps)) > _MOST_GAP:
        raise RlkError(
            f"with sampling.vllm={servers}, the sampler is {gap:.2g} a token away from the trainer"
        )
    return {"sampler_gap": gap, "sync_seconds": median(each["sample/sync_seconds"] for each in steps[1:])}
