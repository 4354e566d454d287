"""Each guide's opening job: planned at its real size, and trained for two steps with a tiny model."""

import json
from pathlib import Path

import pytest

from tests.support import agents, tiny_vision
from tests.support.running import curve, rlk_here
from tests.support.tutorials import commands_of, write_files
from tests.text.memory import large
from trainer.runs.directory import RunDirectory

pytestmark = pytest.mark.whole_runs

# For each guide, a metric that shows that the step did what the guide is about.
GUIDES = {
    "maths": "rewards/math_answer",
    "code": "rewards/code",
    "agent": "rewards/agent",
    "tools": "tools/call_frequency",
    "mixture": "sources/puzzles/reward",
    "preferences": "chosen_reward",
    "images": "rewards/numeric_answer",
    "large-model": "rewards/math_answer",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A tiny chat model with Qwen's template, and the configurations of large ones."""
    folder = agents.write_models(tmp_path_factory.mktemp("models"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        large.write_models()
    return folder


def opening_commands(guide):
    """Write the guide's files here, and return the arguments of its first `rlk check` and `rlk submit`."""
    write_files(page := f"guides/{guide}.md")
    check, submit = commands_of(page)[:2]
    assert (check[:2], submit[:2]) == (["rlk", "check"], ["rlk", "submit"])
    return check[2:], [word for word in submit[2:] if word != "--follow"]


@pytest.mark.parametrize(("guide", "metric"), GUIDES.items())
def test_the_job_trains(tmp_path, monkeypatch, models, guide, metric):
    monkeypatch.chdir(tmp_path)
    check, _ = opening_commands(guide)
    small = [f"model.name={models}/scripted", "requirements=[]", "train={steps: 2, batch_size: 2}"]
    if guide != "preferences":
        small += ["sampling.max_new_tokens=48", "algorithm.k=2"]
    if guide == "agent":
        small += ["data.max_prompt_tokens=256"]
    if guide == "mixture":
        small += ["train.batch_size=6", "data.mix.puzzles.train.size=20"]
    if guide == "images":
        Path("photos").mkdir()
        for number in (1, 2):
            tiny_vision.shape("red", number).save(f"photos/{number}.jpg")
        small += [
            f"model.name={tiny_vision.write('qwen2_5_vl', tmp_path / 'vl')}",
            "sampling.max_new_tokens=4",
        ]
    overrides = [f"--set={each}" for each in small]
    rlk_here("check", *check, *overrides)
    rlk_here("run", "job.yaml", *overrides, "--set=train={precision: fp32, threads: 1}")
    steps = curve(RunDirectory(Path("runs/job")), "train")
    assert [step["step"] for step in steps] == [1, 2] and all(step[metric] is not None for step in steps)


@pytest.mark.parametrize("guide", [each for each in GUIDES if each != "images"])
def test_the_job_fits_its_gpus_and_renders(tmp_path, monkeypatch, models, guide):
    monkeypatch.chdir(tmp_path)
    _, submit = opening_commands(guide)
    size = "32b" if guide == "large-model" else "8b"
    assert f"Qwen/Qwen3-{size.upper()}" in Path("job.yaml").read_text()
    local = f"--set=model.name={models}/{size}"
    found = json.loads(rlk_here("check", *submit, local, "--json").stdout)
    assert found["memory"]["fits"] and (found["plan"].get("sampling.engine") == "vllm") == (size == "32b")
    assert "kind: PyTorchJob" in rlk_here("render", *submit, local).stdout
