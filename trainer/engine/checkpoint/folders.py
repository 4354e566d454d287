"""Write a checkpoint's or an export's folder atomically, and find the checkpoint to resume from."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

from trainer.engine.checkpoint.state import State, write_share
from trainer.engine.distributed.ranks import Ranks
from trainer.errors import RlkError
from trainer.runs import checkpoints, files
from trainer.runs.directory import RunDirectory

T = TypeVar("T")


def write_atomically(folder: Path, fill: Callable[[Path], None]) -> None:
    """Let `fill` write a temporary folder, and rename that to `folder` once it is complete."""
    with _naming_errors(folder), files.atomic_directory(folder) as partial:
        fill(partial)


def write_checkpoint(state: State, step: int, folder: Path, ranks: Ranks, fence: Callable[[], None]) -> None:
    """Write every rank's `state` into a temporary folder, which rank 0 seals and renames once all are done.

    `fence` raises if this attempt may no longer write. If one rank cannot write, all raise the same error.
    """

    def on_each_rank(work: Callable[[], T], *, first_only: bool = False) -> list[T]:
        result: T | RlkError | None = None
        try:
            with _naming_errors(folder):
                result = None if first_only and not ranks.is_main else work()
        except RlkError as error:
            result = error
        results = ranks.gather(result)
        if errors := [each for each in results if isinstance(each, RlkError)]:
            raise errors[0]
        return results  # type: ignore[return-value]

    def begin() -> Path:
        fence()
        return unfinished.enter_context(files.atomic_directory(folder))

    def finish() -> None:
        checkpoints.seal(partial, step, {name: each for own in checksums for name, each in own.items()})
        fence()
        unfinished.close()

    with ExitStack() as unfinished:
        # Nodes may mount the volume at different paths, so only the name counts.
        partial = folder.with_name(on_each_rank(begin, first_only=True)[0].name)
        checksums = on_each_rank(lambda: write_share(state, partial, ranks.rank, ranks.world_size))
        state.clear()
        on_each_rank(finish, first_only=True)


@contextmanager
def _naming_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        cause = "the disk is full" if full else str(error)
        raise RlkError(
            f"cannot write {folder}: {cause}. The earlier checkpoints are untouched: "
            "make room, and the run resumes from the newest."
        ) from error


def damage(folder: Path, ranks: Ranks | None) -> str | None:
    """Return what is wrong with a checkpoint, or None. Each of the ranks verifies its share of the files."""
    if ranks is None:
        return checkpoints.damage(folder)
    return next(filter(None, ranks.gather(checkpoints.damage(folder, ranks.rank, ranks.world_size))), None)


def latest_valid_checkpoint(
    run: RunDirectory, say: Callable[[str], None], ranks: Ranks | None = None
) -> Path | None:
    """Return the checkpoint to resume from, setting damaged ones aside; None if the run never had one.

    With `ranks`, all of them call this, and share the work.
    """
    damaged: dict[Path, str] = {}
    found = checkpoints.steps_in(run.checkpoints), run.result().get("checkpoint")
    steps, saved = ranks.gather(found)[0] if ranks else found
    for step in reversed(steps):
        folder = checkpoints.folder_for(run.checkpoints, step)
        if cause := damage(folder, ranks):
            damaged[folder] = cause
            continue
        for skipped, cause in damaged.items() if not ranks or ranks.is_main else ():
            say(f"checkpoint {skipped.name} is damaged ({cause}); passing over it")
            checkpoints.set_aside(skipped)
        return folder
    if not damaged and saved is None:
        return None
    causes = "; ".join(f"{folder.name}: {cause}" for folder, cause in damaged.items())
    raise RlkError(
        f"no whole checkpoint is left in {run.checkpoints} ({causes or f'the one of step {saved} is gone'}). "
        "Restore one, or start again in a new run directory."
    )
