"""Train on three seeds that nothing was tuned on, beside a control with the same budget.

    python benchmarks/evidence.py [NAME ...] [--data DIR] [--out DIR]

A name is a paper's claim or a template, and without any all are run. Each seed trains on one thread, and as
many run side by side as there are cores. Repeating the command goes on where it stopped.
docs/internals/evidence.md says what `--data` must hold.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

from comparisons import diffusion, gec, ilql, rl4lms, templates, trajectory
from comparisons.trial import Trial

from trainer.runs.provenance import usable_cores
from trainer.spec import loading

SEEDS = (101, 102, 103)
# The results on those seeds have shaped these templates, so they take others.
OTHER_SEEDS = dict.fromkeys(("diffusion", "gec"), (201, 202, 203))
FIRST_STAGES = ("flow", "gec-sft")  # reported with the templates that start from them

CLAIMS = {
    "tpdm": diffusion.tpdm,
    "drl-gec": gec.drl_gec,
    "commongen": rl4lms.commongen,
    "kl-curve": rl4lms.kl_curve,
    "mixed-logs": trajectory.mixed_logs,
    "stitching": ilql.stitching,
}
DATA_SETS = {"drl-gec": "eracond", "commongen": "commongen", "mixed-logs": "pendulum-d3rlpy"}
TEMPLATES = (
    {
        name: partial(templates.against_its_start, name)
        for name in loading.templates()
        if name not in FIRST_STAGES
    }
    | {name: partial(templates.sentiment, name) for name in ("rloo", "grpo", "ppo", "nlpo", "a2c", "trpo")}
    | {name: partial(ilql.template, name) for name in ("ilql", "ilql-sentiment")}
    | {"gec": gec.template, "trajectory": trajectory.template, "diffusion": diffusion.template}
    | {"vision": templates.vision}
)
COMPARISONS = CLAIMS | TEMPLATES


def trial_of(name, seed, arguments):
    (folder := arguments.out.absolute() / name / str(seed)).mkdir(parents=True, exist_ok=True)
    return Trial(seed, folder, arguments.data and arguments.data.absolute())


def measured(name, seed, arguments):
    """Return one seed's figures, from a process of its own unless an earlier start has left them."""
    folder = trial_of(name, seed, arguments).folder
    if not (folder / "figures.json").exists():
        command = [sys.executable, __file__, name, f"--out={arguments.out}", f"--only-seed={seed}"]
        with (folder / "log").open("a") as log:
            data = [f"--data={arguments.data}"] if arguments.data else []
            if subprocess.run([*command, *data], stdout=log, stderr=log).returncode:
                sys.exit(f"{name} failed on seed {seed}; see {log.name}")
    return json.loads((folder / "figures.json").read_text())


def print_table(arguments):
    print("| comparison | arm | mean ± standard deviation over the seeds |\n|---|---|---|")
    with ThreadPoolExecutor(usable_cores()) as pool:
        pending = {
            name: [pool.submit(measured, name, seed, arguments) for seed in OTHER_SEEDS.get(name, SEEDS)]
            for name in arguments.names
        }
        for name, futures in pending.items():
            seeds = [future.result() for future in futures]
            for arm, figures in seeds[0].items():
                columns = {figure: [each[arm][figure] for each in seeds] for figure in figures}
                cells = (
                    f"{key} {fmean(values):.4g} ± {stdev(values):.2g}" for key, values in columns.items()
                )
                print(f"| {name} | {arm} | {', '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(COMPARISONS), help=", ".join(COMPARISONS))
    parser.add_argument("--data", type=Path, help="the folder with the public data sets")
    parser.add_argument("--out", type=Path, default=Path("runs/evidence"))
    parser.add_argument("--only-seed", type=int, help="train this one seed here; tune on those below 100")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in COMPARISONS:
            parser.error(f"there is no comparison {name!r}; choose from {', '.join(COMPARISONS)}")
        if name in DATA_SETS and not (arguments.data and (arguments.data / DATA_SETS[name]).is_dir()):
            parser.error(f"{name} needs --data to name a folder that holds {DATA_SETS[name]}/")
    if arguments.only_seed is None:
        return print_table(arguments)
    for name in arguments.names:
        trial = trial_of(name, arguments.only_seed, arguments)
        print(json.dumps(trial.once("figures", partial(COMPARISONS[name], trial))))


if __name__ == "__main__":
    main()
