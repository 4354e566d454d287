"""Read a `reasoning_gym` source as records, which are generated once on a machine and then cached."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from trainer.data.notices import notify
from trainer.data.records import Placed
from trainer.errors import InputError, RlkError, require
from trainer.spec.sources import GymData


def records(source: GymData, split: str) -> list[Placed]:
    """Return the records of a split, such as `train` or `val.hard`. No question is in two kinds of split."""
    require("reasoning_gym", "gym", f"the source '{source}'")
    where, size = f"{source} ({split})", source.size_of(split)
    request = {"name": source.reasoning_gym, "settings": source.settings, "size": size}
    found = _cached(json.dumps(request | {"split": split.partition(".")[0]}, sort_keys=True), where)
    items = found["items"]
    left_out = [f"{number:,} {cause}" for cause, number in found["left_out"].items()]
    if not items:
        cause = f"left out {' and '.join(left_out)}" if left_out else "its settings allow too few questions"
        raise InputError(f"{where}: the generator has no question for this split; {cause}")
    if left_out:
        notify(f"{where}: left out {' and '.join(left_out)}")
    if len(items) < size:
        notify(f"{where}: has only {len(items):,} distinct questions, not {size:,}; wider settings give more")
    return [(f"{where}: item {number}", _record(source, item)) for number, item in enumerate(items, 1)]


def worker_environment() -> dict[str, str]:
    """Return the environment of a worker. The order of sets, and so some questions, follow the hash seed."""
    fixed = {"PYTHONHASHSEED": "0", "PYTHONOPTIMIZE": "", "TZ": "UTC", "OPENBLAS_NUM_THREADS": "1"}
    return os.environ | fixed | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _record(source: GymData, item: dict[str, Any]) -> dict[str, Any]:
    record = {
        "prompt": f"{item['question']}\n\n{source.instruction}".rstrip(),
        "reasoning_gym": {
            "generator": source.reasoning_gym,
            "settings": source.settings,
            "entry": item["entry"],
        },
    }
    if item["answer"] is None:
        return record
    completion = f"<answer>{item['answer']}</answer>" if "<answer>" in source.instruction else item["answer"]
    return record | {"answer": item["answer"], "completion": completion}


def _cached(request: str, where: str) -> Any:
    """Return a request's items. One rank generates them while the others wait, if the cache is writable."""
    from filelock import FileLock
    from huggingface_hub import constants

    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    versions = [sys.version_info[:2], *map(metadata.version, ("reasoning-gym", "numpy", "sympy"))]
    key = hashlib.sha256(json.dumps([request, code, versions]).encode()).hexdigest()
    file = Path(constants.HF_ASSETS_CACHE, "rlk", "reasoning_gym", f"{key}.json")
    with ExitStack() as stack:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
        with suppress(OSError, ValueError):  # a file that was cut short is no valid JSON
            return json.loads(file.read_bytes())
        text = _generated(request, where)
        if "error" in (found := json.loads(text)):
            raise InputError(f"{where}: {found['error']}")
        with suppress(OSError):
            file.write_bytes(text)
        return found


def _generated(request: str, where: str) -> bytes:
    command = [sys.executable, "-P", "-m", "trainer.data.gym.generation"]
    ended = subprocess.run(command, input=request.encode(), capture_output=True, env=worker_environment())
    if ended.returncode == -signal.SIGPROF:
        raise InputError(f"{where}: the generator found no question in a minute; try other settings")
    if ended.returncode:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RlkError(f"{where}: the generator failed: {cause or f'the status was {ended.returncode}'}")
    return ended.stdout
