"""Halve the micro-batch after a step has run out of memory.

A rank that runs out leaves the others waiting in a collective call, perhaps after some of the step's updates.
So it leaves a note and ends the attempt. The next start enters the step in `train.halve_micro_batch_at`, and
comes to it again from the newest checkpoint. Earlier steps keep their size, so the result does not depend on
when checkpoints were saved, and a rerun of the lock repeats it.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from trainer.engine.distributed.ranks import PeerLostError
from trainer.engine.method import Context
from trainer.runs import files
from trainer.runs.directory import RunDirectory

SETTING = "train.halve_micro_batch_at"
_FEWEST_TOKENS = 256
# The memory of these does not depend on the micro-batch.
_OTHER_PHASES = ("sample", "sample/sync", "reward", "update")


class MicroBatchTooLargeError(PeerLostError):
    """This rank has run out of memory, and the ranks are to start again with a smaller micro-batch."""


class MicroBatchSchedule:
    """The micro-batch of each step: that of the `context`, halved at each of some steps."""

    def __init__(self, context: Context, halved_at: Sequence[int], stage: RunDirectory | None) -> None:
        """With a `stage` to leave a note in, running out of memory adds a further step."""
        self._context, self._halved_at, self._stage = context, list(halved_at), stage
        self._size, self._tokens = context.micro_batch_size, context.micro_batch_tokens

    def apply(self, step: int) -> None:
        """Set the context's micro-batch for a step, and for the evaluation after it."""
        halvings = sum(start <= step for start in self._halved_at)
        self._context.micro_batch_size = max(1, self._size >> halvings)
        self._context.micro_batch_tokens = self._tokens and max(1, self._tokens >> halvings)

    def recover(self, error: Exception, step: int) -> None:
        """Raise `MicroBatchTooLargeError` if a smaller micro-batch may avoid this error of a step."""
        size, tokens = self._context.micro_batch_size, self._context.micro_batch_tokens
        can_shrink = tokens // 2 >= _FEWEST_TOKENS if tokens else size > 1
        in_a_pass = self._context.failed_phase not in _OTHER_PHASES
        if self._stage and can_shrink and in_a_pass and _is_out_of_memory(error):
            files.write_json(_note(self._stage), {"before": self._halved_at, "step": step})
            smaller = f"{tokens // 2} tokens" if tokens else f"size {size // 2}"
            raise MicroBatchTooLargeError(
                f"step {step} ran out of memory, and is repeated with micro-batches of {smaller}"
            ) from error


def with_noted_step(halved_at: Sequence[int], stage: RunDirectory) -> list[int]:
    """Return the steps at which to halve, with the one that has just run out of memory, if any has."""
    note = files.read_json(_note(stage))
    return sorted([*halved_at, note["step"]]) if note.get("before") == list(halved_at) else list(halved_at)


def forget_note(stage: RunDirectory) -> None:
    """Remove the note, once the lock holds its step."""
    _note(stage).unlink(missing_ok=True)


def _note(stage: RunDirectory) -> Path:
    return stage.path / ".out-of-memory.json"


def _is_out_of_memory(error: Exception) -> bool:
    # The allocator of a CPU raises a plain `RuntimeError`, and so does cuBLAS.
    signs = ("DefaultCPUAllocator: can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
