"""Compare tiny runs with the same runs at another commit: `make same-bits COMMIT=main`.

The commit trains its own conformance jobs, and the variants of them below. This checkout then reruns each one
from its lock, and must give the same metrics, samples and weights, bit for bit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from tests.support.running import curve, rlk, train  # noqa: E402
from trainer import methods  # noqa: E402
from trainer.launch.rerun import launch_from  # noqa: E402
from trainer.runs.directory import RunDirectory  # noqa: E402
from trainer.runs.lock import Lock  # noqa: E402
from trainer.runs.reporting.compare import compare  # noqa: E402

BF16, FSDP = "train.precision=bf16", "train.sharding=fsdp"
MIXTURE = ["model.name=models/mixture", "model.router_aux_loss_coef=0.1"]
# RLOO's loss is 0 on-policy, so the reward and the KL guard it too.
STORED = ("loss", "grad_norm", "reward", "kl")
# What the conformance jobs leave out, as a job file of `tests/support/exact.py` and its overrides.
VARIANTS = {
    "tools": ("random.yaml", []),
    "tools-ppo": ("tools-ppo.yaml", []),
    "tools-experts": ("random.yaml", MIXTURE),
    "experts": ("rloo.yaml", MIXTURE),
    "top-p": ("rloo.yaml", ["sampling={top_p: 0.8, top_k: 6}"]),
    "stages": ("stages.yaml", []),
    "lora": ("rloo.yaml", ["model.lora.r=2", "model.gradient_checkpointing=true"]),
    "exact": ("rloo.yaml", ["train.exact=true"]),
    "bf16": ("rloo.yaml", ["model.name=models/llama", BF16]),
    "bf16-sft": ("sft.yaml", [BF16]),
    "bf16-tools": ("random.yaml", [BF16]),
    "fsdp": ("rloo.yaml", [FSDP]),
    "fsdp-bf16-ppo": ("ppo.yaml", [FSDP, BF16]),
}

# This runs in the other commit's tree, so it may use only what the tests have had since commit 19cd3aa.
_TRAIN_THERE = """
import json, os, sys
from pathlib import Path
from tests.support import exact, tiny
from tests.support.running import rlk, train

folder, (cases, variants, overrides, procs) = Path(sys.argv[1]), json.loads(sys.argv[2])
if not (folder / "project").exists():
    exact.write_project(folder / "project", tiny.write_models(folder / "models"))
os.chdir(folder / "project")
for case in cases or [*(job.stem for job in tiny.JOBS.glob("*.yaml")), *variants]:
    job, own = variants.get(case, (f"{case}.yaml", []))
    out, settings = folder / "there" / case, [*own, *overrides]
    if out.exists():
        continue
    ranks = max(procs, 2) if "train.sharding=fsdp" in settings else procs  # one rank shards nothing
    if ranks == 1:
        train(job, out, *settings)
    else:
        rlk("run", job, "--out", out, "--procs", ranks, *(f"--set={each}" for each in settings))
"""


def train_at(commit: str, folder: Path, cases: list[str], overrides: list[str], procs: int) -> list[Path]:
    tree = folder / "tree"
    tree.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
    command = [sys.executable, "-c", _TRAIN_THERE, folder, json.dumps([cases, VARIANTS, overrides, procs])]
    subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}, check=True)
    return sorted(run for run in (folder / "there").iterdir() if run.name in cases or not cases)


def difference(expected: RunDirectory, folder: Path) -> str | None:
    """Rerun a run in this checkout, and say where the two first differ."""
    lock = Lock.read(expected.lock).with_defaults(methods.SCHEMAS, expected.lock)
    found = RunDirectory(folder / "run")
    if lock.ranks == 1:
        train(launch_from(lock, expected.lock, folder / "files"), found.path)
    else:
        rlk("rerun", expected.lock, "--out", found.path)
    comparison = compare(lock, Lock.read(found.lock))
    if drift := comparison.first_rounding or comparison.drift:
        return str(drift)
    return None if list(found.train_samples) == list(expected.train_samples) else "the samples"


def store_curves(runs: list[Path], file: Path) -> None:
    lines = []
    for run in runs:
        steps = curve(RunDirectory(run), "train")
        columns = {
            name: [float(f"{step[name]:.7g}") for step in steps]
            for name in STORED
            if steps[0].get(name) is not None
        }
        lines.append(f"  {json.dumps(run.name)}: {json.dumps(columns)}")
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("cases", nargs="*", help="jobs of tests/conformance/jobs, or variants; default: all")
    parser.add_argument("--set", action="append", default=[], dest="overrides", help="a setting of each job")
    parser.add_argument("--procs", type=int, default=1)
    parser.add_argument(
        "--store", type=Path, help="write the commit's curves to this file, and compare nothing"
    )
    parser.add_argument(
        "--keep", type=Path, help="keep the commit's runs here, for a later call with the same settings"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.keep or Path(scratch)).absolute()
        runs = train_at(given.commit, folder, given.cases, given.overrides, given.procs)
        if given.store:
            return store_curves(runs, given.store)
        differing = 0
        for run in runs:
            where = difference(RunDirectory(run), Path(scratch, "here", run.name))
            print(f"{run.name}: {f'differs at {where}' if where else 'the same bits'}", flush=True)
            differing += where is not None
    sys.exit(f"{differing} of {len(runs)} jobs differ from {given.commit}" if differing else 0)


if __name__ == "__main__":
    main()
