"""ILQL beside SFT on the best rows, with the same model, steps and optimiser."""

from comparisons import relay
from comparisons.templates import REVIEWS
from comparisons.trial import evaluated, picked
from trainer import api

FIGURES = ("optimality", "reward", "perplexity")


def sft_on(rows, trial, job, split):
    """Fine-tune the model of an ILQL job on some rows, and decode its prompts as that job does."""
    same = ("model", "rewards", "metrics", "sampling", "optimizer", "train")
    control = {key: job.to_dict()[key] for key in same}
    control |= {"method": "sft", "evaluation": {"top_k": job.evaluation.top_k}}
    # SFT scores its loss on held-out rows too, so each needs some completion.
    prompts = ({"prompt": row["prompt"], "completion": "a"} for row in job.read_split(split))
    control["data"] = {"train": trial.write("good.jsonl", rows), split: trial.write("prompts.jsonl", prompts)}
    return trial.train("control", control)


def template(name, trial):
    """A template, among whose rows are some with the highest reward that there is."""
    settings, split = ({}, "val") if name == "ilql" else (REVIEWS, "test")
    job = api.load(name, settings)
    rows = job.read_split("train")
    best = max(row["reward"] for row in rows)
    control = sft_on([row for row in rows if row["reward"] == best], trial, job, split)
    return {
        "trained": picked(trial.train("run", name, settings).metrics[split]["after"], *FIGURES),
        "SFT on the best rows": picked(control.metrics[split]["after"], *FIGURES),
    }


def stitching(trial):
    """A smaller model than the template's, on logs whose best behaviour must be pieced together."""
    rows = sorted(relay.logged_rows(), key=lambda row: -row["reward"])
    settings = {
        "data.train": trial.write("walks.jsonl", rows),
        "data.val": trial.write("starts.txt", "".join(f"{node}\n" for node in relay.NODES) * 10),
        "metrics": [{"type": "python", "function": f"{relay.__file__}:optimality"}],
        "algorithm": {"target_rate": 0.5, "target_every": 1},
        "model.config": {"n_layer": 2, "n_embd": 96, "n_head": 4},
        "optimizer.lr": 1.5e-3,
        "train": {"steps": 1500, "batch_size": 50, "eval_every": None},
    }
    found = trial.train("run", "ilql", settings).metrics["val"]["after"]
    control = sft_on(rows[: len(rows) // 10], trial, api.load("ilql", settings), "val")
    greedy = evaluated(control, "val", {"evaluation": {"temperature": 0, "top_k": None}})
    return {
        "trained": picked(found, "optimality"),
        "SFT on the best tenth": picked(control.metrics["val"]["after"], "optimality"),
        "the same, decoded greedily": picked(greedy, "optimality"),
        "imitation of all rows": {"optimality": found["optimality@beta=0"]},
        "the best row": {"optimality": rows[0]["reward"]},
    }
