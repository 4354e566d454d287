"""Training through a real vLLM server, which `RLK_VLLM` names: `served.py learn`, or `served.py lag`.

`learn` trains the template `grpo` at lags 0 and 1, with LoRA and without, and kills the server and the
trainer once in each run. `lag` times one job at both lags. The trainer and the server have a thread each.
`served.py patches` needs no server: it gives the bytes in which a real model's updates travel in bf16.
"""

import argparse
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import fmean, median

import psutil
from workloads import SMOL

from trainer.runs.directory import RunDirectory
from trainer.testing.running import RLK, curve, said

HERE = Path(__file__).resolve().parent
# vLLM has no adapters for the template's GPT-2, so LoRA takes a Llama.
MODELS = {"whole": [], "LoRA": [f"model.name={SMOL}", "model.lora.r=8", "optimizer.lr=1e-3"]}
TIMED = [
    *MODELS["LoRA"],
    f"rewards=[{{type: python, function: '{HERE}/cheap_reward.py:variety'}}]",
    "data.val=null",
    "algorithm={kl_coef: 0.04, minibatches: 1, epochs: 2}",  # so that training takes as long as generation
    "train={steps: 10, batch_size: 4}",
]


def train(folder, settings, kills=()):
    """Run `grpo`. For each of the `kills`, SIGKILL the process with a word in its command, after a step."""
    flags = [f"--set={each}" for each in ("sampling.engine=vllm", "train.threads=1", *settings)]
    run, one_thread = RunDirectory(folder), os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*RLK, "run", "grpo", "--out", folder, *flags], env=one_thread) as process:
        for step, word in kills:
            while process.poll() is None and run.result().get("step", 0) < step:
                time.sleep(0.2)
            for child in reversed(psutil.Process(process.pid).children(recursive=True)):
                with suppress(psutil.Error):
                    if word in child.cmdline():
                        child.send_signal(signal.SIGKILL)
                        break
    assert process.returncode == 0
    return run


def learn(folder):
    def row(model, lag):
        settings = [*MODELS[model], f"sampling.lag={lag}", "train.save_every=4"]
        run = train(folder / f"{model}-{lag}", settings, kills=[(6, "serve"), (13, "trainer")])
        assert "resuming from checkpoint" in said(run) and "code -9" in (run.logs / "vllm-0.log").read_text()
        scores, steps = run.result()["metrics"]["val"], curve(run, "train")
        assert [each["step"] for each in steps] == list(range(1, len(steps) + 1))
        rewards = f"{scores['before']['reward']:.2f} | {scores['after']['reward']:.2f}"
        gap, capped = (fmean(each[name] for each in steps) for name in ("sampler_gap", "importance_capped"))
        return f"| {model} | {lag} | {rewards} | {gap:.3f} | {capped:.1%} |"

    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(lambda case: row(*case), product(MODELS, (0, 1))))
    print(
        "| weights | lag | before | after | sampler_gap | capped |\n|---|---|---|---|---|---|",
        *rows,
        sep="\n",
    )


def lag(folder, settings):
    seconds = []
    for each in (0, 1):
        steps = list(train(folder / str(each), [*TIMED, *settings, f"sampling.lag={each}"]).metrics)[2:-1]
        phases = {
            name: median(step[name] for step in steps) for name in steps[0] if name.endswith("_seconds")
        }
        print(f"lag {each}:", *(f"{name} {value:.2f}" for name, value in phases.items()), sep="  ")
        seconds.append(phases["step_seconds"])
    print(f"a lag of 1 gives {seconds[0] / seconds[1]:.2f} times the steps a second")


def patches(folder, settings):
    """Take steps of GRPO at the usual rate, and write each update's patches as a run does for its servers."""
    from trainer.testing.running import build
    from trainer.text.generation.vllm.patches import PatchTransport
    from trainer.text.generation.vllm.weights import ServedWeights

    job = [
        f"model.name={SMOL}",
        TIMED[3],
        "data.val=null",
        "sampling={min_new_tokens: 0, max_new_tokens: 16}",
        "algorithm.k=4",
    ]
    job += ["optimizer={lr: 1e-6, schedule: constant, warmup_steps: 0}", "train={steps: 4, batch_size: 2}"]
    method = build("grpo", *job, *settings, dtype="bf16")
    served = ServedWeights(method.policy, method.dataset.renderer.tokenizer, method.context.ranks)
    transport, known = PatchTransport(served, folder), set()
    whole = sum(each.stat().st_size for each in transport.send().model.glob("*.safetensors"))
    print(f"the whole model: {whole / 1e6:.1f} MB", "| step | MB | of the whole |", "|---|---|---|", sep="\n")
    for step in range(1, method.context.steps + 1):
        method.step(step)
        transport.send()
        new = set(transport.folder.glob("patch-*")) - known
        size, known = sum(each.stat().st_size for each in new), known | new
        print(f"| {step} | {size / 1e6:.1f} | {size / whole:.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["learn", "lag", "patches"])
    parser.add_argument("--set", action="append", default=[], help="a further setting for `lag` or `patches`")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if given.what == "learn":
            learn(Path(name))
        else:
            {"lag": lag, "patches": patches}[given.what](Path(name), given.set)
