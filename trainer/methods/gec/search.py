"""Choose labels with the reference in sight: the policy picks only among those that help."""

from collections.abc import Sequence

import numpy as np

from trainer.methods.gec import labels
from trainer.methods.gec.alignment import Mark, distance
from trainer.methods.gec.labels import APPEND, DELETE, KEEP, REPLACE, UNKNOWN, Vocabulary


def helpful(
    words: Sequence[str], place: int, mark: Mark, reference: Sequence[str], vocabulary: Vocabulary
) -> list[str]:
    """The labels that the mark allows, and that alone bring the words closer to the reference.

    Only the reference's own words can do that, so the rest of the vocabulary is never tried.
    """
    wanted = dict.fromkeys(reference[1:])
    allowed = [DELETE] if mark == "delete" else [APPEND + word for word in wanted]
    if mark == "replace":
        allowed += [*(REPLACE + word for word in wanted), *labels.WORDLESS, labels.SWAP]
    now = distance(words, reference)
    return [
        label
        for label in allowed
        if label in vocabulary and distance(labels.apply_one(words, place, label), reference) < now
    ]


def closest(words: Sequence[str], place: int, found: Sequence[str], reference: Sequence[str]) -> list[str]:
    """Return those of some labels that leave the words closest to the reference.

    Deleting a wrong word helps too, but by half as much as mending it. A policy that is offered both learns
    whichever it likes already, and so never learns to replace or inflect.
    """
    left = {label: distance(labels.apply_one(words, place, label), reference) for label in found}
    return [label for label in found if left[label] == min(left.values())]


def search(
    words: Sequence[str],
    marks: Sequence[Mark],
    reference: Sequence[str],
    log_probs: np.ndarray,
    vocabulary: Vocabulary,
    generator: np.random.Generator,
    *,
    may_keep: bool,
    only_closest: bool = False,
) -> list[int]:
    """From right to left, each word judged after the edits to its right. `log_probs` is [words, labels]."""
    action = [vocabulary.numbers[KEEP]] * len(log_probs)
    for place in reversed(range(len(log_probs))):
        if marks[place] == "equal":
            continue
        found = helpful(words, place, marks[place], reference, vocabulary)
        if only_closest:
            found = closest(words, place, found, reference)
        numbers = [vocabulary.numbers[label] for label in (found + [KEEP] * may_keep if found else [UNKNOWN])]
        action[place] = numbers[int(draw(log_probs[place, numbers], generator))]
        words = labels.apply_one(words, place, vocabulary.labels[action[place]])
    return action


def draw(log_probs: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """From the softmax of each row, by the Gumbel-max trick."""
    return (log_probs + generator.gumbel(size=log_probs.shape)).argmax(-1)
