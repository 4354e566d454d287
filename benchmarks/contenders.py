"""Run rlk or TRL on a workload, each in a process of its own, and return a record of each step."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from itertools import cycle
from pathlib import Path
from statistics import median

from floor import DTYPE
from trl_plan import SAMPLERS, Plan
from workloads import KL_COEF, LEARNING_RATE

from trainer.engine.randomness import batch_rows
from trainer.runs.directory import RunDirectory
from trainer.spec import yaml_io
from trainer.supervisor.torchrun import KEEP_MEMORY

HERE = Path(__file__).resolve().parent
DTYPE_NAME = str(DTYPE).removeprefix("torch.")


class Failed(SystemExit):
    """A contender's process failed. Unless it is caught, the benchmark ends with that one's output."""


def batches_of(workload, rows, steps, seed=0):
    """The rows of each step, as rlk draws them."""
    drawn = (batch_rows(seed, step, workload.batch_size, len(rows)) for step in range(1, steps + 1))
    return [[rows[number] for number in numbers] for numbers in drawn]


def job_of(workload, steps):
    job = {
        "method": "rloo" if workload.k else workload.method,
        "model": {"name": workload.model},
        "data": {"train": "rows.jsonl"},
        "optimizer": {"lr": LEARNING_RATE},
        "train": {"steps": steps, "batch_size": workload.batch_size},
    }
    if workload.k:
        classifier = {"type": "classifier", "model": workload.classifier, "label": "POSITIVE"}
        cheap = {"type": "python", "function": f"{HERE}/cheap_reward.py:variety"}
        job["rewards"] = [classifier if workload.classifier else cheap]
        job["sampling"] = {"max_new_tokens": workload.new_tokens, "min_new_tokens": workload.min_new_tokens}
        job["sampling"] |= {"lag": workload.lag, "round_tokens": workload.round_tokens}
        job["algorithm"] = {"variant": workload.variant, "k": workload.k, "kl_coef": KL_COEF}
    return job


def rlk(workload, rows, steps, *overrides, procs=1):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "job.yaml").write_text(yaml_io.dump(job_of(workload, steps)))
        settings = [word for each in overrides for word in ("--set", each)]
        python(
            "-m",
            "trainer.cli",
            "run",
            folder / "job.yaml",
            "--out",
            folder / "run",
            "--procs",
            procs,
            *settings,
        )
        return list(RunDirectory(folder / "run").metrics)


def plan_of(workload, rows, steps):
    """What TRL is to do so that its work is that of `job_of`."""
    return Plan(
        workload.method,
        workload.model,
        batches_of(workload, rows, steps),
        DTYPE_NAME,
        LEARNING_RATE,
        k=workload.k,
        kl_coef=KL_COEF,
        new_tokens=workload.new_tokens,
        fixed_length=bool(workload.min_new_tokens),
        classifier=workload.classifier,
    )


def trl(plan, program=sys.executable):
    with tempfile.TemporaryDirectory() as name:
        Path(name, "plan.json").write_text(json.dumps(asdict(plan)))
        python(HERE / "trl_peer.py", name, program=program)
        return json.loads(Path(name, "steps.json").read_text())


def fastest_trl(plan, micro_batches):
    """Return the plan with TRL's fastest sampler, and the fastest of some numbers of micro-batches.

    A probe is one step after one of warm-up. The sampler decides only the time until the rewards, and the
    micro-batches only the rest, so each probe tries one of each. If one fails, as for lack of memory, its
    sampler is tried again with the smallest micro-batches.
    """
    sampling, training = {}, {}
    for sampler, count in zip(cycle(SAMPLERS), sorted(micro_batches)):
        for tried in dict.fromkeys((count, max(micro_batches))):
            probe = replace(plan, batches=plan.batches[:2], sampler=sampler, micro_batches=tried)
            try:
                step = trl(probe)[-1]
            except Failed as error:
                print(f"probe of {sampler}, {tried} micro-batches: {error.code[-300:]}", file=sys.stderr)
                continue
            sample, rest = step["sample_seconds"], step["step_seconds"] - step["sample_seconds"]
            print(f"probe: {sampler} {sample:.2f} s, {tried} micro-batches {rest:.2f} s", file=sys.stderr)
            tokens = step["tokens"] or 1  # completions that stop by themselves differ between probes
            sampling[sampler], training[tried] = sample / tokens, rest / tokens
            break
    if not training:
        raise Failed("TRL failed in every probe")
    return replace(
        plan, sampler=min(sampling, key=sampling.get), micro_batches=min(training, key=training.get)
    )


def seconds_per_token(steps):
    return median(step["step_seconds"] / step["tokens"] for step in steps)


def python(*arguments, program=sys.executable):
    command = list(map(str, [program, *arguments]))
    done = subprocess.run(command, env=os.environ | KEEP_MEMORY, capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
