"""Put a job's input files into its run directory, and make sure that the ranks read those of the lock.

A large input is not copied into the run directory, so it may change between the start and a restart or a
later stage. Hashing it takes long, so that is done again only if its files' sizes or times have changed.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainer.errors import InputError
from trainer.runs import files
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock
from trainer.spec import refs
from trainer.spec.fields import CodeRef, Ref, walk
from trainer.spec.inputs import FOLDER, Input, Inputs, hash_json
from trainer.spec.job import Job
from trainer.spec.yaml_io import Key, dotted

_STAMPS = "inputs.json"


def stamps_of(job: Job, run: RunDirectory) -> dict[str, str | None]:
    """Return a digest of each input's sizes and times, by setting. Take it before the inputs are hashed."""
    return {dotted(key): _stamp(ref, path, run) for key, ref, path in _inputs(job)}


def remember(run: RunDirectory, stamps: dict[str, str | None]) -> None:
    """Record the stamps that the inputs had when the lock's hashes were taken."""
    files.write_json(run.control / _STAMPS, stamps, durable=False)


def verify(run: RunDirectory, lock: Lock, stage: Job, prefix: str) -> None:
    """Raise `InputError` if an input of a stage, whose settings start with `prefix`, is not the lock's."""
    known = files.read_json(run.control / _STAMPS)
    for key, ref, path in _inputs(stage):
        name = prefix + dotted(key)
        is_unread = key[0] == "first" or (key == ("model", "name") and stage.first is not None)
        # The copy of a user's code lies among links and files that the code itself may write.
        is_copied_code = path.is_relative_to(run.path / FOLDER) and (
            isinstance(ref, CodeRef) or key[0] == "files"
        )
        if is_unread or is_copied_code or name not in lock.inputs:
            continue
        stamp = _stamp(ref, path, run)
        if stamp is None or (stamp != known.get(name) and Input.of(ref, path).sha256 != lock.inputs[name]):
            raise InputError(
                f"{path} ({name}) has changed since the run began, and is not trained on. "
                "Restore it to resume the run, or train on it in a new run directory."
            )
        known[name] = stamp
    remember(run, known)


def _inputs(job: Job) -> Iterator[tuple[Key, Ref, Path]]:
    for key, ref in walk(job):
        if isinstance(ref, Ref) and (path := refs.local_path(ref)):
            yield key, ref, path


def _stamp(ref: Ref, path: Path, run: RunDirectory) -> str | None:
    """Return a digest of the sizes and times of an input's files, or None if one of them is gone."""
    # No program can set the time of the last status change, so even a disguised edit shows.
    with suppress(FileNotFoundError):
        is_code = isinstance(ref, CodeRef)
        found = refs.code_files(path) if is_code else [*refs.files_under(path), *ref.companions(path)]
        if not path.is_relative_to(own := run.path.resolve()):  # an input's folder may hold the run itself
            found = [file for file in found if not file.is_relative_to(own)]
        stats = {str(file): file.stat() for file in found}
        return hash_json(
            {name: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()}
        )
    return None


def write_inputs(run: RunDirectory, lock: Lock, job: Job, found: Inputs) -> None:
    """Replace the run's inputs/ folder with the lock's small files and links to the job's large ones."""
    with files.atomic_directory(run.path / FOLDER) as folder:
        lock.extract(folder)
        _link_large_files(job, found, folder)


def _link_large_files(job: Job, found: Inputs, folder: Path) -> None:
    """Link each entry of `files:` that is too large to copy beside the job's code, under its own name."""
    large = [
        item for key, item in found.by_key.items() if key[-2:-1] == ("files",) and item not in found.small
    ]
    for _, ref in walk(found.portable(job)):
        if isinstance(ref, CodeRef) and ref.startswith(f"{FOLDER}/"):
            beside = folder / Path(refs.split(ref)[0]).parent.relative_to(FOLDER)
            for item in large:
                if not (beside / item.path.name).exists():
                    (beside / item.path.name).symlink_to(item.path)
