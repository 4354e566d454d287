"""The jobs on which exactness is tried: the conformance jobs, and what those leave out."""

import shutil

from tests.support import agents, tiny, tiny_images
from trainer.testing import load
from trainer.testing.running import exact_settings

_JUDGED = (
    "rewards=[{type: classifier, model: models/classifier, label: GOOD},"
    " {type: python, function: 'moody.py:relative'}, {type: python, function: 'moody.py:awaited'}]"
)
CASES = {path.stem: (path.name, []) for path in sorted(tiny.JOBS.glob("*.yaml"))} | {
    "tools": ("random.yaml", []),
    "tools-ppo": ("tools-ppo.yaml", []),
    "tools-mixture": ("random.yaml", ["model.name=models/mixture", "model.router_aux_loss_coef=0.1"]),
    "rounds": ("rloo.yaml", ["sampling={lag: 2, round_tokens: 2, draft_tokens: 2}"]),
    "tools-rounds": ("random.yaml", ["sampling={lag: 2, round_tokens: 4}"]),
    "mixture": ("rloo.yaml", ["model.name=models/mixture"]),
    "reward-models": (
        "rloo.yaml",
        [_JUDGED, "metrics=[kl, {type: python, function: 'moody.py:relative', name: m}]"],
    ),
    "simple-engine": ("rloo.yaml", ["sampling={engine: simple, share_prefix: false}"]),
    "dropout": ("gec-sft.yaml", ["model.dropout=0.2"]),
    "stages": ("stages.yaml", []),
}
_FILES = {
    "moody.py": """\
import asyncio, random

def relative(completions, log_metric):
    log_metric("calls", len(completions))
    return [len(each) / (1 + max(map(len, completions))) + random.random() for each in completions]

async def awaited(completions):
    await asyncio.sleep(random.SystemRandom().random() / 500)
    return [random.random() for _ in completions]
""",
    "tools-ppo.yaml": """\
method: ppo
model: {name: models/random}
data: {train: letters.txt, val: letters.txt, chat: {template: chat.jinja}}
tools: [dice.py:roll]
environment: dice.py:Dice
sampling: {max_new_tokens: 20, max_turns: 3}
algorithm: {epochs: 1, minibatches: 2}
optimizer: {lr: 1e-3}
train: {threads: 1}
""",
    "stages.yaml": """\
extends: rloo.yaml
first: {extends: sft.yaml, train: {steps: 2, batch_size: 5, micro_batch_size: 1}}
""",
}


def write_project(folder, models):
    tiny_images.write_inputs(tiny.write_project(folder, models))
    shutil.copytree(agents.FILES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    agents.write_random_model(folder / "models/random")
    agents.write_random_model(folder / "models/mixture", "mixtral", num_local_experts=4)
    for name, text in _FILES.items():
        (folder / name).write_text(text)
    return folder


def job_of(project, case, precision="fp32", sharding="none"):
    """Return a case's job file and overrides, or None if its method cannot be sharded."""
    name, own = CASES[case]
    if sharding != "none" and not load(project / name).may_shard:
        return None
    own = [each.replace("models/", f"{project}/models/").replace("moody", f"{project}/moody") for each in own]
    return project / name, [*exact_settings(project / name, sharding), f"train.precision={precision}", *own]
