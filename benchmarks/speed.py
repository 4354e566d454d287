"""rlk beside TRL, in alternating runs: `python benchmarks/speed.py --gsm8k train.jsonl [A B C SFT G1 ...]`.

A machine's speed drifts, so only the ratio within a round means anything. Each round goes to standard error
as it ends, and the table of docs/internals/benchmarks.md to standard output.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

import contenders
import floor
import grpo
import stand_ins
from workloads import LONG_TAILED, REAL_WORKLOADS, WORKLOADS

from trainer.engine import hardware
from trainer.gpu_test import timing, workloads
from trainer.runs import provenance

HEADER = (
    "| workload | method | TRL's best: sampler, micro-batches | TRL, s a step | rlk, s a step | ratio "
    "| rlk over the floor | GiB: TRL, in fp32, rlk |\n" + "|---" * 8 + "|"
)


def one_round(workload, rows, plan, warm_up, overrides):
    theirs = contenders.trl(plan)[warm_up:]
    rates = timing.peak_rates(floor.DEVICE, floor.DTYPE)
    # In rounds, the last steps begin nothing for later ones, and so are not timed.
    steps = len(plan.batches)
    ours = contenders.rlk(workload, rows, steps + workload.lag, *overrides)[warm_up:steps]
    if not workload.k:  # both train on the same rows in each step
        theirs = [their | {"tokens": our["tokens"]} for their, our in zip(theirs, ours, strict=True)]
    least = [
        floor.seconds(workload, batch, step["tokens"], rates)
        for batch, step in zip(plan.batches[warm_up:], ours, strict=True)
    ]
    return {
        "trl": median(step["step_seconds"] for step in theirs),
        "rlk": median(step["step_seconds"] for step in ours),
        # For each token, since completions that stop by themselves are not the same length in both.
        "ratio": contenders.seconds_per_token(theirs) / contenders.seconds_per_token(ours),
        "over_floor": median(step["step_seconds"] / each for step, each in zip(ours, least, strict=True)),
        "trl_gib": theirs[-1]["peak_memory_gib"],
        "rlk_gib": ours[-1]["peak_memory_gib"],
        "trl_sample_seconds": median(step["sample_seconds"] for step in theirs),
    } | {
        name: median(step[name] for step in ours) for name in ours[0] if name.endswith(("_seconds", "_steps"))
    }


def rows_of(name, workload, rows, rounds, arguments):
    """Return a workload's rows of the table: one for each variant, or one if it is supervised."""
    variants = [replace(workload, variant=each) for each in arguments.variants] if workload.k else [workload]
    warm_up, overrides = max(arguments.warm_up, workload.lag), arguments.overrides
    plan = contenders.plan_of(variants[0], rows, warm_up + workload.timed_steps)
    best = contenders.fastest_trl(plan, workload.trl_micro_batches)
    found = {each: [] for each in variants}
    for _ in range(rounds):
        for each, own in found.items():
            own.append(one_round(each, rows, replace(best, method=each.method), warm_up, overrides))
            figures = (f"{key} {value:.2f}" for key, value in own[-1].items())
            print(name, each.method, *figures, sep=", ", file=sys.stderr)
    return [row_of(name, replace(best, method=each.method), own) for each, own in found.items()]


def row_of(name, plan, found):
    each = {key: [one[key] for one in found] for key in found[0]}
    fp32 = max(each["trl_gib"])
    if floor.DTYPE.itemsize < 4:  # its optimiser's state is there from the second step on
        fp32 = contenders.trl(replace(plan, batches=plan.batches[:2], fp32_weights=True))[-1][
            "peak_memory_gib"
        ]
    cells = [
        name,
        plan.method,
        f"{plan.sampler if plan.k else 'none'}, {plan.micro_batches}",
        *(
            f"{median(each[key]):.2f} ({min(each[key]):.2f}-{max(each[key]):.2f})"
            for key in ("trl", "rlk", "ratio")
        ),
        f"{median(each['over_floor']):.1f}",
        f"{max(each['trl_gib']):.1f}, {fp32:.1f}, {max(each['rlk_gib']):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="those of workloads.py, or with --gpu G1 to G4")
    parser.add_argument("--variants", nargs="+", choices=("grpo", "rloo"), default=["grpo", "rloo"])
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training set, as JSON Lines, for all but A and B")
    parser.add_argument(
        "--offline", action="store_true", help="random models of the same shapes, and made-up rows"
    )
    parser.add_argument("--gpu", action="store_true", help="--offline, and do nothing without a GPU")
    parser.add_argument("--tiny", action="store_true", help="shrink G1 to G4, to try them on a CPU")
    parser.add_argument("--vllm", type=Path, help="a virtual environment with vLLM and TRL, for G1 to G4")
    parser.add_argument("--steps", type=int, help="the steps to time in a round but for G1 to G4")
    parser.add_argument("--warm-up", type=int, default=2, help="the steps before those that are timed")
    parser.add_argument("--rounds", type=int, help="3, or 1 with --gpu")
    parser.add_argument("--set", action="append", default=[], dest="overrides", help="a setting for rlk")
    arguments = parser.parse_args()
    offline = arguments.offline or arguments.gpu
    if arguments.gpu and floor.DEVICE.type != "cuda":
        return print("skipped: there is no GPU")
    rounds = arguments.rounds or (1 if arguments.gpu else 3)
    names = arguments.workloads or list(workloads.WORKLOADS if arguments.gpu else WORKLOADS)
    known = WORKLOADS | ({} if offline else REAL_WORKLOADS)
    small, large = ([name for name in names if name in each] for each in (known, workloads.WORKLOADS))
    if large and floor.DEVICE.type != "cuda" and not arguments.tiny:
        parser.error("G1 to G4 need a GPU, or --tiny")
    if unknown := set(names) - {*small, *large}:
        parser.error(f"no workload is called {min(unknown)}")
    if not (offline or arguments.gsm8k) and any(known[name].gsm8k for name in small):
        parser.error("C, R, SFT, DPO and RM need --gsm8k FILE, or --offline")
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    machine = ", ".join(map(str, hardware.describe(floor.DEVICE).values()))
    print(f"{machine}, {provenance.usable_cores()} cores, {floor.DTYPE}; {versions}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        print(*["", HEADER] * bool(small), sep="\n", flush=True)
        for name in small:
            workload = replace(known[name], timed_steps=arguments.steps or known[name].timed_steps)
            workload, rows = (
                stand_ins.of(workload, Path(folder))
                if offline or workload.model == LONG_TAILED
                else (workload, workload.rows(arguments.gsm8k))
            )
            found = rows_of(name, workload, rows, rounds, arguments)
            print(*found, sep="\n", flush=True)
        print(*["", grpo.HEADER] * bool(large), sep="\n", flush=True)
        for name in large:
            print(grpo.row_of(name, Path(folder, name), arguments.overrides, tiny=arguments.tiny), flush=True)
        print(*["", grpo.VLLM_HEADER] * bool(large and arguments.vllm), sep="\n", flush=True)
        for name in large if arguments.vllm else ():
            rows = grpo.rows_with_vllm(
                name, Path(folder, name), arguments.overrides, arguments.vllm.absolute()
            )
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
