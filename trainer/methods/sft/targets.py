"""From rows to token sequences to learn: one for each reference of a prompt, and one for a dialogue."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.data.rows import Row
from trainer.engine.method import Context
from trainer.methods.sft.settings import SftJob
from trainer.text.data.dataset import group_of
from trainer.text.data.rendering import Renderer
from trainer.text.types import Example, Group


@dataclass(frozen=True)
class Target:
    """One token sequence to learn, and the row that it comes from."""

    row: Row
    group: Group  # with one completion
    # A dialogue's earlier answers, if its template leaves no one sequence that holds them all.
    earlier: tuple[Group, ...] = ()

    @property
    def groups(self) -> tuple[Group, ...]:
        """All of the target's sequences, which are learned in the same step."""
        return (*self.earlier, self.group)


def targets_of(
    examples: Sequence[Example], job: SftJob, renderer: Renderer, context: Context, split: str | None
) -> list[Target]:
    """Return the examples' targets. If `split` is given, tell the user how many of them were cut."""
    targets, cut = [], 0
    for example in examples:
        for sequences in job.encode_targets(renderer, example.row, example.ids):
            *earlier, last = map(group_of, sequences)
            targets.append(Target(example.row, last, tuple(earlier)))
            cut += any(each.is_cut for each in sequences)
    if cut and split:
        context.say(
            f"{split}: cut {cut} of {len(targets)} completions to {job.data.max_completion_tokens} tokens"
        )
    return targets


def count_targets(row: Row) -> int:
    """Return how many targets a row gives, without tokenising it."""
    return len(row["references"])
