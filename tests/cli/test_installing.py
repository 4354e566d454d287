"""rlk outside its checkout: the wheel, completion, the schema and the Python API."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support import tiny
from tests.support.running import load, rlk, rlk_here, train
from trainer import api, assets
from trainer.spec import loading, yaml_io

pytestmark = pytest.mark.whole_runs


def test_the_wheel_runs_and_renders_a_template_by_itself(project, tmp_path):
    pip, target = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "installed"
    (wheel,) = WheelBuilder(str(assets.ROOT)).build(directory=str(tmp_path), versions=["standard"])
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", target, wheel], check=True)

    def installed(*arguments):
        command = [sys.executable, target / "bin/rlk", *arguments]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": str(target)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    Path("rloo.yaml").unlink()
    assert "kind: PyTorchJob" in installed("render", "rloo", "--gpus=8")
    small = ["model.name=models/gpt2", "rewards.0={model: models/classifier, label: GOOD}", "data.val=null"]
    small += ["train={steps: 1, batch_size: 2, precision: fp32, threads: 1}"]
    assert "finished 1 steps" in installed("run", "rloo", *(f"--set={each}" for each in small))
    assert Path(
        json.loads(Path("runs/rloo/run.lock.json").read_text())["origin"]["sources"]["data.train"]
    ).is_relative_to(target.resolve())
    assert installed("report", "rloo") == "wrote report.html\n"
    assert "next: rlk data imdb-ppo.yaml" in installed("init", "imdb-ppo")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("rlk rer", ["rerun"]), ("rlk run gec", ["gec", "gec-sft", "gec-sft.yaml", "gec.yaml"])],
)
def test_the_shell_completes_commands_templates_and_job_files(project, typed, offered):
    asked = {"_RLK_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert rlk(env=os.environ | asked).stdout.split() == offered


def test_the_schema_takes_every_shipped_job_and_refuses_mistakes():
    schema = json.loads(rlk_here("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for file in [*assets.JOBS.rglob("*.yaml"), *tiny.JOBS.glob("*.yaml")]:
        validator.validate(yaml_io.read(file).value)
    for name in loading.templates():
        validator.validate(load(name).to_dict())
    for wrong in (
        {"method": "rlo"},
        {"extends": "rloo", "algorithm": {"k": 1}},
        {"method": "sft", "first": {"method": "ppo", "sed": 1}},
    ):
        assert not validator.is_valid(wrong)


def test_the_api_loads_and_runs_as_the_command_does(project):
    job = api.load("rloo.yaml", {"train.steps": 2, "notes": "no", "data.val": Path("prompts.txt")})
    assert (job.notes, job.data.val) == ("no", str(project / "prompts.txt"))
    result, expected = api.run(job, "run"), train("rloo.yaml", "expected", "train.steps=2").result()
    assert (result.status, result.weights_sha256) == ("succeeded", expected["weights_sha256"])
    assert (result.export / "config.json").is_file() and result.metrics["val"]["after"]["reward"] > 0
    with pytest.raises(api.InputError, match="did you mean 'steps'"):
        api.load("rloo", {"train.step": 2})
