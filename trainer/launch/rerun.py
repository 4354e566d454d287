"""Turn a lock back into a job to launch."""

from collections.abc import Sequence
from pathlib import Path

from trainer import methods
from trainer.errors import InputError
from trainer.launch.prepare import Launch
from trainer.runs import provenance
from trainer.runs.lock import Lock
from trainer.spec import inputs, loading, refs, secrets
from trainer.spec.fields import Ref, map_refs
from trainer.spec.yaml_io import Key, dotted

CHECKPOINT = "train.from_checkpoint"


def launch_from(
    lock: Lock, lock_path: Path, scratch: Path, overrides: Sequence[str] = (), *, current_inputs: bool = False
) -> Launch:
    """Rebuild the job of a lock, with its small inputs extracted into `scratch`.

    With `current_inputs`, an input that still exists where the first run found it is read from there.
    """
    lock.extract(scratch / inputs.FOLDER)
    roots = [
        root for root in (provenance.checkout(lock_path.absolute().parent), provenance.checkout()) if root
    ]

    def find(key: Key, ref: Ref) -> str:
        name, (stored, suffix) = dotted(key), refs.split(ref)
        if name not in lock.inputs:
            return ref
        source = lock.origin.sources.get(name, stored)
        if source.startswith((refs.ON_VOLUME, refs.OF_RUN)):
            return source + suffix
        # An absolute source stays as it is when joined to a root.
        places = [root / source for root in (*roots, Path.cwd(), lock_path.absolute().parent)]
        places += [Path(stored)] * (key == ("train", "from_checkpoint"))  # a branch keeps its own copy
        current = next((str(place) for place in places if refs.exists(place)), None)
        if stored.startswith(f"{inputs.FOLDER}/"):
            return (
                current if current and current_inputs and source != stored else str(scratch / stored)
            ) + suffix
        if current or any(override.partition("=")[0] == name for override in overrides):
            return (current or stored) + suffix
        raise InputError(
            f"{lock_path}: {name} was too large for the lock to hold, and is not at {source}; "
            f"name a copy with --set {name}=PATH"
        )

    stored_job = loading.resolve(
        loading.from_dict(lock.asked_job(), str(lock_path), scratch), (), methods.SCHEMAS, only=()
    )
    document = loading.from_dict(map_refs(stored_job, find).to_dict(), str(lock_path), scratch)
    job = loading.resolve(document, overrides, methods.SCHEMAS)
    secrets.refuse_secrets(job)
    origin = provenance.origin_of(inputs.Inputs(job))
    for name, source in origin.sources.items():
        if Path(source).resolve().is_relative_to(scratch.resolve()):
            origin.sources[name] = lock.origin.sources.get(name, source)
    if lock.origin.parent and not any(each.startswith(f"{CHECKPOINT}=") for each in overrides):
        origin.parent, origin.sources[CHECKPOINT] = lock.origin.parent, lock.origin.sources[CHECKPOINT]
    return Launch(job, origin, lock.pins_for(job))
