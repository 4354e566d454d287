"""Train templates on three seeds that none was tuned on, beside a control with the same budget.

    python benchmarks/evidence.py [TEMPLATE ...] [--out DIR]

Each seed trains on one thread, and as many run side by side as there are cores. Repeating the command goes
on where it stopped. Steps are chosen on a template's `val`; text is then scored on `held_out/`.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from trainer import api
from trainer.runs.directory import RunDirectory
from trainer.runs.provenance import usable_cores
from trainer.runs.records import to_lines
from trainer.spec import loading, yaml_io

SEEDS = (101, 102, 103)
# The results on those seeds have shaped these templates, so they take others.
OTHER_SEEDS = dict.fromkeys(("diffusion", "gec", "gec-weak"), (201, 202, 203))
FIRST_STAGES = ("flow", "gec-sft")  # reported with the templates that start from them
HELD_OUT = Path(__file__).resolve().parent / "held_out"
FLUENCY = {"type": "perplexity", "of": "completions"}
REVIEWS = {
    "data.val": None,
    "data.test": HELD_OUT / "reviews.txt",
    "train.eval_every": None,
    "metrics": [FLUENCY],
}
# `gec-weak` is the template `gec` from a first stage too short to make any edit.
WEAK_TAGGER = {
    "first.train.epochs": None,
    "first.train.steps": 10,
    "algorithm.head_lr": 1e-3,
    "optimizer": {"lr": 1e-4, "schedule": "constant"},
    "train.steps": 90,
    "train.eval_every": 30,
}


def train(job, seed, folder, settings):
    depths = range(len(api.load(job, settings).stages()))
    each = {
        "first." * depth + key: value
        for depth in depths
        for key, value in (("seed", seed), ("train.threads", 1))
    }
    return api.run(api.load(job, settings | each), folder, procs=1)


def reopened(result, splits, **settings):
    """Return a run's export in this process, with other settings."""
    import torch

    from trainer import inference
    from trainer.launch.trained import Trained

    torch.set_num_threads(1)
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    job = Trained.find(result.folder, overrides, split=splits[0]).job
    return inference.open_export(job, RunDirectory(result.folder), splits)


def picked(metrics, *names):
    return {name: metrics[name] for name in names if metrics.get(name) is not None}


def against_its_start(template, seed, folder):
    """For a template with no control of its own: its headline figures on `val`, before and after."""
    found = train(template, seed, folder / "run", {}).metrics["val"]
    names = ("reward", "positive", "accuracy", "gleu", "perplexity", "loss")
    return {"trained": picked(found["after"], *names), "its start": picked(found["before"], *names)}


def sentiment(template, seed, folder):
    result = train(template, seed, folder / "run", REVIEWS)
    before, after = (
        picked(result.metrics["test"][when], "reward", "perplexity") for when in ("before", "after")
    )
    steps = [record for record in RunDirectory(result.folder).metrics if record["split"] == "train"]
    if "explained_variance" in steps[-1]:
        after["explained_variance"] = fmean(
            record["explained_variance"] for record in steps[len(steps) // 2 :]
        )
    return {"trained": after, "untrained": before}


def ilql(template, seed, folder):
    """The control is the same model, steps and optimiser, fine-tuned on the rows with the highest reward."""
    settings, split = ({}, "val") if template == "ilql" else (REVIEWS, "test")
    job = api.load(template, settings)
    rows = job.read_split("train")
    best = max(row["reward"] for row in rows)
    (folder / "good.jsonl").write_text(to_lines(row for row in rows if row["reward"] == best))
    control = {
        key: job.to_dict()[key] for key in ("model", "rewards", "metrics", "sampling", "optimizer", "train")
    }
    control |= {"method": "sft", "evaluation": {"top_k": job.evaluation.top_k}}
    control["data"] = {"train": "good.jsonl", split: "prompts.jsonl"}
    # SFT scores its loss on held-out rows too, so each needs some completion.
    prompts = ({"prompt": row["prompt"], "completion": "a"} for row in job.read_split(split))
    (folder / "prompts.jsonl").write_text(to_lines(prompts))
    (folder / "control.yaml").write_text(yaml_io.dump(control))
    guided = train(template, seed, folder / "run", settings).metrics[split]["after"]
    imitating = train(folder / "control.yaml", seed, folder / "control", {}).metrics[split]["after"]
    names = ("optimality", "reward", "perplexity")
    return {"trained": picked(guided, *names), "SFT on the best rows": picked(imitating, *names)}


def gec(name, seed, folder):
    """An episode has about two states, so the control takes as many steps with twice the sentences."""
    test = {"data.test": [{"clean": str(HELD_OUT / "sentences.txt"), "copies": 5}]}
    changes = {"train.best": {"metric": "f0.5"}} | (WEAK_TAGGER if name == "gec-weak" else {})
    job, result = api.load("gec", changes), train("gec", seed, folder / "run", changes | test)
    first = RunDirectory(result.folder).stages(job)[0]
    settings = test | {
        "model.name": first.export,
        "algorithm.head_lr": job.algorithm.head_lr,
        "optimizer": job.optimizer.model_dump(),
        "train": {
            "steps": job.train.steps,
            "batch_size": 2 * job.train.batch_size,
            "eval_every": job.train.eval_every,
            "best": job.train.best.model_dump(),
        },
    }
    control = train("gec-sft", seed, folder / "control", settings).metrics["test"]
    found = {"trained": result.metrics["test"]["after"], "more supervised steps": control["after"]}
    found["the first stage"] = result.metrics["test"]["before"]
    return {name: picked(metrics, "f0.5", "gleu", "precision", "recall") for name, metrics in found.items()}


def trajectory(template, seed, folder):
    """The controls draw an action from the same model: from all actions, or from the likely ones."""
    result = train(template, seed, folder / "run", {"train.eval_every": None})
    found = {"trained": picked(result.metrics["val"]["after"], "return")}
    for name, cdf in (("plain sampling", None), ("sampling of likely actions", 0.6)):
        task = reopened(
            result, ["val"], planning={"horizon": 1, "beam_width": 1, "n_expand": 1, "cdf_act": cdf}
        )
        found[name] = picked(task.evaluate("val").metrics, "return")
    return found


def schedule_rewards(task, job, purpose, count):
    """Return a function that gives the rewards of the same images under any fixed noise levels."""
    from trainer.methods.diffusion import maths
    from trainer.methods.diffusion.denoiser import Fixed
    from trainer.methods.diffusion.rewards import Starts

    rows, noise = task.rows["train"], task.denoiser.noise([(job.seed, purpose, n) for n in range(count)])
    starts = Starts([rows[n % len(rows)] for n in range(count)], noise, task.denoiser)
    shift, gamma = job.algorithm.quality_shift, job.algorithm.gamma
    return lambda levels: [
        maths.discounted(quality + shift, len(levels), gamma)
        for quality in task.qualities(starts, Fixed([levels] * count))
    ]


def best_fixed_schedule(task, job):
    """Search steps and shifts, and then each noise level, on as many images as the policy trained on."""
    from scipy.optimize import minimize

    from trainer.methods.diffusion.settings import FixedSchedule

    rewards = schedule_rewards(task, job, "control", count := 100)

    def levels_of(inner):
        return [*sorted(map(float, inner.clip(1e-3, 1 - 1e-3)), reverse=True), 0.0]

    grid = [
        FixedSchedule(steps=n, shift=s).levels() for n, s in product(range(5, 13), (0.5, 0.7, 1.0, 1.4, 2.0))
    ]
    tries = job.train.steps * job.train.batch_size * job.algorithm.k // count - len(grid)
    start = max(grid, key=lambda levels: fmean(rewards(levels)))[:-1]
    found = minimize(
        lambda inner: -fmean(rewards(levels_of(inner))),
        start,
        method="Nelder-Mead",
        options={"maxfev": tries},
    )
    return levels_of(found.x)


def gain_in_hindsight(task, job, sigmas):
    """Stretch a schedule to other numbers of steps, and see what choosing each image's best would add."""
    rewards, knots = schedule_rewards(task, job, "hindsight", 200), np.linspace(0, 1, len(sigmas) + 1)
    stretched = (np.interp(np.arange(1, n + 1) / n, knots, [1, *sigmas]).tolist() for n in range(5, 14))
    table = np.array([rewards(levels) for levels in stretched])
    return table.max(0).mean() - table.mean(1).max()


def diffusion(template, seed, folder):
    result = train(template, seed, folder / "run", {"train.eval_every": None, "first.train.eval_every": None})
    job, task = api.load(template, {"seed": seed}), reopened(result, ["train"])
    sigmas = best_fixed_schedule(task, job)
    found = reopened(result, ["val"], evaluation={"fixed": {"sigmas": sigmas}}).evaluate("val").metrics
    fixed = {"reward": found["fixed_reward"], "quality": found["fixed_quality"], "steps": len(sigmas)}
    flow = RunDirectory(result.folder).stages(job)[0].result()["metrics"]["val"]
    return {
        "trained": picked(found, "reward", "quality", "steps"),
        "its start": picked(result.metrics["val"]["before"], "reward", "quality", "steps"),
        "the best fixed schedule": fixed | {"gain in hindsight": gain_in_hindsight(task, job, sigmas)},
        "the first stage": {f"loss {when}": flow[when]["loss"] for when in ("before", "after")},
    }


def vision(template, seed, folder):
    """The control is the same job on the same rows, whose images have been shuffled among them."""
    rows = list(map(json.loads, Path(api.load(template).data.train).read_text().splitlines()))
    images = np.random.default_rng(seed).permutation([row["image"] for row in rows]).tolist()
    shuffled = folder / "shuffled.jsonl"
    shuffled.write_text(to_lines(row | {"image": each} for row, each in zip(rows, images, strict=True)))
    found = train(template, seed, folder / "run", {}).metrics["val"]
    control = train(template, seed, folder / "control", {"data.train": shuffled}).metrics["val"]
    return {
        "trained": picked(found["after"], "reward"),
        "its start": picked(found["before"], "reward"),
        "trained on shuffled images": picked(control["after"], "reward"),
    }


EXPERIMENTS = dict.fromkeys(("rloo", "grpo", "ppo", "nlpo", "a2c", "trpo"), sentiment)
EXPERIMENTS |= {
    "ilql": ilql,
    "ilql-sentiment": ilql,
    "gec": gec,
    "gec-weak": gec,
    "trajectory": trajectory,
    "diffusion": diffusion,
    "vision": vision,
}


def measured(template, seed, out):
    folder = out / template / str(seed)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "figures.json").exists():
        with (folder / "log").open("a") as log:
            command = [sys.executable, __file__, template, f"--out={out}", f"--only-seed={seed}"]
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                sys.exit(f"{template} failed on seed {seed}; see {log.name}")
    return json.loads((folder / "figures.json").read_text())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    every = sorted({*loading.templates(), *EXPERIMENTS} - set(FIRST_STAGES))
    parser.add_argument("templates", nargs="*", default=every)
    parser.add_argument("--out", type=Path, default=Path("runs/evidence"))
    parser.add_argument(
        "--only-seed", type=int, help="train this one seed here, to try a change to a template"
    )
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    if (seed := arguments.only_seed) is not None:
        for template in arguments.templates:
            (folder := out / template / str(seed)).mkdir(parents=True, exist_ok=True)
            figures = json.dumps(EXPERIMENTS.get(template, against_its_start)(template, seed, folder))
            (folder / "figures.json").write_text(figures)
            print(figures)
        return
    print("| template | model | mean ± standard deviation over the seeds |\n|---|---|---|")
    with ThreadPoolExecutor(usable_cores()) as pool:
        pending = {
            name: [pool.submit(measured, name, seed, out) for seed in OTHER_SEEDS.get(name, SEEDS)]
            for name in arguments.templates
        }
        for template, futures in pending.items():
            seeds = [future.result() for future in futures]
            for model, figures in seeds[0].items():
                columns = {name: [each[model][name] for each in seeds] for name in figures}
                cells = (
                    f"{name} {fmean(values):.4g} ± {stdev(values):.2g}" for name, values in columns.items()
                )
                print(f"| {template} | {model} | {', '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
