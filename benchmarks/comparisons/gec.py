"""Search-guided REINFORCE for grammar correction (DRL-GEC) beside supervised training."""

from comparisons.trial import HELD_OUT, picked, reopened
from trainer import api
from trainer.runs.directory import RunDirectory

FIGURES = ("precision", "recall", "f0.5", "gleu")
KEEP_BIAS = 3.0  # in logits


def template(trial):
    """An episode has about two states, so the control takes as many steps with twice the sentences."""
    test = {"data.test": [{"clean": str(HELD_OUT / "sentences.txt"), "copies": 5}]}
    changes = {"train.best": {"metric": "f0.5"}}
    job, result = api.load("gec", changes), trial.train("run", "gec", changes | test)
    settings = test | {
        "model.name": RunDirectory(result.folder).stages(job)[0].export,
        "algorithm.head_lr": job.algorithm.head_lr,
        "optimizer": job.optimizer.model_dump(),
        "train": {
            "steps": job.train.steps,
            "batch_size": 2 * job.train.batch_size,
            "eval_every": job.train.eval_every,
            "best": job.train.best.model_dump(),
        },
    }
    found = {
        "trained": result.metrics["test"]["after"],
        "more supervised steps": trial.train("control", "gec-sft", settings).metrics["test"]["after"],
        "the first stage": result.metrics["test"]["before"],
    }
    return {name: picked(metrics, *FIGURES) for name, metrics in found.items()}


def learners_text(trial):
    """Write ErAConD as an M2 file for each split: a tenth of its dialogues for val, and a fifth for test."""
    texts = [file.read_text("utf-8").strip() for file in sorted((trial.data / "eracond").rglob("*.m2"))]
    turns = ["val", "test", "test", *["train"] * 7]
    return {
        split: trial.write(
            f"{split}.m2", "".join(f"{text}\n\n" for n, text in enumerate(texts) if turns[n % 10] == split)
        )
        for split in set(turns)
    }


def pretrained(shared, corpus):
    """Train a tagger on rule-made errors in the training references, with labels for the real errors too."""
    from trainer.methods.gec.alignment import vocabulary_for

    train = api.load("gec-sft", {"data.train": corpus}).data.read("train").sentences
    clean = shared.write("clean.txt", "".join(" ".join(each.references[0]) + "\n" for each in train))
    settings = {"data": {"train": [{"clean": clean, "copies": 2}], "val": None}, "train.epochs": 1}
    made_up = api.load("gec-sft", settings).data.read("train").sentences
    labels = vocabulary_for([*train, *made_up], 150).labels
    file = shared.write("labels.txt", "".join(f"{label}\n" for label in labels))
    return shared.train("pretrained", "gec-sft", settings | {"model.labels": file})


def drl_gec(trial):
    """As in DRL-GEC, RL and supervised training are two ways to go on from training on made-up errors."""
    files = learners_text(trial)

    def scored(result, keep_bias=0):
        corrector = reopened(result, "test", {"data.test": files[trial.split]})
        corrector.tagger.model.classifier.bias.data[0] += keep_bias  # the first label is $KEEP
        return picked(corrector.evaluate("test").metrics, "m2_precision", "m2_recall", "m2_f0.5", "gleu")

    with trial.shared() as shared:
        start = pretrained(shared, files["train"])
        found = {"the start": shared.once(trial.split, lambda: scored(start))}

    def arm(name, method, algorithm, batch_size, keep_bias=0):
        job = {
            "method": method,
            "model": {"name": str(start.export), "freeze_embeddings": True},
            "data": {"train": files["train"], "filter": {"solvable": True}},
            "evaluation": {"rounds": 3},
            "algorithm": algorithm | {"head_lr": 1e-3},
            "optimizer": {"lr": 5e-5, "schedule": "linear"},
            "train": {"steps": 50, "batch_size": batch_size},
        }
        return trial.once(f"{name}-{keep_bias}", lambda: scored(trial.train(name, job), keep_bias))

    return found | {
        "RL with DRL-GEC's search": arm("rl", "gec", {"actions": "search", "search_keep": True}, 16),
        "the same, but it may not keep": arm("no-keep", "gec", {"actions": "search"}, 16),
        "RL with the closest edits": arm("closest", "gec", {"actions": "closest"}, 16),
        "supervised": arm("supervised", "gec-sft", {}, 32),  # an episode has about two states
        # GECToR's own way to trade recall for precision needs no training.
        "supervised, with a bias to keep": arm("supervised", "gec-sft", {}, 32, KEEP_BIAS),
    }
