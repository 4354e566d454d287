"""rlk beside itself: `python benchmarks/scaling.py [growth sharing saving sharding]`.

The base is distilgpt2 with 2 prompts of 64 tokens, k = 4 and 24 new tokens. Its shapes are used with random
weights, so this needs no network.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import contenders
import floor
import stand_ins
import torch
from transformers import AutoModelForCausalLM
from workloads import GPT2, SMOL, Workload

from trainer.engine import randomness
from trainer.sdk import RAW, Group, MicroBatch, Prompt, trajectories_of
from trainer.text.models.language_model import Execution, LanguageModel

BASE = Workload(GPT2, 2, prompt_tokens=64, k=4, new_tokens=24)
STEPS, WARM_UP = 5, 2
_GPT2_WEIGHTS = 81_912_576


def measure(workload, folder, *overrides, copies=1, steps=STEPS, procs=1):
    workload, rows = stand_ins.of(workload, folder)
    return contenders.rlk(workload, rows * copies, steps, *overrides, procs=procs)


def seconds(records):
    return median(record["step_seconds"] for record in records[WARM_UP:])


def growth(folder):
    """The work is the tokens of a step, with each prompt counted once."""
    yield "ten times the | work of a step | time of a step | peak memory"
    base = measure(BASE, folder)
    for name, workload, options in (
        ("rows", BASE, {"copies": 10}),
        ("steps", BASE, {"steps": 10 * STEPS}),
        ("k", replace(BASE, k=40), {}),
        ("prompt length", replace(BASE, prompt_tokens=640), {}),
    ):
        found = measure(workload, folder, **options)
        work = [each.prompt_tokens + each.k * each.new_tokens for each in (workload, BASE)]
        memory = found[-1]["peak_memory_gib"] / base[-1]["peak_memory_gib"]
        yield f"{name} | {work[0] / work[1]:.1f}x | {seconds(found) / seconds(base):.1f}x | {memory:.2f}x"


def sharing(folder):
    """Where sharing has least to gain: a prompt of next to nothing, before long or many completions.

    The two paths take turns in one process, since they differ by less than a machine drifts.
    """
    yield "model, k, new tokens | s, plain | plain over shared"
    for name, k, new_tokens in ((GPT2, 2, 512), (GPT2, 32, 32), (SMOL, 8, 128)):
        saved = stand_ins.of(Workload(name, 1), folder)[0].model
        master = AutoModelForCausalLM.from_pretrained(saved).to(floor.DEVICE)
        models = [LanguageModel(master, Execution(floor.DTYPE, shares)) for shares in (False, True)]
        rounds = [[learn(model, k, new_tokens) for model in models] for _ in range(3)]
        least, middle, most = sorted(plain / shared for plain, shared in rounds)
        case, plain = f"{name.partition('/')[2]}, {k}, {new_tokens}", median(each[0] for each in rounds)
        yield f"{case} | {plain:.1f} | {middle:.2f} ({least:.2f}-{most:.2f})"


def learn(model, k, new_tokens):
    groups = [Group(Prompt([5, 6]), randomness.generator(0).integers(1, 1000, (k, new_tokens)).tolist())]
    start, batch = time.perf_counter(), MicroBatch(trajectories_of(groups), RAW, floor.DEVICE)
    loss = batch.logprobs(model).full.sum()
    loss.backward()
    loss.item()  # waits for a GPU
    return time.perf_counter() - start


def saving(folder):
    yield "s for a copy of the state | stall of a save | step beside a save | other steps"
    records = measure(BASE, folder, "train.save_every=8", steps=33)[9:]
    state, copies = torch.ones(3 * _GPT2_WEIGHTS, device=floor.DEVICE), []
    target = state.to("cpu", copy=True)  # its pages are mapped, as those of a rank's heap are
    for _ in range(3):
        start = time.perf_counter()
        target.copy_(state)
        copies.append(time.perf_counter() - start)
    beside = [record for record in records if "save_seconds" in record]
    stall, slowed = (median(record[name] for record in beside) for name in ("save_seconds", "step_seconds"))
    yield f"{median(copies):.2f} | {stall:.2f} | {slowed:.2f} | {seconds(records):.2f}"


def sharding(folder):
    """SmolLM2's shapes, since distilgpt2 is half embeddings, which stay gathered."""
    procs = torch.cuda.device_count() if floor.DEVICE.type == "cuda" else 4
    yield f"sharding on {procs} ranks | peak GiB of a rank | s a step"
    workload = Workload(SMOL, procs, prompt_tokens=8, k=2, new_tokens=8)
    for each in ("none", "fsdp"):
        found = measure(workload, folder, f"train.sharding={each}", steps=3, procs=procs)
        yield f"{each} | {found[-1]['peak_memory_gib']:.1f} | {seconds(found):.1f}"


def main():
    tables = {each.__name__: each for each in (growth, sharing, saving, sharding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    names = parser.parse_args().tables
    if unknown := set(names) - set(tables):
        parser.error(f"no table is called {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            for number, line in enumerate(tables[name](Path(folder))):
                rule = "\n|" + "---|" * (line.count("|") + 1)
                print(f"| {line} |" if number else f"\n| {line} |{rule}", flush=True)


if __name__ == "__main__":
    main()
