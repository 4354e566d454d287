"""Preflight, diagnosis and files. The first test needs a cluster that has none of Kubeflow's CRDs yet."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.cluster.harness import Namespace, without_real_controllers
from tests.support.running import RLK, wait_until
from trainer.runs.directory import RunDirectory

pytestmark = pytest.mark.cluster


def write_wheel(folder):
    with zipfile.ZipFile(folder / "bonus-1.2-py3-none-any.whl", "w") as wheel:
        wheel.writestr("bonus.py", "VALUE = 100\n")
        wheel.writestr("bonus-1.2.dist-info/METADATA", "Metadata-Version: 2.1\nName: bonus\nVersion: 1.2\n")
        wheel.writestr(
            "bonus-1.2.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("bonus-1.2.dist-info/RECORD", "")


def test_a_newcomer_gets_from_setup_to_a_run_with_a_package_a_requirement_and_a_secret(strict, job, project):
    assert (
        "no TrainJob CRD; use --backend job" in strict.rlk("submit", job, "--backend=trainjob", code=2).stderr
    )
    assert "Indexed Jobs" in strict.rlk("setup", "--yes").stdout
    assert yaml.safe_load(Path("rlk.yaml").read_text())["volume"] == {"claim": "runs"}
    assert "problem" not in strict.rlk("doctor").stdout

    write_wheel(strict.data)
    strict.kubectl("create", "secret", "generic", "hub", "--from-literal=token=not-for-any-manifest")
    (project / "judge").mkdir()
    (project / "judge" / "__init__.py").write_text("")
    (project / "judge" / "checks.py").write_text(
        "import os, bonus\n"
        "def check(words):\n"
        "    assert words == ['on', '$(HOME)', '{{ x }}', 1e-5, 12345678901234567], words\n"
        "    assert os.environ['TEXT'] == '$(HOME) $$ {{ x }}' and len(os.environ['HF_TOKEN']) == 20\n"
        "    assert os.getuid() == 1000 and not os.path.exists('/var/run/secrets')\n"
        "    return bonus.VALUE\n"
    )
    (project / "judge" / "reward.py").write_text(
        "from .checks import check\n"
        "def score(completions, words, **_):\n    return [check(words)] * len(completions)\n"
    )
    # The tiny model only adds to a comment. The program can read the run's requirements, and not its lock.
    program = """\
import bonus
def f(name):
    try: return bool(open(bonus.__file__.partition("packages")[0] + name))
    except PermissionError: return bonus.VALUE #"""
    row = {"prompt": program, "tests": [f"assert f({RunDirectory(Path()).lock.name!r}) == 100"]}
    Path("code.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    Path("mine.yaml").write_text("""
        extends: job.yaml
        data: {train: code.jsonl, val: null, max_prompt_tokens: 8}
        seed: 12345678901234567
        requirements: [bonus>=1]
        share_tokens: [HF_TOKEN]
        rewards:
          - type: python
            function: judge/reward.py:score
            kwargs: {words: [on, $(HOME), "{{ x }}", 1e-5, 12345678901234567]}
          - code
        train: {steps: 2}
        cluster:
          env: {PIP_NO_INDEX: 1, PIP_FIND_LINKS: /data, TEXT: "$(HOME) $$ {{ x }}"}
          secrets: {HF_TOKEN: {name: hub}}
    """)
    done = strict.rlk_in_a_process("submit", "mine.yaml", "--gpus", 0, "--name", "first", "--follow")
    assert "no PyTorchJob CRD, so the run is an Indexed Job" in done.stderr
    assert "step 2/2  reward 101" in done.stdout
    assert "warning: submitted by" not in done.stdout
    lock = strict.run("first").lock.read_text()
    assert json.loads(lock)["requirements"] == ["bonus==1.2"]
    assert json.loads(lock)["job"]["seed"] == 12345678901234567
    assert json.loads(lock)["origin"]["image_digest"].startswith("sha256:")
    assert "not-for-any-manifest" not in lock + strict.kubectl("get", "configmaps,jobs,pods", "-o", "yaml")

    assert "already submitted" in strict.rlk("submit", "mine.yaml", "--gpus", 0, "--name", "first").stdout
    assert len(strict.pods("first")) == 1
    assert (
        "taken by a different job" in strict.rlk("submit", job, "--gpus", 0, "--name", "first", code=2).stderr
    )


@without_real_controllers
def test_the_api_server_accepts_8_and_16_gpus_under_strict_validation(crd, project):
    plain = Namespace("plain", "baseline")  # no operator serves it, so nothing starts
    for gpus, workers in ((8, None), (16, 1)):
        printed = plain.rlk("submit", "rloo", "--gpus", gpus).stdout
        name = printed.split()[2]
        assert f"kubectl logs -f -n {plain.name} {name}-master-0" in printed
        replicas = plain.admin.get("PyTorchJob", name)["spec"]["pytorchReplicaSpecs"]
        assert replicas.get("Worker", {}).get("replicas") == workers
        assert replicas["Master"]["template"]["spec"]["containers"][0]["resources"]["limits"] == {
            "nvidia.com/gpu": 8
        }
    assert "is the Kubeflow operator running?" in plain.status(name)["cause"]

    plain.rlk("submit", "rloo", "--gpus=16", "--backend=trainjob", "--name=second-kind")
    assert plain.admin.get("TrainJob", "second-kind")["spec"]["trainer"] == {
        "numNodes": 2,
        "numProcPerNode": 8,
    }
    # The API server drops what the CRD does not describe, such as labels in a template without a schema.
    (stored,) = plain.admin.get("TrainingRuntime", "second-kind")["spec"]["template"]["spec"][
        "replicatedJobs"
    ]
    pod = stored["template"]["spec"]["template"]
    assert pod["metadata"]["labels"]["app.kubernetes.io/instance"] == "second-kind"
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert "are Kubeflow Trainer and JobSet running?" in plain.status("second-kind")["cause"]
    assert "TrainJob is served, for --backend trainjob" in plain.rlk("setup", "--yes").stdout

    runs = json.loads(plain.rlk("submit", "rloo", "--sweep", "seed=0,1,2", "--name", "grid", "--json").stdout)
    assert [(run["name"], run["set"]) for run in runs] == [(f"grid-{n}", [f"seed={n}"]) for n in range(3)]
    assert len(json.loads(plain.rlk("list", "--json").stdout)) == 6


def test_pod_security_that_refuses_the_operators_init_container_gives_an_indexed_job(crd, strict, job):
    done = strict.rlk("submit", job, "--gpus", 0, "--nodes", 2, "--name", "dry", "--dry-run")
    assert "refuses the init container" in done.stderr
    assert "would create Job dry" in done.stdout
    assert strict.objects("dry") == []


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (
            ["--nodes=2", "--gpus=2", "--set=cluster.volume={claim: null, access_mode: ReadWriteOnce}"],
            "ReadWriteMany",
        ),
        (["--nodes=2", "--gpus=2", "--set=cluster.volume.claim=one-node"], "which is ReadWriteOnce"),
        (["--set=cluster.volume.claim=absent"], "create it, or unset volume.claim"),
        (["--set=cluster.secrets={HF_TOKEN: {name: absent}}"], "create secret generic absent"),
        (["--set=cluster.priority_class=absent"], "no PriorityClass with name absent"),
        (["--set=cluster.tolerations=[{keyy: a}]"], "keyy"),
        (["--set=cluster.pod={hostNetwork: true}"], "violates PodSecurity"),
        (["--set=cluster.pod={runtimeClasName: a}"], "runtimeClasName"),
        pytest.param(
            ["--set=cluster.queue=team"], "install Kueue, or unset `queue`", marks=without_real_controllers
        ),
        (["--set=model.name=run:absent", "--set=cluster.volume.claim=null"], "no run 'absent'"),
    ],
)
def test_preflight_refuses_with_a_remedy_and_leaves_nothing(strict, job, arguments, remedy):
    if "one-node" in arguments[-1]:
        strict.add_claim("one-node", "ReadWriteOnce")
    assert remedy in strict.rlk("submit", job, "--name", "refused", *arguments, code=2).stderr
    assert strict.objects("refused") == []


def test_more_gpus_than_any_node_has_is_refused_where_nodes_can_be_seen(strict, job):
    arguments = [
        "submit",
        job,
        "--gpus",
        16,
        "--nodes",
        1,
        "--dry-run",
        "--set=cluster.memory=1Gi",
    ]
    assert "would create" in strict.rlk(*arguments).stdout  # the Role cannot list nodes: unknown, not absent
    refused = strict.rlk(*arguments, code=2, **strict.as_admin)
    assert "the largest node has 8" in refused.stderr


def test_a_submit_that_fails_half_way_leaves_nothing(cluster, job):
    tight = Namespace("tight", "restricted")
    tight.kubectl("create", "quota", "one", "--hard=count/jobs.batch=1")
    wait_until(lambda: tight.admin.get("ResourceQuota", "one").get("status"))
    sweep = ["--sweep=seed=0,1", "--set=cluster.volume.claim=null", "--backend=job", "--name=half"]
    assert "exceeded quota" in tight.rlk("submit", job, *sweep, code=1).stderr
    wait_until(lambda: tight.objects("half-0") + tight.objects("half-1") == [], pause=0.5)


def test_an_expired_login_is_one_line(strict, job, tmp_path):
    config = yaml.safe_load(strict.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = "expired"
    (tmp_path / "expired").write_text(yaml.safe_dump(config))
    (line,) = strict.rlk("list", code=1, KUBECONFIG=str(tmp_path / "expired")).stderr.splitlines()
    assert "log in again" in line


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("cluster.node_selector={pool: absent}", "unschedulable: 0/"),
        ("cluster.image_pull_policy=Never", "image pull: "),
    ],
)
def test_status_and_logs_say_why_a_run_waits(strict, job, setting, cause):
    name = cause[:5]
    if strict.admin.get("PersistentVolumeClaim", "disk") is None:
        strict.add_claim("disk", "ReadWriteOnce")
    strict.rlk(
        "submit",
        job,
        "--gpus=0",
        "--backend=job",
        f"--name={name}",
        "--image=localhost/absent",
        "--set=cluster.volume.claim=disk",
        "--set",
        setting,
    )
    wait_until(lambda: strict.status(name)["cause"].startswith(cause), pause=1)
    follower = strict.start("logs", name, "-f")
    wait_until(lambda: cause in follower.stderr.readline())
    follower.kill()
    follower.communicate()
    strict.rlk("delete", name)
    assert strict.objects(name) == []


def test_a_large_file_is_uploaded_once_in_bounded_memory(strict, job):
    with Path("large.bin").open("wb") as file:
        for number in range(200):
            file.write(bytes([number]) * 1_000_000)
    with Path("paced.py").open("a") as code:
        code.write('assert Path(__file__).with_name("large.bin").stat().st_size == 200_000_000\n')
    submit = ["submit", job, "--gpus=0", "--backend=job", "--set=files=[large.bin]", "--set=train.steps=1"]
    peak = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    done = subprocess.run(
        [sys.executable, "-c", peak, *RLK, *submit, "--name=large"],
        env=strict.env,
        capture_output=True,
        text=True,
    )
    assert "uploading large.bin" in done.stderr, done.stderr
    assert int(done.stdout.split()[-1]) * 1024 < 200_000_000
    (uploaded,) = strict.data.glob("uploads/*/*/large.bin")
    assert uploaded.read_bytes() == Path("large.bin").read_bytes()
    strict.rlk("wait", "large")

    # A second run finds the file there, and starts from the first one's export.
    second = strict.rlk(
        *submit,
        "--name=second",
        "--set=model.name=run:large",
        "--set=first=job.yaml",
        "--set=first.model.name=run:large",
        "--set=first.train.steps=1",
        "--wait",
    )
    assert "large.bin is already on the volume" in second.stderr
    assert (strict.run("second").path / "stages/1-rloo/export").is_dir()
    Path("rlk.yaml").write_text("volume: {claim: runs}")
    strict.rlk("delete", "large")
    assert strict.status("large")["status"] == "succeeded"
    strict.rlk("delete", "large", "--data")
    assert not strict.run("large").path.exists()
    assert strict.run("second").export.is_dir()
