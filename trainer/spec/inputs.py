"""A job's files, hashed and named so that they can travel: to a run directory, a lock or a ConfigMap."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.spec import refs
from trainer.spec.fields import Ref, map_refs, walk
from trainer.spec.job import Job
from trainer.spec.yaml_io import Key, dotted

FOLDER = "inputs"
# A ConfigMap holds 1 MiB, base64 adds a third, and a lock should stay small enough to commit.
SMALL_BYTES = 600_000
SMALL_FILES = 200


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Input:
    """The files that one setting names, with their hash: a file, a folder, or a module with its imports."""

    path: Path
    root: Path
    files: tuple[Path, ...]
    size: int
    sha256: str

    @classmethod
    def of(cls, ref: Ref, path: Path) -> "Input":
        is_code = refs.is_python(ref)
        files = refs.code_files(path) if is_code else [*refs.files_under(path), *ref.companions(path)]
        root = refs.import_root(path) if is_code else refs.holder(path)
        if files == [path]:
            digest = hash_file(path)
        else:
            base = path if path.is_dir() else root
            digest = hash_json({file.relative_to(base).as_posix(): hash_file(file) for file in files})
        return cls(path, root, tuple(files), sum(file.stat().st_size for file in files), digest)


class Inputs:
    """All inputs of a job. The small ones are copied wherever the job goes; the rest stay behind a hash."""

    def __init__(self, job: Job) -> None:
        self.by_key: dict[Key, Input] = {}
        known: dict[Ref, Input] = {}
        for key, ref in walk(job):
            if isinstance(ref, Ref) and (path := refs.local_path(ref)):
                self.by_key[key] = known[ref] = known.get(ref) or Input.of(ref, path)
        self.small = self._choose_small()
        self._anchors = _anchors(item.root for item in self.small)

    def _choose_small(self) -> set[Input]:
        small: set[Input] = set()
        size = count = 0
        for item in sorted(set(self.by_key.values()), key=lambda item: (item.size, item.sha256)):
            if size + item.size <= SMALL_BYTES and 0 < len(item.files) <= SMALL_FILES - count:
                small.add(item)
                size, count = size + item.size, count + len(item.files)
        return small

    def name_of(self, path: Path) -> str:
        """Return the relative name under which a small input's file lies beside a copy of the job."""
        anchor = next(folder for folder in self._anchors if path.is_relative_to(folder))
        return (self._anchors[anchor] / path.relative_to(anchor)).as_posix()

    def small_files(self) -> dict[str, Path]:
        """Return each small file by the name that it travels under, which keeps neighbours together."""
        return dict(sorted((self.name_of(file), file) for item in self.small for file in item.files))

    def portable(self, job: Job) -> Job:
        """Return the job with its small files named as they will lie beside a copy of it."""

        def rename(key: Key, ref: Ref) -> str:
            item = self.by_key.get(key)
            return self.name_of(item.path) + refs.split(ref)[1] if item in self.small and item else ref

        return map_refs(job, rename)

    def hashes(self) -> dict[str, str]:
        """Return each input's SHA-256, by the dotted name of its setting."""
        return {dotted(key): item.sha256 for key, item in self.by_key.items()}


def _anchors(roots: Iterable[Path]) -> dict[Path, Path]:
    """Return a name under `inputs/` for each outermost root, which says nothing of where that folder was."""
    folders = set(roots)
    outermost = sorted(folder for folder in folders if not folders & set(folder.parents))
    if len(outermost) == 1:
        return {outermost[0]: Path(FOLDER)}
    anchors: dict[Path, Path] = {}
    for folder in outermost:
        name = Path(FOLDER, folder.name)
        anchors[folder] = name if name not in anchors.values() else Path(f"{name}-{len(anchors)}")
    return anchors
