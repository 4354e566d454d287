"""G1 to G4: a GRPO step at the shapes of Qwen2.5, in rlk and in TRL. `speed.py` calls this.

`grpo.py rlk|trl|trl-vllm FOLDER` times one of them on the job in FOLDER, in a process of its own.
"""

import json
import os
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import median

import contenders
import torch
from floor import DEVICE, DTYPE

from trainer.gpu_test import timing, workloads
from trainer.runs.directory import RunDirectory

WARM_UP, TIMED_STEPS = 2, 3
PHASES = ("sample", "train", "update", "step")
HEADER = (
    f"| workload | TRL, s a step | ratio | {' | '.join(f'{each}, s (floor)' for each in PHASES)} "
    "| over the floor | decode step, ms | GiB: TRL, rlk |\n" + "|---" * 10 + "|"
)
VLLM_HEADER = "| workload | contender | GPUs | s a step | completion tokens a second |\n|---|---|---|---|---|"


def shrunk(workload):
    """The same job on a small model with short completions, to try the benchmark without a GPU."""
    lengths = {
        "max_new_tokens": workload.max_new_tokens // 32,
        "mean_new_tokens": workload.mean_new_tokens // 32,
    }
    shape = workloads.SMALL | {"tie_word_embeddings": workload.shape["tie_word_embeddings"]}
    return replace(workload, shape=shape, prompts=workload.prompts // 4, **lengths)


def row_of(name, folder, overrides, *, tiny):
    workload = shrunk(workloads.WORKLOADS[name]) if tiny else workloads.WORKLOADS[name]
    folder.mkdir()
    workload.write(folder, DEVICE)
    torch.cuda.empty_cache()
    (folder / "plan.json").write_text(json.dumps({"workload": asdict(workload), "overrides": overrides}))
    for contender in ("trl", "rlk"):
        contenders.python(__file__, contender, folder)
    theirs, ours = (json.loads((folder / f"{each}.json").read_text()) for each in ("trl", "rlk"))
    ratio = contenders.seconds_per_token(theirs) / (ours["step_seconds"] / ours["tokens"])
    cells = [
        name,
        f"{median(step['step_seconds'] for step in theirs):.2f}",
        f"{ratio:.2f}",
        *(f"{ours[f'{each}_seconds']:.2f} ({ours[f'{each}_floor']:.2f})" for each in PHASES),
        f"{ours['step_seconds'] / ours['step_floor']:.1f}",
        f"{1000 * ours['decode_step_seconds']:.2f}" if ours["decode_step_seconds"] else "",
        f"{theirs[-1]['peak_memory_gib']:.1f}, {ours['peak_memory_gib']:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def rows_with_vllm(name, folder, overrides, environment):
    """Time the job that `row_of` has written, with the vLLM and the TRL of a virtual `environment`."""
    found, steps = {}, WARM_UP + TIMED_STEPS
    os.environ |= {"RLK_VLLM": str(environment / "bin/vllm"), "PYTHONPATH": str(contenders.HERE.parent)}
    for lag in (0, 1) if torch.cuda.device_count() != 1 else ():  # the server needs a GPU of its own
        settings = [
            *overrides,
            f"sampling={{engine: vllm, lag: {lag}, vllm: {{servers: 1}}}}",
            f"train.steps={steps + 1}",
        ]
        flags = ["--out", folder / f"lag-{lag}", "--procs=1", *(f"--set={each}" for each in settings)]
        contenders.python("-m", "trainer.cli", "run", folder / "job.yaml", *flags)
        # The last step samples nothing ahead.
        found[f"rlk, lag {lag}", 2] = list(RunDirectory(folder / f"lag-{lag}").metrics)[WARM_UP:-1]
    if DEVICE.type == "cuda":  # TRL embeds the engine, on the trainer's own GPU
        contenders.python(__file__, "trl-vllm", folder, program=environment / "bin/python")
        found["TRL, colocated", 1] = json.loads((folder / "trl-vllm.json").read_text())
    return [
        f"| {name} | {contender} | {gpus * (DEVICE.type == 'cuda')} | "
        f"{median(step['step_seconds'] for step in own):.2f} | {1 / contenders.seconds_per_token(own):.0f} |"
        for (contender, gpus), own in found.items()
    ]


def time_rlk(folder, workload, overrides):
    method = timing.build(folder / "job.yaml", DEVICE, *overrides)
    figures = timing.time_steps(method, TIMED_STEPS)
    return figures | {
        "decode_step_seconds": timing.time_decode_step(method, method.job.sampling.max_sequences)
    }


def time_trl(folder, workload, overrides, *, use_vllm=False):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer
    from trl_peer import Stopwatch, fastest_settings

    stopwatch, sequences = Stopwatch(), workload.prompts * workload.group_size
    at_once = min(sequences, 16 if workload.max_new_tokens <= 512 and not workload.lora_rank else 4)

    def reward(completion_ids, **_):
        stopwatch.tokens += sum(map(len, completion_ids))
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    config = GRPOConfig(
        **fastest_settings(folder, WARM_UP + TIMED_STEPS, sequences, sequences // at_once, DTYPE),
        loss_type="grpo",
        beta=workloads.KL_COEF,
        num_generations=workload.group_size,
        max_completion_length=workload.max_new_tokens,
        disable_dropout=True,
        **{"use_vllm": True, "vllm_mode": "colocate"} if use_vllm else {},
    )
    adapters = workload.lora_rank and LoraConfig(r=workload.lora_rank, target_modules="all-linear")
    rows = Dataset.from_list(workload.rows())
    model = str(folder / "model")
    GRPOTrainer(model, reward, config, rows, peft_config=adapters, callbacks=[stopwatch]).train()
    return stopwatch.steps[WARM_UP:]


if __name__ == "__main__":
    contender, folder = sys.argv[1], Path(sys.argv[2])
    plan = json.loads((folder / "plan.json").read_text())
    measure = {"rlk": time_rlk, "trl": time_trl, "trl-vllm": partial(time_trl, use_vllm=True)}[contender]
    figures = measure(folder, workloads.GrpoWorkload(**plan["workload"]), plan["overrides"])
    (folder / f"{contender}.json").write_text(json.dumps(figures))
