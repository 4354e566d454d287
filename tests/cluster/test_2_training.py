"""Training in real pods, on every back end."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import agents, example, tutorials, vllm_stand_in
from tests.support.running import curve, rlk_here, said, wait_until
from trainer.runs.directory import RunDirectory

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

TWO_PODS = ["--gpus=0", "--nodes=2"]


def calm_run(kubeflow, job):
    """The fetched directory of an undisturbed run, which whichever worker comes first trains."""
    folder = kubeflow.state / "calm"
    with FileLock(kubeflow.state / "calm.lock"):
        if not folder.exists():
            paste = kubeflow.rlk("submit", job, *TWO_PODS, "--name=calm").stdout.splitlines()[-1]
            wait_until(lambda: kubeflow.run("calm").result(), pause=0.2)
            followed = subprocess.run(paste.split(), env=kubeflow.env, capture_output=True, text=True)
            steps = [line.split()[1] for line in followed.stdout.splitlines() if line.startswith("step ")]
            assert steps == [f"{step}/40" for step in range(1, 41)], followed.stderr
            kubeflow.rlk("wait", "calm")
            kubeflow.rlk("fetch", "calm", folder)
    return RunDirectory(folder)


def evict(node):
    return lambda backend: backend.evict(backend.pod_of_node("stormy", node))


def kill_the_leader(backend):
    backend.kubectl("delete", "pod", backend.pod_of_node("stormy", 0), "--force", "--grace-period=0")


@pytest.mark.parametrize(
    ("backend", "disturbances"),
    [("pytorchjob", [evict(1), kill_the_leader]), ("job", [evict(0)]), ("trainjob", [kill_the_leader])],
    ids=["pytorchjob", "job", "trainjob"],
    indirect=["backend"],
)
def test_two_pods_train_and_no_disturbance_changes_the_weights(backend, disturbances, kubeflow, job):
    slow, run = backend.data / "stormy.slow", backend.run("stormy")
    slow.touch()
    paste = backend.rlk("submit", job, *TWO_PODS, "--name=stormy").stdout.splitlines()[-1]
    follower = backend.start("logs", "stormy", "-f")
    for starts, disturb in enumerate(disturbances, 1):
        wait_until(
            lambda n=starts: run.result().get("step") and "\nstep " in "".join(said(run).split("rloo: ")[n:]),
            seconds=300,
            pause=0.2,
        )
        if starts == 1:
            status = wait_until(lambda: (found := backend.status("stormy"))["step"] and found, pause=0.2)
            assert (status["status"], status["steps"]) == ("running", 40)
            assert status["latest"]["reward"] > 0 and status["seconds_left"] > 0
        disturb(backend)
    slow.unlink()
    backend.rlk("wait", "stormy")
    lines = follower.communicate(timeout=60)[0].splitlines()
    assert lines[-1] == "finished 40 steps"
    assert any(line.startswith("step 1/40") for line in lines)
    assert len([line for line in lines if line.startswith("step 40/40")]) == 1
    pasted = subprocess.run(paste.split(), env=backend.env, capture_output=True, text=True)
    assert "finished 40 steps" in pasted.stdout, pasted.stderr
    assert said(run).count("resuming from checkpoint") == len(disturbances)

    backend.rlk("fetch", "stormy", "stormy")
    AutoModelForCausalLM.from_pretrained("stormy/export")
    AutoTokenizer.from_pretrained("stormy/export")
    stormy, calm = RunDirectory(Path("stormy")), calm_run(kubeflow, job)
    assert json.loads(stormy.lock.read_text())["job"]["sampling"]["engine"] == "paged"
    assert backend.status("stormy")["weights_sha256"] == calm.result()["weights_sha256"]
    assert curve(stormy) == curve(calm)


# A TrainJob runs the same Job as the back end `job`, whose own objects test_3_pods.py cancels and resumes.
@pytest.mark.parametrize("backend", ["pytorchjob", "trainjob"], indirect=True)
def test_a_cancelled_run_is_stopped_and_resumes_on_8_gpus(backend, job):
    slow, run = backend.data / "paused.slow", backend.run("paused")
    slow.touch()
    backend.rlk("submit", job, "--gpus=0", "--name=paused")
    wait_until(lambda: run.result().get("step"), pause=0.2)
    backend.rlk("cancel", "paused")
    assert backend.pods("paused") == []
    stopped = json.loads(backend.rlk("wait", "paused", "--json", code=143).stdout)
    assert (stopped["status"], stopped["step"]) == ("stopped", run.result()["checkpoint"])
    assert "seed: 0 -> 1" in backend.rlk("resume", "paused", "--set=seed=1", code=2).stderr

    slow.unlink()
    backend.rlk(
        "resume",
        "paused",
        "--gpus=8",
        "--set=cluster.procs_per_node=1",
        "--set=cluster.memory=1Gi",
        "--set=train.steps=42",
        "--wait",
    )
    (pod,) = backend.pods("paused")
    assert pod["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"] == "8"
    assert [record["step"] for record in curve(run, "train")] == list(range(1, 43))
    assert len([name for name in backend.objects("paused") if name.startswith("ConfigMap")]) == 1


@pytest.mark.parametrize("backend", ["pytorchjob"], indirect=True)
def test_an_exact_run_ends_on_another_number_of_nodes_with_the_same_bits(backend, job):
    slow, run = backend.data / "exact.slow", backend.run("exact")
    settings = "train={exact: true, steps: 6, batch_size: 5, micro_batch_size: 2}"
    slow.touch()
    backend.rlk("submit", job, *TWO_PODS, "--name=exact", f"--set={settings}")
    wait_until(lambda: run.result().get("step"), seconds=300, pause=0.2)
    backend.rlk("cancel", "exact")
    slow.unlink()
    resumed = backend.rlk("resume", "exact", "--nodes=1", "--wait")
    assert "from 2 to 1; the run is exact, so on the same kind of device its result stays" in resumed.stderr
    backend.rlk("fetch", "exact", "exact")
    environments = json.loads(Path("exact/run.lock.json").read_text())["stages"][0]["environments"]
    assert [each["nodes"] for each in environments.values()] == [2, 1]
    verdict = rlk_here("rerun", "exact", "--verify").stdout
    assert "match: 6 steps agree bit for bit" in verdict and "nodes: 2 from step 0, 1 from step" in verdict


@pytest.mark.parametrize("backend", ["pytorchjob", "trainjob"], indirect=True)
def test_a_reward_that_raises_fails_once_frees_every_pod_and_is_quoted(backend, job):
    Path("paced.py").write_text(
        "import os\n"
        "def reward(completions, **_):\n"
        "    if os.environ['RANK'] == '1':\n"
        "        raise KeyError('no such answer')\n"
        "    return [0] * len(completions)\n"
    )
    volume = backend.add_volume("broken-data", "ReadWriteMany")  # the run makes a claim of its own
    failed = backend.rlk(
        "submit", job, *TWO_PODS, "--name=broken", "--set=cluster.volume.claim=null", "--wait", code=1
    )
    cause = "rank 1: KeyError: 'no such answer' (paced.py:4 in reward)"
    assert cause in failed.stdout
    wait_until(lambda: backend.live_pods("broken") == [], pause=0.5)
    assert said(RunDirectory(volume / "runs/broken")).count("rloo: ") == 1
    backend.kubectl("delete", "pods", "-l", "app.kubernetes.io/instance=broken")
    assert backend.rlk("status", "broken").stdout == f"broken: failed: {cause}\n"
    assert "raise KeyError" in backend.rlk("logs", "broken").stdout
    backend.rlk("delete", "broken", "--data")
    wait_until(lambda: backend.objects("broken") == [], pause=0.5)


def test_a_job_that_asked_for_gpus_and_finds_none_fails(strict, job):
    failed = strict.using("job").rlk(
        "submit", job, "--gpus=1", "--name=blind", "--set=train.device=auto", "--wait", code=1
    )
    assert "the job asked for GPUs, but torch" in failed.stdout
    assert len(strict.pods("blind")) == 1


def test_the_time_limit_ends_a_quiet_pytorchjob(kubeflow, job):
    (kubeflow.data / "late.slow").touch()
    limited = ["--set=cluster.time_limit_hours=0.002", "--set=train.steps=1000", "--wait"]
    assert (
        "reached its time limit"
        in kubeflow.rlk("submit", job, "--gpus=0", "--name=late", *limited, code=1).stdout
    )
    wait_until(lambda: kubeflow.live_pods("late") == [], pause=0.5)


def test_a_rerun_from_a_lock_verifies_and_one_with_an_altered_reward_exits_3(kubeflow, job):
    """The job has a tool, an environment and a chat template from files of the user's."""
    settings = agents.make_an_agent() | {"train.steps": 4}
    from_python = (
        "from trainer import api\n"
        f"run = api.submit(api.load('{job}', {settings}), gpus=0, name='proof')\n"
        "assert run.wait().status == run.status().status == 'succeeded'\n"
    )
    subprocess.run([sys.executable, "-c", from_python], env=kubeflow.env, check=True)
    kubeflow.rlk("fetch", "proof", "proof")
    calls = (call for sample in RunDirectory(Path("proof")).train_samples for call in sample["tool_calls"])
    assert {"roll", "add"} <= {call["name"] for call in calls if call["status"] == "ok"}
    rerun = ["rerun", "proof/run.lock.json", "--verify", "--gpus=0"]
    assert (
        "match: 4 steps agree bit for bit"
        in kubeflow.rlk_in_a_process(*rerun, RLK_VOLUME_CLAIM="runs").stdout
    )
    Path("rewards.py").write_text(Path("rewards.py").read_text().replace("1 / (token", "2 / (token"))
    drifted = kubeflow.rlk_in_a_process(*rerun, code=3, RLK_VOLUME_CLAIM="runs")
    assert "changed input: rewards.0.function" in drifted.stderr
    assert "differs: first at step 0 (val), reward" in drifted.stdout


def test_a_pod_installs_the_example_plugin_and_trains_it(strict, job, tmp_path, tiny_models):
    """The cluster has no network, so the pod's pip finds the wheel on the run's volume."""
    wheel = example.build_wheel(strict.data / "wheels")
    installed = {"PYTHONPATH": example.search_path(example.install(tmp_path / "site", wheel))}
    submit = ["submit", example.write_job(tmp_path / "example", tiny_models), "--gpus=0", "--backend=job"]
    settings = [
        "--set=requirements=[rlk-reinforce]",
        "--set=cluster.volume.claim=runs",
        "--set=cluster.env={PIP_NO_INDEX: 1, PIP_FIND_LINKS: /data/wheels}",
    ]
    strict.rlk_in_a_process(*submit, *settings, "--name=plugin", "--wait", **installed)
    run = strict.run("plugin")
    assert (run.result()["status"], run.result()["step"]) == ("succeeded", 6)
    assert json.loads(run.lock.read_text())["requirements"] == ["rlk-reinforce==0.1.0"]
    assert curve(run, "train")[-1]["baseline"] > 0


def test_a_chain_of_stages_survives_an_eviction_and_its_checkpoints_are_used_while_it_runs(strict, job):
    backend, slow = strict.using("job"), strict.data / "chain.slow"
    Path("chain.yaml").write_text(
        f"extends: {job}\n"
        "first:\n"
        "  - {extends: sft.yaml, metrics: []}\n"
        "  - {extends: reward-model.yaml, model: {name: models/gpt2}}\n"
        "rewards:\n"
        "  - {type: classifier, model: 'stage:reward-model'}\n"
        "  - {type: python, function: 'paced.py:reward'}\n"
        "train: {steps: 900, save_every: 2, keep_last: all}\n"
    )
    slow.touch()
    backend.rlk("submit", "chain.yaml", "--gpus=0", "--name=chain")
    run = backend.run("chain")
    wait_until(lambda: run.result().get("checkpoint"), seconds=300, pause=0.2)
    backend.evict(backend.pod_of_node("chain", 0))
    wait_until(lambda: "resuming from checkpoint" in said(run), seconds=300, pause=0.2)
    assert said(run).count("stage 2 of 3") == 1

    scores = backend.rlk("eval", "chain", "--step=2", "--data=val.txt", "--json").stdout
    assert (
        "has no such checkpoint" in backend.rlk("predict", "chain", "--step=999", "--", "-a", code=2).stderr
    )
    backend.rlk("export", "chain", "--stage=reward-model", "--out=judge")
    assert AutoModelForSequenceClassification.from_pretrained("judge").config.num_labels == 1
    assert run.result()["status"] == "running" and not list(run.path.glob(".*.partial"))
    backend.rlk("cancel", "chain")
    backend.rlk("fetch", "chain", "copy", "--checkpoints")
    here = rlk_here("eval", "copy", "--step=2", "--json").stdout
    assert json.loads(scores) == pytest.approx(json.loads(here), rel=1e-4)


def test_a_vllm_server_starts_and_ends_with_its_pod_and_shows_in_status_and_logs(kubeflow, job):
    """The trainer's own image stands in for vLLM's, with the stand-in for the server on the volume."""
    slow, run = kubeflow.data / "served.slow", kubeflow.run("served")
    shutil.copy(vllm_stand_in.__file__, kubeflow.data)
    slow.touch()
    settings = [
        "sampling={engine: vllm, lag: 1}",
        "cluster.vllm={image: 'localhost/rlk:test', cpu: 10m, memory: 256Mi}",
        "cluster.env.RLK_VLLM=python /data/vllm_stand_in.py",
    ]
    kubeflow.rlk("submit", job, "--gpus=0", "--name=served", *(f"--set={each}" for each in settings))
    wait_until(lambda: run.result().get("step"), seconds=300, pause=0.2)
    assert kubeflow.status("served")["servers"] == ["vllm-0 in served-master-0: running"]
    kubeflow.evict(kubeflow.pod_of_node("served", 0))
    slow.unlink()
    kubeflow.rlk("wait", "served")
    wait_until(lambda: kubeflow.live_pods("served") == [], pause=0.5)
    assert [record["step"] for record in curve(run, "train")] == list(range(1, 41))
    assert kubeflow.rlk("logs", "served", "--server=0").stdout.count("the stand-in is ready") == 2


def test_the_tutorials_job_is_submitted_fetched_and_deleted(kubeflow, job):
    """The test cluster has its image already and no GPU, and its volume is a claim that all tests share."""
    for page in ("laptop.md", "cluster.md"):
        tutorials.write_files(f"tutorials/{page}")
    subprocess.run([sys.executable, "make_data.py"], check=True)
    tutorials.with_a_tiny_model("big.yaml")
    small = ["--set=train={steps: 2, batch_size: 2}", "--set=sampling.max_new_tokens=4"]
    said = {}
    commands = [
        words for program, *words in tutorials.commands_of("tutorials/cluster.md") if program == "rlk"
    ]
    for command, *words in commands[3:]:
        if command == "submit":
            words = ["0" if word == "8" else word for word in words] + [
                *small,
                "--set=cluster.volume.claim=runs",
            ]
        said[command] = kubeflow.rlk(command, *words).stdout
    assert "succeeded" in said["status"] and said["predict"]
    assert RunDirectory(Path("runs/sums")).result()["step"] == 2 and not kubeflow.run("sums").lock.exists()
