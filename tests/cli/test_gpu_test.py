import json
import sys

import pytest
import torch

from tests.support.running import rlk, rlk_here
from trainer.gpu_test import runner


@pytest.mark.long
@pytest.mark.timeout(900)
def test_every_check_passes_on_a_cpu_and_goes_into_one_file(interpreter, tmp_path):
    done = rlk("gpu-test", "--device=cpu", cwd=tmp_path)
    results = {
        each["check"]: each for each in json.loads((tmp_path / "gpu-test.json").read_text())["results"]
    }
    assert list(results) == ["environment", *runner.ON_EACH_DEVICE, *runner.ON_THE_MACHINE]
    assert all(each["passed"] for each in results.values()) and done.stdout.count("ok  ") == len(results)
    assert 0 < results["G1"]["figures"]["step_floor"] < results["G1"]["figures"]["step_seconds"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    assert "finds no GPU; `--device cpu`" in rlk("gpu-test", cwd=tmp_path, code=1).stdout


# This worker passes each check at once, except that `kernels` is slow, one check hangs and another crashes.
_STAND_IN = """
import json, os, sys, time
for name in sys.argv[3:]:
    time.sleep({"kernels": 1.5, "determinism": 600}.get(name, 0))
    if name == "exactness":
        sys.exit("no such luck")
    with open(os.path.join(sys.argv[2], "results.jsonl"), "a") as file:
        print(json.dumps({"check": name, "passed": True, "figures": {"gpus": 2}}), file=file)
"""


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "WORKER", (sys.executable, "-c", _STAND_IN))
    monkeypatch.chdir(tmp_path)


def test_each_check_has_its_own_time_and_a_hang_or_a_crash_costs_only_that_check(stand_in, monkeypatch):
    for name in ("graph replay", "determinism"):  # less than `kernels` takes before them
        monkeypatch.setitem(runner.TIME_LIMIT_SECONDS, name, 1)
    results = list(runner.run_checks("cpu"))
    assert [each["check"] for each in results] == list(runner.CHECKS)
    assert {each["check"]: (each["error"], each["details"]) for each in results if not each["passed"]} == {
        "determinism": ("it ran out of time after 1 s", ""),
        "exactness": ("its process ended with code 1", "no such luck\n"),
    }


def test_only_runs_the_named_checks_in_their_usual_order_after_describing_the_machine(stand_in, tmp_path):
    rlk_here("gpu-test", "--only=g1", "--only=graph-replay", "--only=Kill and resume")
    results = json.loads((tmp_path / "gpu-test.json").read_text())["results"]
    assert [(each["device"], each["check"]) for each in results] == [
        ("cuda:0", "environment"),
        ("cuda:0", "graph replay"),
        ("cuda:1", "graph replay"),
        ("cuda:0", "kill and resume"),
        ("cuda:0", "G1"),
    ]


def test_an_unknown_check_is_refused_before_a_report_is_written(stand_in, tmp_path):
    errors = rlk_here("gpu-test", "--only=kernel", code=2).stderr
    assert "no check is called 'kernel'; choose from environment, kernels, graph-replay" in errors
    assert not (tmp_path / "gpu-test.json").exists()
