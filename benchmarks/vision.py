"""Time a GRPO step on SmolVLM with 8 completions for each image, in rlk and in TRL.

    python benchmarks/vision.py [--steps 3] [--images 2] [--threads 1]

Both train the whole language model under a frozen tower, in fp32, on images of 256 pixels. No image recurs,
so nothing is gained by keeping features between steps. The first step is not timed. `--kl-coef 0.05` adds a
reference model, which TRL gives every image once more for each completion.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from PIL import Image

MODEL, GROUP, NEW_TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 16
SIDE = {"longest_edge": 256}
PROCESSOR = {"do_image_splitting": False, "size": SIDE, "max_image_size": SIDE, "image_seq_len": 16}
PROMPT = [{"role": "user", "content": "Describe this image."}]


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def write_images(folder, count):
    (folder / "images").mkdir()
    for number in range(count):
        noise = Image.frombytes("RGB", (8, 8), random.Random(number).randbytes(192))
        noise.resize((256, 256)).save(folder / "images" / f"{number}.png")


def time_rlk(folder, given):
    from trainer.testing import running

    rows = (json.dumps({"prompt": PROMPT, "image": each.name}) for each in (folder / "images").iterdir())
    (folder / "rows.jsonl").write_text("\n".join(rows))
    job = {
        "method": "grpo",
        "model": {"name": MODEL, "processor": PROCESSOR},
        "data": {"train": "rows.jsonl", "image_folder": "images"},
        "rewards": [{"type": "python", "function": f"{Path(__file__).resolve()}:reward"}],
        "sampling": {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS},
        "algorithm": {"k": GROUP, "kl_coef": given.kl_coef},
        "optimizer": {"lr": 1e-6},
        "train": {
            "steps": given.steps + 1,
            "batch_size": given.images,
            "precision": "fp32",
            "threads": given.threads,
        },
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    steps = list(running.train(folder / "job.yaml", folder / "run").metrics)
    assert {each["completion_length"] for each in steps} == {NEW_TOKENS}
    return steps


def time_trl(folder, given):
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import GRPOConfig, GRPOTrainer
    from trl_peer import Stopwatch, fastest_settings

    stopwatch, sequences = Stopwatch(), given.images * GROUP
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)

    def timed_reward(completion_ids, **_):
        stopwatch.on_sampled(completion_ids)
        return reward(completion_ids)

    config = GRPOConfig(
        **fastest_settings(folder / "trl", given.steps + 1, sequences, 1, torch.float32),
        loss_type="grpo",
        beta=given.kl_coef,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        disable_dropout=True,
    )
    rows = Dataset.from_list(
        [{"prompt": PROMPT, "image": Image.open(each)} for each in (folder / "images").iterdir()]
    )
    processor = AutoProcessor.from_pretrained(MODEL, **PROCESSOR)
    GRPOTrainer(model, timed_reward, config, rows, processing_class=processor, callbacks=[stopwatch]).train()
    assert {each["tokens"] for each in stopwatch.steps} == {sequences * NEW_TOKENS}
    return stopwatch.steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"steps": 3, "images": 2, "threads": 1, "kl-coef": 0.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--one", nargs=2, metavar=("CONTENDER", "FOLDER"), help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        torch.set_num_threads(given.threads)
        contender, folder = given.one[0], Path(given.one[1])
        steps = {"rlk": time_rlk, "TRL": time_trl}[contender](folder, given)
        (folder / f"{contender}.json").write_text(json.dumps(steps[1:]))
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        write_images(folder := Path(scratch), given.images * (given.steps + 1))
        seconds = {}
        for contender in ("TRL", "rlk"):
            subprocess.run(
                [sys.executable, *sys.argv, "--one", contender, scratch], check=True, stdout=sys.stderr
            )
            steps = json.loads((folder / f"{contender}.json").read_text())
            seconds[contender] = median(each["step_seconds"] for each in steps)
            sampling = median(each["sample_seconds"] for each in steps)
            print(f"{contender}: {seconds[contender]:.1f} s a step, of which {sampling:.1f} s go to sampling")
    print(f"rlk is {seconds['TRL'] / seconds['rlk']:.2f} times as fast")
