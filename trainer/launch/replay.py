"""Check that a run can be replayed from its journals, before anything is trained or submitted."""

import re
from pathlib import Path

from trainer.errors import InputError
from trainer.launch import job_changes
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, Replay
from trainer.spec import refs
from trainer.spec.inputs import Input, Inputs, hash_json
from trainer.spec.job import Job

# The settings of the code and services whose answers a journal holds.
_ANSWERING = re.compile(r"(^|\.)(rewards|metrics|tools|environment|agent)(\.|$)")


def replay_of(lock: Lock, job: Job, source: str) -> Replay:
    """Return the replay of the run `source` with `job`, or refuse if its journals cannot answer for that."""
    journals = [stage.journal_sha256 for stage in lock.stages]
    if not any(journals):
        raise InputError(
            f"{source}: the run has no journal to replay. Either its job has no tool, environment, agent or "
            "recorded reward, or its release of rlk kept none. Rerun it without --replay"
        )
    differences = job_changes.differences(lock, job, Inputs(job))
    stale = [
        each for each in differences if _ANSWERING.search(each.name) and not each.effect(job.changeable())
    ]
    if stale or len(job.stages()) != len(journals):
        raise InputError(
            "the journal holds the answers of the run's own tools and rewards, and these have changed:\n"
            + "".join(f"  {change}\n" for change in stale)
            + "Try them without --replay, or replay the run as it was: with --locked-inputs, and no --set."
        )
    return Replay(source=source, journals=journals)


def check_journals(replay: Replay, job: Job) -> None:
    """Raise `InputError` unless the journals are those of the lock, as far as `job` will read them."""
    stages = RunDirectory(Path(replay.source)).stages(job)
    for own, folder, sha256 in zip(job.stages(), stages, replay.journals, strict=True):
        if sha256 is None:
            continue
        if not folder.journal.index.path.is_file():
            raise InputError(
                f"{folder.journal.index.path} is missing. A lock holds only the journal's hash, so --replay "
                "needs the run's directory, or the lock with its folder `journal` beside it"
            )
        for record in folder.journal.matching(sha256).values():
            if record["step"] <= (own.train.until or record["step"]):
                folder.journal.read_checked(record)


def journals_as_an_input(replay: Replay, job: Job) -> Input:
    """Return the files of all stages' journals, for an upload that keeps their places in the directory."""
    run = RunDirectory(Path(replay.source))
    files = [file for stage in run.stages(job) for file in refs.files_under(stage.journal.path)]
    size = sum(file.stat().st_size for file in files)
    return Input(run.journal.path, run.path, tuple(files), size, hash_json(replay.journals))
