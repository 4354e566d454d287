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


def search(
    words: Sequence[str],
    marks: Sequence[Mark],
    reference: Sequence[str],
    log_probs: np.ndarray,
    vocabulary: Vocabulary,
    generator: np.random.Generator,
    *,
    may_keep: bool,
) -> list[int]:
    """From right to left, each word judged after the edits to its right. `log_probs` is [words, labels]."""
    action = [vocabulary.numbers[KEEP]] * len(log_probs)
    for place in reversed(range(len(log_probs))):
        if marks[place] == "equal":
            continue
        found = helpful(words, place, marks[place], reference, vocabulary)
        numbers = [vocabulary.numbers[label] for label in (found + [KEEP] * may_keep if found else [UNKNOWN])]
        action[place] = numbers[int(draw(log_probs[place, numbers], generator))]
        words = labels.apply_one(words, place, vocabulary.labels[action[place]])
    return action


def draw(log_probs: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """From the softmax of each row, by the Gumbel-max trick."""
    return (log_probs + generator.gumbel(size=log_probs.shape)).argmax(-1)
