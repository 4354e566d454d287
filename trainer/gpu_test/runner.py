"""Run the checks in processes of their own, so that a crash or a hang costs one check and not the report."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from trainer.errors import InputError
from trainer.runs.records import Record, Records
from trainer.spec.secrets import redact

FORMAT = 1
ON_EACH_DEVICE = ("kernels", "graph replay", "determinism", "sampler against trainer")
ON_THE_MACHINE = ("kill and resume", "exactness", "layouts", "transfer", "G1")
CHECKS = ("environment", *ON_EACH_DEVICE, *ON_THE_MACHINE)
# The limits only end a check that hangs. The longer ones are for checks that start `rlk run` several times,
# or that train a model of a real size.
TIME_LIMIT_SECONDS = dict.fromkeys(CHECKS, 600) | dict.fromkeys(ON_THE_MACHINE, 1200)
WORKER = (sys.executable, "-P", "-m", __package__)


def checks_named(names: Sequence[str]) -> list[str]:
    """Return the checks that `--only` names, in any case, and with hyphens or underscores for spaces."""
    known = {check.lower(): check for check in CHECKS}
    try:
        return [known[re.sub("[-_]", " ", name.lower())] for name in names]
    except KeyError as error:
        choices = ", ".join(check.replace(" ", "-") for check in CHECKS)
        raise InputError(f"--only: no check is called {error}; choose from {choices}") from None


def run_checks(device_type: str, only: Collection[str] = CHECKS) -> Iterator[Record]:
    """Yield the result of each chosen check on `cuda` or `cpu`. The first always describes the machine."""
    on_each_device = [name for name in ON_EACH_DEVICE if name in only]
    on_the_machine = [name for name in ON_THE_MACHINE if name in only]
    if device_type == "cpu":
        yield from _on_device("cpu", ["environment", *on_each_device, *on_the_machine])
        return
    (environment,) = _on_device("cuda:0", ["environment"])
    yield environment
    if environment["passed"]:
        devices = [f"cuda:{number}" for number in range(environment["figures"]["gpus"])]
        with ThreadPoolExecutor(len(devices)) as pool:
            for results in pool.map(lambda device: list(_on_device(device, on_each_device)), devices):
                yield from results
        yield from _on_device("cuda:0", on_the_machine)


def _on_device(device: str, names: Sequence[str]) -> Iterator[Record]:
    while names:
        with tempfile.TemporaryDirectory() as folder:
            for result in _from_one_worker(device, names, Path(folder)):
                names = names[1:]
                yield {"device": device} | result


def _from_one_worker(device: str, names: Sequence[str], folder: Path) -> Iterator[Record]:
    """Yield at least one result, and end after the first that failed.

    A check's time limit counts from the end of the check before it, or else from the worker's start.
    """
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(device == "cpu"))}
    command = [*WORKER, device, str(folder), *names]
    with (folder / "log").open("w") as log:
        worker = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        for number, name in enumerate(names):
            result = _wait_for_result(worker, folder, number, TIME_LIMIT_SECONDS[name])
            yield {"check": name} | result
            if not result["passed"]:
                return
    finally:
        with suppress(psutil.Error):
            for process in (*worker.children(recursive=True), worker):
                process.kill()
        worker.wait()


def _wait_for_result(worker: psutil.Popen, folder: Path, number: int, seconds: float) -> Record:
    """Return the worker's result with this number, or a failure if the worker ends or time runs out first."""
    deadline = time.monotonic() + seconds
    while True:
        code = worker.poll()  # before the results are read, so that a worker's last one is not missed
        if results := list(Records(folder / "results.jsonl"))[number:]:
            return results[0]
        if code is not None or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    cause = f"it ran out of time after {seconds} s" if code is None else f"its process ended with code {code}"
    details = redact((folder / "log").read_text(errors="replace")[-4000:])
    return {"passed": False, "error": cause, "details": details}
