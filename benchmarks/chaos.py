"""Kill a three-rank run again and again, and check that it always ends with the bits of an unbroken one.

Each kill is SIGTERM or SIGKILL, for one rank, all ranks, torchrun, the supervisor or everything, at a
moment in start-up, in a step, in a save or in the export. When a run ends, the next begins.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support import tiny
from tests.support.running import RLK, curve
from trainer.runs.directory import RunDirectory

TARGETS = ["one rank", "all ranks", "torchrun", "supervisor", "everything"]
MOMENTS = {"start-up": 1, "step": 5, "save": 4, "export": 1}
SETTINGS = "train={steps: 30, batch_size: 4, save_every: 2, eval_every: 5, max_restarts: 1000}"
PATIENCE_SECONDS = 600


class Victim:
    """A run that is started again whenever its supervisor is gone."""

    def __init__(self, project, name, overrides):
        self.run = RunDirectory(project / name)
        self._command = [
            *RLK,
            "run",
            project / "rloo.yaml",
            "--out",
            self.run.path,
            "--procs=3",
            *(f"--set={each}" for each in (SETTINGS, *overrides)),
        ]
        self._output = project / f"{name}.txt"
        self._supervisor = None
        self._killed = set()

    def await_(self, condition):
        """False if the run finished first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._keep_alive():
            if condition():
                return True
            assert time.monotonic() < deadline, f"the run hangs:\n{self._output.read_text()}"
            time.sleep(0.001)
        return False

    def kill(self, moment, target, number, rng):
        ranks = []

        def find_fresh_ranks():
            time.sleep(0.1)
            with suppress(psutil.Error):
                agents = [agent for reaper in self._supervisor.children() for agent in reaper.children()]
                found = [rank for agent in agents for rank in agent.children()]
                ranks[:] = [
                    rank for rank in found if rank not in self._killed and "trainer" in rank.cmdline()
                ]
            return len(ranks) == 3

        if not self.await_(find_fresh_ranks):
            return False
        supervisor, torchrun = self._supervisor, ranks[0].parent()
        if moment == "start-up":
            time.sleep(rng.uniform(0, 4))
        elif not self.await_(self._sign_of(moment)):
            return False
        time.sleep(rng.uniform(0, 0.15) if moment == "step" else 0)
        chosen = {
            "one rank": [rng.choice(ranks)],
            "all ranks": ranks,
            "torchrun": [torchrun],
            "supervisor": [supervisor],
            "everything": [supervisor, torchrun, *ranks],
        }
        hit = False
        for process in chosen[target]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
                hit = True
        self._killed |= set(ranks)
        return hit

    def _sign_of(self, moment):
        """What shows that the moment has come; leftovers of earlier kills do not count."""
        since = time.time_ns()
        folder = {"step": self.run.path, "save": self.run.checkpoints, "export": self.run.path}[moment]
        pattern = {"step": "metrics.jsonl", "save": ".step-??????.partial", "export": ".export.partial"}[
            moment
        ]

        def has_come():
            with suppress(FileNotFoundError):
                return any(path.stat().st_mtime_ns > since for path in folder.glob(pattern))

        return has_come

    def _keep_alive(self):
        if self._supervisor and self._supervisor.poll() is None:
            return True
        code = self._supervisor and self._supervisor.returncode
        if code == 0:
            return False
        assert code in (None, 143, -signal.SIGKILL, -signal.SIGTERM), f"lost:\n{self._output.read_text()}"
        with self._output.open("a") as output:
            self._supervisor = psutil.Popen(self._command, stdout=output, stderr=subprocess.STDOUT)
        return True

    def outcome(self):
        self.await_(lambda: time.sleep(0.1))
        return self.run.result()["weights_sha256"], curve(self.run), list(self.run.train_samples)


def unleash(project, kills, seed, overrides=(), say=print):
    """Returns how many runs it took. Raises if one is lost, or differs from the unbroken one."""
    rng, done, runs = random.Random(seed), Counter(), 0
    expected = Victim(project, "unbroken", overrides).outcome()
    while done.total() < kills:
        runs += 1
        victim = Victim(project, f"victim-{runs}", overrides)
        while done.total() < kills:
            (moment,) = rng.choices(list(MOMENTS), list(MOMENTS.values()))
            target, number = rng.choice(TARGETS), rng.choice([signal.SIGTERM, signal.SIGKILL])
            if not victim.kill(moment, target, number, rng):
                break
            done[moment, target, number.name] += 1
            step = victim.run.result().get("step")
            say(f"{done.total()}: {number.name} to {target} in {moment}, at step {step}")
        assert victim.outcome() == expected, f"run {runs} differs from the unbroken one"
        say(f"run {runs} ended with the same weights, metrics and samples")
    for column in range(3):
        say(dict(Counter(kind[column] for kind in done.elements())))
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], dest="overrides", help="a setting of the job")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        project = tiny.write_project(Path(scratch, "project"), tiny.write_models(Path(scratch, "models")))
        runs = unleash(project, arguments.kills, arguments.seed, arguments.overrides)
    print(f"{arguments.kills} kills over {runs} runs: none lost, all bit-identical")


if __name__ == "__main__":
    main()
