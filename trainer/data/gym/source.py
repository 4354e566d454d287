"""Read a `reasoning_gym` source as records, which are generated once on a machine and then cached."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from trainer.data.gym import scoring
from trainer.data.notices import notify
from trainer.data.records import Placed
from trainer.errors import InputError, RlkError, require
from trainer.spec.fields import Section, walk
from trainer.spec.inputs import hash_json
from trainer.spec.sources import GymData
from trainer.spec.yaml_io import dotted

_QUIET_SECONDS = 10


def records(source: GymData, split: str) -> list[Placed]:
    """Return the records of a split, such as `train` or `val.hard`. No question is in two kinds of split."""
    where = f"{source} ({split})"
    items = _items(source, split.partition(".")[0])
    return [(f"{where}: item {number}", _record(source, item)) for number, item in enumerate(items, 1)]


def revisions(job: Section) -> dict[str, str]:
    """Return the hash of the items of each of a job's generators, by the dotted name of its revision."""
    found = {}
    for key, source in walk(job):
        if isinstance(source, GymData):
            within = key[key.index("data") + 1 :]
            split = within[2] if within[0] == "mix" else within[0]
            found[dotted((*key, "revision"))] = _revision(_items(source, str(split)))
    return found


def worker_environment() -> dict[str, str]:
    """Return the environment of a worker. The order of sets, and so some questions, follow the hash seed."""
    fixed = {"PYTHONHASHSEED": "0", "PYTHONOPTIMIZE": "", "TZ": "UTC", "OPENBLAS_NUM_THREADS": "1"}
    return os.environ | fixed | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _items(source: GymData, split: str) -> list[dict[str, Any]]:
    """Return the items of `train`, `val` or `test`, and say what was left out of them."""
    require("reasoning_gym", "gym", f"the source '{source}'")
    if (version := metadata.version("reasoning-gym")) != scoring.VERSION:
        raise InputError(
            f"{source}: rlk knows which scorers run an answer as code only for reasoning-gym "
            f"{scoring.VERSION}, and {version} is installed; `pip install reasoning-gym=={scoring.VERSION}`"
        )
    where, size = f"{source} ({split})", source.size_of(split)
    request = {"name": source.reasoning_gym, "settings": source.settings, "split": split, "size": size}
    found = _cached(json.dumps(request, sort_keys=True), where)
    items: list[dict[str, Any]] = found["items"]
    left_out = " and ".join(f"{number:,} {cause}" for cause, number in found["left_out"].items())
    if not items:
        cause = f"left out {left_out}" if left_out else "its settings allow too few questions"
        raise InputError(f"{where}: the generator has no question for this split; {cause}")
    if source.revision not in (None, revision := _revision(items)):
        raise InputError(
            f"{where}: the items have the revision {revision}, and not the pinned {source.revision}. Install "
            "the versions that the run's lock names, or set this source's `revision` in a new run"
        )
    if left_out:
        notify(f"{where}: left out {left_out}")
    if len(items) < size:
        notify(f"{where}: has only {len(items):,} distinct questions, not {size:,}; wider settings give more")
    return items


def _revision(items: list[dict[str, Any]]) -> str:
    return f"sha256-{hash_json([(item['question'], item['answer']) for item in items])[:32]}"


def _record(source: GymData, item: dict[str, Any]) -> dict[str, Any]:
    """Return an item in rlk's columns. Its own column has all that the reward needs."""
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
    return record | {"references": item["answer"], "completion": completion}


def _cached(request: str, where: str) -> Any:
    """Return a request's items. One rank generates them while the others wait, if the cache is writable."""
    from filelock import FileLock
    from huggingface_hub import constants

    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    versions = [sys.version_info[:2], *map(metadata.version, ("reasoning-gym", "numpy", "sympy"))]
    key = hash_json([request, code, versions])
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
    """Return the JSON with which a new worker process answers a request."""
    command = [sys.executable, "-P", "-m", "trainer.data.gym.generation"]
    notice = f"{where}: is still generating its questions, which happens once; a smaller `size` is quicker"
    timer = threading.Timer(_QUIET_SECONDS, notify, [notice])
    timer.start()
    try:
        ended = subprocess.run(command, input=request.encode(), capture_output=True, env=worker_environment())
    finally:
        timer.cancel()
    if ended.returncode == -signal.SIGPROF:
        raise InputError(f"{where}: the generator found no question in a minute; try other settings")
    if ended.returncode:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RlkError(f"{where}: the generator failed: {cause or f'the status was {ended.returncode}'}")
    return ended.stdout
