"""Compare a sentence with its correction: their distance, the marks on its words, and its edits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from rapidfuzz.distance import Indel

from trainer.methods.gec import labels
from trainer.methods.gec.corpus import Sentence
from trainer.methods.gec.labels import APPEND, DELETE, KEEP, REPLACE, START, UNKNOWN, Vocabulary

Mark = Literal["equal", "delete", "insert", "replace"]
_LARGEST_BLOCK = 2500  # pairs of words that are worth comparing


class Edit(NamedTuple):
    """An edit that turns the source's words [start, end) into `words`."""

    start: int
    end: int
    words: tuple[str, ...]


def distance(words: Sequence[str], other: Sequence[str]) -> int:
    """Return the edit distance between two sentences, in words. A substitution counts 2."""
    return Indel.distance(words, other)


def _blocks(source: Sequence[str], target: Sequence[str]) -> Iterator[Edit]:
    """Yield an edit for each stretch between the words of a longest common subsequence."""
    for is_equal, run in groupby(Indel.opcodes(source, target), lambda opcode: opcode.tag == "equal"):
        opcodes = list(run)
        if not is_equal:
            words = tuple(target[opcodes[0].dest_start : opcodes[-1].dest_end])
            yield Edit(opcodes[0].src_start, opcodes[-1].src_end, words)


def marks(words: Sequence[str], reference: Sequence[str]) -> list[Mark]:
    """Return what each word needs to become the reference. An insertion is marked on the word before it.

    Both sentences begin with $START.
    """
    found: list[Mark] = ["equal"] * len(words)
    for start, end, new in _blocks(words[1:], reference[1:]):
        if start == end:
            found[start] = "insert"
        for place in range(start + 1, end + 1):
            found[place] = "replace" if new else "delete"
    return found


def edits(source: Sequence[str], target: Sequence[str]) -> list[Edit]:
    """Return the edits from source to target, in order, each small enough for one label.

    Such an edit adds, drops, replaces or splits one word, or merges two.
    """
    return [edit for block in _blocks(source, target) for edit in _smallest(source, block)]


def _smallest(source: Sequence[str], block: Edit) -> list[Edit]:
    """Split a block into the cheapest series of small edits, in which similar words pair up."""
    old, new = source[block.start : block.end], block.words
    pairs_up = len(old) * len(new) <= _LARGEST_BLOCK
    best: dict[tuple[int, int], tuple[float, tuple[int, int]]] = {(0, 0): (0.0, (0, 0))}
    for i in range(len(old) + 1):
        for j in range(len(new) + 1):
            for taken, given, cost in _moves(old[i : i + 2], new[j : j + 8], pairs_up):
                total, there = best[i, j][0] + cost, (i + taken, j + given)
                if there not in best or total < best[there][0]:
                    best[there] = (total, (i, j))
    found, here = [], (len(old), len(new))
    while here != (0, 0):
        before = best[here][1]
        found.append(Edit(block.start + before[0], block.start + here[0], new[before[1] : here[1]]))
        here = before
    return found[::-1]


def _moves(old: Sequence[str], new: Sequence[str], pairs_up: bool) -> Iterator[tuple[int, int, float]]:
    """Yield each small edit that could come next, as its numbers of old and of new words, and its cost."""
    if old:
        yield 1, 0, 1.0
    if new:
        yield 0, 1, 1.0
    if old and new and pairs_up:
        unlike = Indel.normalized_distance(old[0].lower(), new[0].lower())
        # Punctuation for a word is two errors, and not one.
        yield 1, 1, 0.9 + unlike + (old[0][0].isalnum() != new[0][0].isalnum())
        if len(parts := old[0].split("-")) > 1 and parts == list(new[: len(parts)]):
            yield 1, len(parts), 0.5
        if len(old) == 2 and new[0] in (joint.join(old) for joint in labels.MERGES.values()):
            yield 2, 1, 0.5


def _labels_for(source: Sequence[str], edit: Edit) -> Iterator[str]:
    """Yield the labels that make an edit, the most general first."""
    old, new = source[edit.start : edit.end], edit.words
    if not old:
        yield APPEND + new[0]
    elif not new:
        yield DELETE
    elif len(old) == 2:
        yield from (label for label, joint in labels.MERGES.items() if joint.join(old) == new[0])
    elif len(new) > 1:
        yield labels.SPLIT
    else:
        yield from (label for label, transform in labels.TRANSFORMS.items() if transform(old[0]) == new[0])
        yield REPLACE + new[0]


def target_labels(source: Sequence[str], reference: Sequence[str], vocabulary: Vocabulary) -> list[str]:
    """Return the label to learn for $START and each word. A word that needs several edits gets the first."""
    found = [KEEP] * (len(source) + 1)
    for edit in reversed(edits(source, reference)):
        place = edit.start + (edit.end > edit.start)
        found[place] = next((label for label in _labels_for(source, edit) if label in vocabulary), UNKNOWN)
    return found


def vocabulary_for(sentences: Iterable[Sentence], word_labels: int) -> Vocabulary:
    """Return all wordless labels, and the `word_labels` commonest appends and replacements."""
    counts = Counter(
        next(_labels_for(sentence.source, edit))
        for sentence in sentences
        for reference in dict.fromkeys(sentence.references)
        for edit in edits(sentence.source, reference)
    )
    worded = sorted(counts.keys() - set(labels.WORDLESS), key=lambda label: (-counts[label], label))
    return Vocabulary([*labels.WORDLESS, *worded[:word_labels]])


def started(words: Sequence[str]) -> list[str]:
    return [START, *words]


def marked(source: Sequence[str], target: Sequence[str]) -> str:
    """Return a correction as a word diff, such as `He [-go-]{+goes+} home`."""
    shown, done = [], 0
    for start, end, new in _blocks(source, target):
        dropped = f"[-{' '.join(source[start:end])}-]" if end > start else ""
        shown += [*source[done:start], dropped + (f"{{+{' '.join(new)}+}}" if new else "")]
        done = end
    return " ".join([*shown, *source[done:]])
