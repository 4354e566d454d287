"""PPO and NLPO on two of RL4LMs' tasks: CommonGen, and sentiment against fluency."""

from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np

from comparisons.templates import REVIEWS
from comparisons.trial import evaluated, picked, reopened

METEOR = {"type": "meteor", "synonyms": False}  # so that WordNet is not needed
KL_COEFS = (0.0, 0.1, 0.5)


def commongen_rows(data, split):
    """Yield a row for each set of concepts. The files repeat a set for each of its references."""
    sources, targets = (
        (data / f"commongen/commongen.{split}.{side}.txt").read_text().splitlines()
        for side in ("src_alpha", "tgt")
    )
    references = defaultdict(list)
    for concepts, sentence in zip(sources, targets, strict=True):
        references[concepts].append(sentence)
    for concepts, sentences in references.items():
        yield {"prompt": f"generate a sentence with: {concepts}.", "references": sentences}


def best_of_eight(result, held_out):
    """Return the score of each row's best sample, and the share of the variance that lies between rows."""
    settings = {"data.test": held_out, "rewards": [METEOR], "evaluation": {"samples": 8, "temperature": 0.7}}
    by_row = defaultdict(list)
    for sample in reopened(result, "test", settings).evaluate("test").samples:
        by_row[sample["row"]].append(sample["reward"])
    table = np.array(list(by_row.values()))
    return {"meteor": table.max(1).mean(), "between prompts": 1 - table.var(1, ddof=1).mean() / table.var()}


def commongen(trial):
    """t5-small goes on from SFT by PPO, by NLPO, or by SFT with as many steps and twice the rows."""
    held_out = trial.write("held-out.jsonl", commongen_rows(trial.data, trial.split))
    names = ("meteor", "rougeL", "bleu", "cider")
    scoring = {"data.test": held_out, "metrics": [METEOR, *names[1:]], "evaluation.temperature": 0}

    def scored(result):
        return picked(evaluated(result, "test", scoring), *names, "completion_length")

    with trial.shared() as shared:
        common = {
            "data": {"train": shared.write("train.jsonl", commongen_rows(trial.data, "train"))},
            "sampling": {"max_new_tokens": 24},
        }
        sft = common | {
            "method": "sft",
            "model": {"name": "google-t5/t5-small"},
            "optimizer": {"lr": 5e-4, "warmup_steps": 5},
            "train": {"steps": 150, "batch_size": 32},
        }
        start = shared.train("sft", sft)
        found = {"SFT": shared.once(trial.split, lambda: scored(start))}
        found["its best of 8 samples"] = shared.once(
            f"{trial.split}-8", lambda: best_of_eight(start, held_out)
        )
    common |= {"model": {"name": str(start.export)}, "optimizer": {"lr": 2e-4, "schedule": "linear"}}
    ppo = common | {
        "method": "ppo",
        "rewards": [METEOR],
        "sampling": common["sampling"] | {"temperature": 0.7},
        "algorithm": {
            "kl_coef": 0.001,
            "gamma": 1.0,
            "gae_lambda": 1.0,
            "critic": "shared",
            "value_head_lr": 0.02,  # T5's last hidden states are small
            "epochs": 1,
            "minibatches": 2,
        },
        "train": {"steps": 30, "batch_size": 32},
    }
    arms = {
        "further SFT": common | {"method": "sft", "train": {"steps": 30, "batch_size": 64}},
        "PPO": ppo,
        "NLPO": ppo | {"method": "nlpo"},
    }
    return found | {
        name: trial.once(job["method"], lambda job=job: scored(trial.train(job["method"], job)))
        for name, job in arms.items()
    }


def kl_curve(trial):
    """Short forms of the templates `ppo` and `nlpo`, at several weights of the KL penalty."""
    settings = REVIEWS | {
        "metrics": ["kl", *REVIEWS["metrics"]],
        "sampling": {"max_new_tokens": 12, "min_new_tokens": 12},
        "algorithm.epochs": 1,
        "optimizer.lr": 1.5e-4,
        "train.steps": 12,
    }
    figures, found = ("reward", "perplexity", "kl"), {}
    for method, kl_coef in product(("ppo", "nlpo"), KL_COEFS):
        # The start is scored in one run of each method, and the others are scored only at their end.
        changes = {"algorithm.kl_coef": kl_coef} | ({"data.test": None} if kl_coef else {})
        result = trial.train(name := f"{method}-{kl_coef}", method, settings | changes)
        if kl_coef:
            after = trial.once(name, partial(evaluated, result, "test", {"data.test": REVIEWS["data.test"]}))
        else:
            before, after = (result.metrics["test"][when] for when in ("before", "after"))
            found[f"{method}, untrained"] = picked(before, *figures)
        found[f"{method}, kl_coef {kl_coef}"] = picked(after, *figures)
    return found
