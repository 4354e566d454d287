"""Seconds per RLOO step of rlk and of TRL, in alternating runs: `python benchmarks/speed.py [A B]`.

A machine's speed drifts, so only the ratio within a round means anything.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
from workloads import CLASSIFIER, KL_COEF, LEARNING_RATE, WORKLOADS

from trainer.runs import provenance
from trainer.runs.directory import RunDirectory
from trainer.spec import yaml_io
from trainer.supervisor.torchrun import KEEP_MEMORY

HERE = Path(__file__).resolve().parent
WARM_UP = 2


def peak_gib(command, folder):
    """Run a command, and return the most memory that one of its processes held."""
    with (folder / "output.txt").open("w+") as output:
        process = psutil.Popen(command, env=os.environ | KEEP_MEMORY, stdout=output, stderr=output)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, *(p.memory_info().rss for p in (process, *process.children(recursive=True))))
            time.sleep(0.25)
        if process.returncode:
            output.seek(0)
            sys.exit(output.read())
    return peak / 2**30


def time_rlk(name, steps, folder):
    workload = WORKLOADS[name]
    (folder / "prompts.json").write_text(json.dumps(workload.prompts()))
    classifier = {"type": "classifier", "model": CLASSIFIER, "label": "POSITIVE"}
    cheap = {"type": "python", "function": f"{HERE}/cheap_reward.py:variety"}
    job = {
        "method": "rloo",
        "model": {"name": workload.model},
        "data": {"train": "prompts.json"},
        "rewards": [classifier if workload.classifier_reward else cheap],
        "sampling": {"max_new_tokens": workload.new_tokens, "min_new_tokens": workload.new_tokens},
        "algorithm": {"k": workload.k, "kl_coef": KL_COEF},
        "optimizer": {"lr": LEARNING_RATE},
        "train": {"steps": steps, "batch_size": workload.prompts_per_step},
    }
    (folder / "job.yaml").write_text(yaml_io.dump(job))
    command = ["-m", "trainer.cli", "run", folder / "job.yaml", "--out", folder / "run", "--procs", "1"]
    memory = peak_gib([sys.executable, *command], folder)
    return [record["step_seconds"] for record in RunDirectory(folder / "run").metrics], memory


def time_trl(name, steps, folder):
    memory = peak_gib([sys.executable, HERE / "trl_peer.py", name, str(steps), folder], folder)
    return json.loads((folder / "seconds.json").read_text()), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help=f"timed steps, after {WARM_UP} that are not")
    arguments = parser.parse_args()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{provenance.usable_cores()} cores of {provenance.processor()}; {versions}\n")
    print("| workload | round | TRL s/step (GiB) | rlk s/step (GiB) | ratio |\n|---|---|---|---|---|")
    for name in arguments.workloads:
        for number in range(1, arguments.rounds + 1):
            medians, cells = [], []
            for measure in (time_trl, time_rlk):
                with tempfile.TemporaryDirectory() as folder:
                    seconds, memory = measure(name, WARM_UP + arguments.steps, Path(folder))
                medians.append(statistics.median(seconds[WARM_UP:]))
                cells.append(f"{medians[-1]:.2f} ({memory:.1f})")
            print(f"| {name} | {number} | {' | '.join(cells)} | {medians[0] / medians[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
