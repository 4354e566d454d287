"""The tutorials' files and commands, run from an empty folder with a tiny model in place of theirs."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from tests.support import tiny
from tests.support.running import load, rlk_here
from tests.support.tutorials import commands_of, with_a_tiny_model, write_files
from trainer.data import hub


def test_maths_and_then_a_verified_rerun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files("tutorials/laptop.md")
    with_a_tiny_model("job.yaml")
    job = Path("job.yaml").read_text().replace("steps: 10,", "steps: 3, precision: fp32, threads: 1,")
    Path("job.yaml").write_text(job.replace("max_new_tokens: 16", "max_new_tokens: 4"))
    said = []
    for program, *words in commands_of("tutorials/laptop.md"):
        if program == "rlk":
            said.append(rlk_here(*words, code=3 * ("runs/changed" in words)))
        else:
            subprocess.run([sys.executable if program == "python" else program, *words], check=True)
    assert "240 train rows, 60 val rows" in said[0].stdout and Path("report.html").is_file()
    assert "agree bit for bit" in said[-2].stdout
    assert "changed input: data.train" in said[-1].stderr and "differs: first at step 0" in said[-1].stdout


def test_both_sides_of_the_converted_trl_script_mean_the_same(tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "rewards", raising=False)
    write_files("guides/from-trl.md")
    rows = datasets.Dataset.from_list([{"question": "a b", "answer": "c #### d"}] * 2)
    given, config = {}, trl.GRPOConfig

    class Recorder:
        def __init__(self, model, **arguments):
            given.update(arguments, model=model)

        train = save_model = object.__repr__

    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    monkeypatch.setattr(hub, "load", lambda source: rows)
    monkeypatch.setattr(trl, "GRPOConfig", lambda **settings: config(**settings, use_cpu=True, bf16=False))
    monkeypatch.setattr(trl, "GRPOTrainer", Recorder, raising=False)
    runpy.run_path("train.py")
    monkeypatch.delitem(sys.modules, "rewards")
    job, theirs = load("job.yaml"), given["args"]
    assert (job.model.name, job.model.lora.r, job.model.lora.alpha) == (
        given["model"],
        given["peft_config"].r,
        given["peft_config"].lora_alpha,
    )
    assert (job.algorithm.k, job.algorithm.kl_coef, job.sampling.max_new_tokens) == (
        theirs.num_generations,
        theirs.beta,
        theirs.max_completion_length,
    )
    assert (job.optimizer.lr, job.optimizer.schedule, job.train.steps) == (
        theirs.learning_rate,
        theirs.lr_scheduler_type,
        theirs.max_steps,
    )
    assert job.train.batch_size * job.algorithm.k == 8 * theirs.generation_batch_size
    small = [f"model.name={tiny.save(tiny.model('llama'), Path('tiny'))}", "sampling.max_new_tokens=4"]
    small += ["train={steps: 1, batch_size: 1}", "optimizer.warmup_steps=0", "data.train=rows.jsonl"]
    rows.to_json("rows.jsonl")
    rlk_here("run", "job.yaml", *(f"--set={each}" for each in small))
    step = json.loads(Path("runs/job/metrics.jsonl").read_text().splitlines()[0])
    assert step["reward"] == pytest.approx(
        step["rewards/correct"] + theirs.reward_weights[1] * step["rewards/brief"]
    )
