"""Kill exact runs of every method at random moments, and restart each on another number of ranks.

Every run must end with the bits of an unbroken run on one rank. A start through the supervisor takes ten
seconds, nearly all for imports. So this process makes them once, and forks: a child prepares the run as the
supervisor does, and its children are the real ranks. `chaos.py` kills the supervisor and torchrun too.
"""

import argparse
import gc
import importlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import cycle, product
from multiprocessing import RawArray
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "GLOO_SOCKET_IFNAME": "lo"}
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import torch.distributed as dist

from tests.support import exact, tiny
from trainer import __main__ as rank_program
from trainer.engine.logging.run_writer import RunWriter
from trainer.engine.loop import Loop
from trainer.launch.prepare import Launch
from trainer.runs.directory import RunDirectory
from trainer.testing.running import curve, load, prepared
from trainer.text.tools.env import Env

SETTINGS = "train={steps: 4, save_every: 1, eval_every: 2}"
WORLD_SIZES = {1: 16, 2: 14, 3: 9, 4: 4, 8: 1}  # with their weights
# What rank 0 is in during a moment, the moment's weight, and about the seconds that it lasts.
MOMENTS = {
    "tool call": ((Env, "step"), 8, 0),
    "export": ((RunWriter, "export"), 1, 0.02),
    "save": ((RunWriter, "_save"), 5, 0.02),
    "evaluation": ((Loop, "_evaluate"), 1, 0.05),
    "step": ((Loop, "_take_step"), 5, 0.2),
    "start-up": (None, 2, 0.5),
}
FAILED, PATIENCE_SECONDS = 3, 180


def forked(work):
    """Do `work` in a child, whose exit code is what it returns."""
    if pid := os.fork():
        return pid
    try:
        os._exit(work() or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(FAILED)


class Start:
    """One start of a run on some ranks, in a process group of its own."""

    def __init__(self, job, run, size, log):
        self._job, self._run, self._size, self._log = job, run, size, log
        self._scratch = tempfile.TemporaryDirectory()
        self.ranks = RawArray("i", size)
        self._begun, self._ended = RawArray("i", len(MOMENTS)), RawArray("i", len(MOMENTS))
        self.code, self._deadline = None, time.monotonic() + PATIENCE_SECONDS
        self.pid = forked(self._lead)
        os.setpgid(self.pid, self.pid)

    def wait_for(self, condition=lambda: False):
        """Return True once the condition holds, or False if the start has ended first."""
        while self.code is None and not condition():
            assert time.monotonic() < self._deadline, f"{self._run.path} hangs"
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.code = os.waitstatus_to_exitcode(status) if pid else time.sleep(0.002)
        return self.code is None

    def wait_for_a(self, moment, rng):
        place, times = list(MOMENTS).index(moment), 2 if moment != "export" and rng.random() < 0.25 else 1
        if moment != "start-up" and not self.wait_for(lambda: self._begun[place] >= times):
            return False
        then = time.monotonic() + rng.uniform(0, MOMENTS[moment][2])
        return self.wait_for(lambda: time.monotonic() >= then)

    def moment(self):
        """Return what rank 0 is doing now. A save runs beside a step, and counts before it."""
        going_on = (name for name, a, b in zip(MOMENTS, self._begun, self._ended, strict=True) if a > b)
        return next(going_on, "between these" if any(self._begun) else "start-up")

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait_for()
        self._scratch.cleanup()

    def _lead(self):
        os.setpgid(0, 0)
        for stream in (1, 2):
            os.dup2(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        os.dup2(os.pipe()[0], 0)  # a rank leaves when its standard input closes
        for old in self._run.control.glob("attempt-*"):
            shutil.rmtree(old)
        if not (attempt := prepared(Launch(load(self._job[0], *self._job[1])), self._run.path)):
            return 0
        self._run.logs.mkdir(exist_ok=True)
        for rank in range(self._size):
            self.ranks[rank] = forked(lambda rank=rank: self._be_a_rank(rank, attempt))
        for _ in range(self._size):
            if os.wait()[1]:
                time.sleep(0.05)  # the others notice, and must not take the loss for a failure
                break
        if failure := attempt.first_failure():
            print(failure, failure.details, flush=True)
        return FAILED if failure else 0

    def _be_a_rank(self, rank, attempt):
        os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) | {"MASTER_ADDR": "127.0.0.1"}
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self._size))
        for place, (hook, _, _) in enumerate(MOMENTS.values()) if rank == 0 else ():
            if hook:
                setattr(*hook, self._counting(getattr(*hook), place))
        if self._size > 1:
            store = Path(self._scratch.name, "store").as_uri()
            try:
                dist.init_process_group("gloo", store, rank=rank, world_size=self._size)
            except RuntimeError:  # a peer was killed
                return 1
        sys.argv[1:] = [str(self._run.path), attempt.name]
        rank_program.main()
        if rank == 0:
            self._log.with_suffix(".modules").write_text(json.dumps(list(sys.modules)))
        return 0

    def _counting(self, function, place):
        def end(*_):
            self._ended[place] += 1

        def counted(*arguments):
            self._begun[place] += 1
            result = function(*arguments)
            getattr(result, "add_done_callback", end)(end)  # tools answer later
            return result

        return counted


class Killer:
    def __init__(self, scratch, volume, seed):
        self._scratch, self._volume, self._rng = scratch, volume, random.Random(seed)
        self._log, self._expected = scratch / "output.txt", {}
        self.kills, self.sizes, self.full_disks = Counter(), Counter(), 0

    def torment(self, name, job, most_kills):
        """Take a job to its end, killing each start until there have been `most_kills` in all."""
        rng, run = self._rng, RunDirectory((self._volume or self._scratch) / "victim")
        expected, size = self._unbroken(name, job), None
        moments = {m: weight for m, (_, weight, _) in MOMENTS.items() if m != "tool call" or "tools" in name}
        while run.result().get("status") != "succeeded":
            others = {each: weight for each, weight in WORLD_SIZES.items() if each != size}
            (size,), (moment,) = (rng.choices(list(each), list(each.values())) for each in (others, moments))
            with self._start(job, run, size) as start:
                self.sizes[size] += 1
                if self.kills.total() >= most_kills or not start.wait_for_a(moment, rng):
                    start.wait_for()
                elif self._volume and rng.random() < 0.06:
                    self._fill_the_disk(start)
                    continue
                else:
                    self._kill(start)
                assert start.code != FAILED, f"{name} is lost"
        assert outcome(run) == expected, f"{name} differs from the unbroken run"
        shutil.rmtree(run.path)

    def _kill(self, start):
        rng = self._rng
        number, target = rng.choices([signal.SIGKILL, signal.SIGTERM], [3, 1])[0], rng.choice(["one", "all"])
        moment, hit = start.moment(), False
        if not all(start.ranks):  # the run is still being prepared
            target, pids = "all", [-start.pid]
        else:
            pids = [rng.choice(start.ranks)] if target == "one" else list(start.ranks)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
                hit = True
        self.kills[moment, f"{target} of the ranks", number.name] += hit
        start.wait_for()

    def _fill_the_disk(self, start):
        with (self._volume / "ballast").open("wb") as ballast:
            while free := shutil.disk_usage(self._volume).free:
                with suppress(OSError):  # the run has written something meanwhile
                    os.posix_fallocate(ballast.fileno(), os.fstat(ballast.fileno()).st_size, free)
            start.wait_for()
        self.full_disks += 1
        start.end()
        (self._volume / "ballast").unlink()

    def _unbroken(self, name, job):
        if name not in self._expected:
            run = RunDirectory(self._scratch / "unbroken")
            with self._start(job, run, 1) as start:
                start.wait_for()
                assert run.result().get("status") == "succeeded", f"{name} fails by itself"
            self._expected[name] = outcome(run)
            shutil.rmtree(run.path)
            import_too(json.loads(self._log.with_suffix(".modules").read_text()))
        return self._expected[name]

    @contextmanager
    def _start(self, job, run, size):
        self._log.write_text("")
        start = Start(job, run, size, self._log)
        try:
            yield start
        except AssertionError:
            print(self._log.read_text())
            raise
        finally:
            start.end()


def outcome(run):
    stages = [run, *map(RunDirectory, sorted(run.path.glob("stages/*")))]
    return [(each.result()["weights_sha256"], curve(each), list(each.train_samples)) for each in stages]


def import_too(modules):
    """Import the libraries' modules that a rank has needed, so that later ranks have them at once."""
    for name in modules:
        if name not in sys.modules and not name.startswith(("_", "rlk_")):
            with suppress(ImportError):
                importlib.import_module(name)
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", default=list(exact.CASES), choices=list(exact.CASES))
    parser.add_argument("--volume", type=Path, help="an empty file system under 1 GiB, to fill now and then")
    arguments = parser.parse_args()
    if arguments.volume and shutil.disk_usage(arguments.volume).total > 2**30:
        parser.error(f"{arguments.volume} is too large to be filled; mount a small tmpfs")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        project = exact.write_project(Path(folder, "project"), tiny.write_models(Path(folder, "models")))
        variants = list(product(arguments.cases, ("fp32", "bf16"), ("none", "fsdp")))
        random.Random(arguments.seed).shuffle(variants)
        killer, methods = Killer(Path(folder), arguments.volume, arguments.seed), Counter()
        for variant in cycle(variants):
            if killer.kills.total() >= arguments.kills:
                break
            if job := exact.job_of(project, *variant):
                killer.torment(" ".join(variant), (job[0], [*job[1], SETTINGS]), arguments.kills)
                methods[load(job[0]).method] += 1
                print(f"{killer.kills.total()}: {' '.join(variant)} has the bits of the unbroken run")
    for column in range(3):
        print("kills:", dict(Counter(kind[column] for kind in killer.kills.elements())))
    print(f"starts by ranks: {dict(killer.sizes)}\nruns: {dict(methods)}\nfull disks: {killer.full_disks}")
    print(f"{killer.kills.total()} kills over {methods.total()} runs: none lost, all bit-identical")


if __name__ == "__main__":
    main()
