"""Each process on the pretended GPU logs what was refused, and counts what ran, for the test to read."""

import json
import os
import traceback
from collections import Counter
from pathlib import Path

# The variables by which a test tells its processes where to log, and what GPUs they have.
FOLDER, GPUS, MEMORY = "PRETEND_CUDA_LOG", "PRETEND_CUDA_GPUS", "PRETEND_CUDA_BYTES"

counts = Counter()


class RefusedError(RuntimeError):
    """The program did something that fails on a GPU, or silently gives a wrong result there."""


def refuse(reason):
    """Raise `RefusedError`, and log it first, since rlk catches errors in its trials and falls back."""
    frames = [each for each in traceback.extract_stack() if Path(each.filename).parent != _PACKAGE]
    with _own_file("refused").open("a") as file:
        file.write(f"{reason}\n{''.join(traceback.format_list(frames[-8:]))}\n")
    raise RefusedError(reason)


def write_counts():
    """Write this process's counts into the log."""
    _own_file("counts").write_text(json.dumps(counts))


def read(folder):
    """Return the counts of each rank, in order, or raise `RefusedError` if any process had a refusal."""
    if refusals := [file.read_text() for file in sorted(folder.glob("*.refused"))]:
        raise RefusedError("".join(refusals))
    ranks = {}
    for file in sorted(folder.glob("*.counts")):
        ranks.setdefault(file.name.partition("-")[0], Counter()).update(json.loads(file.read_text()))
    return list(ranks.values())


_PACKAGE = Path(__file__).parent


def _own_file(kind):
    return Path(os.environ[FOLDER], f"{int(os.environ.get('RANK', 0)):03}-{os.getpid()}.{kind}")
