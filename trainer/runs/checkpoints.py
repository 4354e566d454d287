"""Checkpoint folders: sealing, checking and pruning them. The engine fills them with tensors."""

import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from trainer.runs import files
from trainer.spec.inputs import hash_file, hash_json

FORMAT = 2  # format 1 is the same, but always has one file for each part
MANIFEST = "checkpoint.json"
# The most bytes that a rank copies to the host, so that training goes on during a save. On a CPU the copy
# takes its memory from training. Eight GPUs' copies must stay below the size of a large model.
LARGEST_COPY = {"cpu": 2**28, "cuda": 12 * 2**30}


def folder_for(root: Path, step: int) -> Path:
    """Return the folder under `root` for the checkpoint of a step."""
    return root / f"step-{step:06d}"


def steps_in(root: Path) -> list[int]:
    """Return the steps that have a checkpoint folder under `root`, in rising order."""
    names = (re.fullmatch(r"step-(\d+)", folder.name) for folder in root.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def seal(folder: Path, step: int, checksums: Mapping[str, str] | None = None) -> None:
    """Write a checkpoint's manifest, with every file's checksum. Those that are not given are computed."""
    checksums = checksums or {file.name: hash_file(file) for file in folder.iterdir()}
    manifest = {"format": FORMAT, "step": step, "files": dict(sorted(checksums.items()))}
    files.write_json(folder / MANIFEST, manifest | {"sha256": hash_json(manifest)})


def step_of(folder: Path) -> int:
    """Return the step that a checkpoint's manifest records."""
    return int(files.read_json(folder / MANIFEST)["step"])


def damage(folder: Path, rank: int = 0, world_size: int = 1, parts: tuple[str, ...] = ("",)) -> str | None:
    """Verify a checkpoint, or a rank's share of its files, or some of its `parts`. Return what is wrong."""
    manifest = files.read_json(folder / MANIFEST)
    if not manifest:
        return f"{MANIFEST} is missing or unreadable"
    if manifest.pop("sha256", None) != hash_json(manifest):
        return f"{MANIFEST} was altered"
    files.check_format(manifest, FORMAT, folder)
    for name, checksum in list(manifest["files"].items())[rank::world_size]:
        if not name.startswith(parts):
            continue
        if not (folder / name).is_file():
            return f"{name} is missing"
        if hash_file(folder / name) != checksum:
            return f"{name} is truncated or altered"
    return None


def set_aside(folder: Path) -> None:
    """Keep a damaged checkpoint for inspection, where it no longer counts as one."""
    aside = folder.with_name(f"{folder.name}.damaged")
    files.remove_folder(aside)
    folder.rename(aside)


def prune(root: Path, keep_last: int, spare: Collection[int] = ()) -> None:
    """Delete unfinished writes, and all checkpoints but the newest `keep_last` and the steps in `spare`."""
    for step in steps_in(root)[:-keep_last]:
        if step not in spare:
            files.remove_folder(folder_for(root, step))
    for leftover in root.glob(f".*{files.PARTIAL}"):
        shutil.rmtree(leftover, ignore_errors=True)
