"""The servers that rlk starts: on this machine, and as the chart renders them."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
import transformers
import yaml

from tests.support.running import RLK, curve, load, rlk, rlk_here, said, wait_until
from trainer.assets import CHART
from trainer.gpu_test.transfer import check_transfer
from trainer.runs.directory import RunDirectory
from trainer.testing import assert_same_bits
from trainer.text.generation.vllm.command import serve_command

VLLM, LAG = "--set=sampling.engine=vllm", "--set=sampling.lag=1"


def family(process, word):
    """Return those of a process's descendants that have this word in their command."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            found += [child] * (word in child.cmdline())
        except psutil.Error:
            continue
    return found


@pytest.mark.long
def test_three_sharded_ranks_and_two_servers_outlive_a_kill_of_each_kind(
    project, monkeypatch, stand_in_command
):
    monkeypatch.setenv("RLK_VLLM", stand_in_command)
    settings = ["sampling={lag: 1, vllm: {servers: 2}}", "train={steps: 30, save_every: 1, sharding: fsdp}"]
    command = ["run", "rloo.yaml", "--procs=3", VLLM, *(f"--set={each}" for each in settings)]
    rlk(*command, "--out=calm")
    run = RunDirectory(Path("stormy"))
    with subprocess.Popen([*RLK, *command, "--out=stormy"], stdout=subprocess.DEVNULL) as process:
        for step, word in ((3, "serve"), (12, "trainer")):
            wait_until(lambda step=step: run.result().get("step", 0) >= step)
            servers = family(process, "serve")
            os.kill(family(process, word)[-1].pid, signal.SIGKILL)
    assert process.returncode == 0 and len(servers) == 2 and not any(each.is_running() for each in servers)
    assert "resuming from checkpoint" in said(run) and curve(run, "train")[-1]["sampler_gap"] > 1e-4
    assert sum(log.read_text().count("exited with the code -9") for log in run.logs.glob("vllm-*")) == 1
    assert_same_bits(run, RunDirectory(Path("calm")))


@pytest.mark.long
def test_a_missing_command_and_a_server_that_cannot_start_are_named(project):
    missing = rlk("run", "rloo.yaml", VLLM, code=2, env=os.environ | {"RLK_VLLM": "no-such-vllm"})
    assert "there is no command 'no-such-vllm'" in missing.stderr and not Path("runs").exists()
    broken = "sh -c 'echo ValueError: this model is not supported; exit 1'"
    failed = rlk("run", "rloo.yaml", VLLM, code=1, env=os.environ | {"RLK_VLLM": broken})
    assert "has failed to start 3 times. ValueError: this model is not supported" in failed.stderr


@pytest.mark.long
def test_the_gpu_tests_check_trains_through_a_colocated_server_or_says_that_there_is_none(
    project, monkeypatch, stand_in_command
):
    monkeypatch.setenv("RLK_VLLM", "no-such-vllm")
    assert "no-such-vllm" in check_transfer(torch.device("cpu"), project)["skipped"]
    monkeypatch.setenv("RLK_VLLM", stand_in_command)
    assert check_transfer(torch.device("cpu"), project)["patches, colocated"]["sampler_gap"] < 1e-4


def pod_of(*flags):
    rendered = rlk_here("render", "grpo", VLLM, "--backend=job", *flags).stdout
    (job,) = (each for each in yaml.safe_load_all(rendered) if each and each["kind"] == "Job")
    return job["spec"]["template"]["spec"]


def gpus_of(container):
    return container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)


def test_the_servers_are_sidecars_with_no_port_on_the_gpus_that_the_trainer_gives_up(project):
    pod = pod_of(
        "--gpus=16",
        "--set=sampling.vllm={gpus: 2, colocate: false}",
        "--set=cluster.secrets={HF_TOKEN: {name: hub}}",
    )
    (trainer,), servers = pod["containers"], pod["initContainers"]
    variables = {each["name"]: each.get("value") for each in trainer["env"]}
    assert [gpus_of(each) for each in (trainer, *servers)] == [4, 2, 2] and variables[
        "PET_NPROC_PER_NODE"
    ] == "4"
    assert variables["RLK_VLLM_SOCKETS"].split(",") == [each["command"][-1] for each in servers]
    for each in servers:
        assert (each["image"], each["restartPolicy"]) == ("vllm/vllm-openai:v0.36.0", "Always")
        assert each["command"][2] == (CHART / "vllm_keeper.py").read_text() and "$" not in each["command"][2]
        assert "ports" not in each and "HF_TOKEN" not in str(each["env"])
        assert each["securityContext"] == trainer["securityContext"]
    assert variables["RLK_VLLM_GPUS"] == "2" and (CHART / "../../images/dependencies.py").read_text().count(
        "0.36.0"
    )
    colocated = pod_of("--gpus=8")
    assert "initContainers" not in colocated and gpus_of(colocated["containers"][0]) == 8
    assert "initContainers" not in pod_of("--gpus=8", "--set=sampling.url=http://vllm:8000")
    assert "leaves none to train on" in rlk_here("render", "grpo", VLLM, LAG, "--gpus=1", code=2).stderr
    assert "on each of 4 GPUs" in rlk_here("check", "rloo.yaml", VLLM, LAG, "--gpus=8").stdout


@pytest.mark.parametrize(
    ("config", "settings", "is_invariant", "is_multimodal"),
    [
        ("Qwen3Config", [], True, False),
        ("Qwen3Config", ["sampling.vllm.batch_invariant=false"], False, False),
        ("Qwen3Config", ["train.deterministic=false"], False, False),
        ("Qwen3NextConfig", [], False, False),
        ("Qwen3_5Config", [], False, True),
        ("Gemma3Config", ["model.tokenizer=team/tokenizer"], True, True),
    ],
)
def test_a_server_is_asked_only_for_what_it_can_do_with_the_model(
    project, config, settings, is_invariant, is_multimodal
):
    job, model = load("rloo.yaml", "sampling.engine=vllm", *settings), getattr(transformers, config)()
    command = serve_command(job, model, torch.device("cuda"), torch.bfloat16, 64, adapts=False)
    assert ("VLLM_BATCH_INVARIANT" in command["environment"]) == is_invariant
    assert ("--language-model-only" in command["arguments"]) == is_multimodal
    assert not any("tokenizer" in each for each in command["arguments"]), "the server is offline"
