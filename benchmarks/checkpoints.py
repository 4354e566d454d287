"""Measure a rank's peak memory while it loads, saves and resumes, and the time from SIGTERM to a checkpoint.

It watches `rlk run` from outside, on Linux. The model is a Llama with random weights, stored in bf16 and
trained in fp32, sharded where there are several ranks. Memory is the kernel's high-water mark, less what a
rank has after its imports, which is the peak of loading a tiny model.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support import tiny
from tests.support.running import RLK
from trainer.runs import checkpoints, files
from trainer.runs.directory import RunDirectory

GIB = 2**30
JOB = """
method: sft
model: {name: MODEL}
data: {train: rows.jsonl}
train: {steps: 100, batch_size: RANKS, precision: fp32, sharding: fsdp, keep_last: 1}
"""


def write_model(folder, width, layers, vocabulary):
    """Return the number of weights in the model, and in one of its blocks."""
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "head_dim": width // 4}
    with init_empty_weights():
        model = tiny.model("llama", num_hidden_layers=layers, vocab_size=vocabulary, **sizes)
    noise = (0.02 * torch.randn(max(each.numel() for each in model.parameters()))).bfloat16()
    weights = {
        name: noise[: each.numel()].view(each.shape).clone() for name, each in model.named_parameters()
    }
    model.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model.num_parameters(), sum(each.numel() for each in model.model.layers[0].parameters())


class Watched:
    """One start of a run."""

    def __init__(self, folder, model, ranks):
        self.run, job = RunDirectory(folder / f"run-{model}-{ranks}"), folder / "job.yaml"
        job.write_text(JOB.replace("MODEL", model).replace("RANKS", str(ranks)))
        self._earlier, self._output = self._marks(), folder / "output.txt"
        command = [*RLK, "run", job, "--out", self.run.path, f"--procs={ranks}"]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        self.await_(lambda: self._marks() - self._earlier)
        reapers = psutil.Process(self.process.pid).children()
        below = [rank for reaper in reapers for agent in reaper.children() for rank in agent.children()]
        self._ranks = [rank.pid for rank in below if "trainer" in rank.cmdline()]
        assert len(self._ranks) == ranks

    def _marks(self):
        return set(self.run.control.glob("attempt-*/training"))

    def await_(self, condition, meanwhile=lambda: None):
        while not condition():
            assert self.process.poll() is None or condition(), self._output.read_text()
            meanwhile()
            time.sleep(0.02)

    def peak(self):
        """Return the most bytes that any rank has held since `reset_peak`, or 0 for ranks that have left."""
        lines = (line for pid in self._ranks for line in _read(f"/proc/{pid}/status").splitlines())
        return max((1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")), default=0)

    def reset_peak(self):
        for pid in self._ranks:
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def kill(self):
        self.process.kill()
        psutil.wait_procs([psutil.Process(pid) for pid in self._ranks if psutil.pid_exists(pid)], timeout=30)
        self.process.wait()


def _read(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def plain_write_seconds(folder, sizes):
    """Time one thread for each size, which writes that many bytes from memory and flushes them to disk."""
    chunk = memoryview(os.urandom(2**24))

    def write(number):
        with (folder / f"plain-{number}").open("wb") as file:
            for start in range(0, sizes[number], len(chunk)):
                file.write(chunk[: sizes[number] - start])
            file.flush()
            os.fsync(file.fileno())

    os.sync()
    start = time.perf_counter()
    with ThreadPoolExecutor(len(sizes)) as pool:
        list(pool.map(write, range(len(sizes))))
    seconds = time.perf_counter() - start
    for number in range(len(sizes)):
        (folder / f"plain-{number}").unlink()
    return seconds


def measure(folder, ranks, weights, block, imports):
    first = Watched(folder, "large", ranks)
    run, peaks, saving = first.run, {"loading": first.peak()}, [0]
    # The next step has then just begun, and the ranks can agree to stop only between its passes.
    first.await_(lambda: run.metrics.path.exists() and run.metrics.path.stat().st_size)
    signalled = time.perf_counter()
    first.process.send_signal(signal.SIGTERM)
    first.await_(lambda: any(run.checkpoints.glob(".*")))
    began = time.perf_counter()
    first.reset_peak()
    first.await_(lambda: checkpoints.steps_in(run.checkpoints), lambda: saving.append(first.peak()))
    whole = time.perf_counter()
    first.process.wait()
    size = sum(file.stat().st_size for file in run.checkpoints.rglob("*.safetensors"))
    plain = plain_write_seconds(folder, [size // ranks] * ranks)
    second = Watched(folder, "large", ranks)
    peaks |= {"saving": max(saving), "resuming": second.peak()}
    second.kill()
    files.remove_folder(run.checkpoints)

    # Loading makes the weights and their gradient. The first update adds AdamW's two moments.
    for phase, peak in peaks.items():
        share = (8 if phase == "loading" else 16) * weights / ranks
        own, aim = peak - imports, 1.5 * share + 4 * block
        print(
            f"{ranks} ranks, {phase}: {own / GIB:.2f} GiB, {own / share:.2f} x its share of "
            f"{share / GIB:.2f}; the aim is at most {aim / GIB:.2f}"
        )
    print(
        f"{ranks} ranks, stop: {whole - signalled:.1f} s to a whole checkpoint of {size / GIB:.1f} GiB "
        f"({whole - began:.1f} s to write it), {(whole - signalled) / plain:.2f} x a plain write, "
        f"which took {plain:.1f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=18, help="the default needs 20 GiB of memory")
    parser.add_argument("--folder", help="on the volume to try; it needs room for two checkpoints")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch)
        (folder / "rows.jsonl").write_text('{"prompt": "a b", "completion": " c d"}\n' * 8)
        write_model(folder / "tiny", 32, 1, 32)
        weights, block = write_model(folder / "large", options.width, options.layers, 32_000)
        idle = Watched(folder, "tiny", 1)
        imports = idle.peak()
        idle.kill()
        print(f"{weights / 1e6:.0f}M weights, {block / 1e6:.0f}M a block; imports {imports / GIB:.2f} GiB")
        for ranks in options.ranks:
            measure(folder, ranks, weights, block, imports)


if __name__ == "__main__":
    main()
