"""The scores of a corpus of corrections: two different ones that are called GLEU, F0.5, and MaxMatch."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from trainer.methods.gec import alignment
from trainer.methods.gec.alignment import distance
from trainer.methods.gec.corpus import GoldEdit, Sentence, Words

Corrections = Sequence[Sequence[str]]
_ORDERS, _DRAWS = range(1, 5), 500
MAX_UNCHANGED_WORDS = 2  # inside one edit
_BETA_SQUARED = 0.25

Node = tuple[int, int]  # how many words of the source and of the correction lie behind
Lattice = dict[Node, dict[Node, bool]]  # the steps out of each node, and whether each keeps a word


def gleu(sentences: Sequence[Sentence], corrections: Corrections) -> float:
    """Return JFLEG's GLEU (Napoles et al., 2016), averaged over draws of one reference for each sentence."""
    generator, totals = np.random.default_rng(0), np.zeros((_DRAWS, 2 + 2 * len(_ORDERS)))
    for sentence, correction in zip(sentences, corrections, strict=True):
        counts = np.array([_gleu_counts(sentence.source, correction, each) for each in sentence.references])
        totals += counts[generator.integers(len(counts), size=_DRAWS)]
    totals = totals[totals.all(1)]  # the other draws score 0
    length, reference_length, earned, possible = totals[:, 0], totals[:, 1], totals[:, 2::2], totals[:, 3::2]
    brevity = np.minimum(0, 1 - reference_length / length)
    return float(np.exp(brevity + np.log(earned / possible).mean(1)).sum() / _DRAWS)


def _gleu_counts(source: Sequence[str], correction: Sequence[str], reference: Sequence[str]) -> list[int]:
    counts = [len(correction), len(reference)]
    for n in _ORDERS:
        given, ours, right = (
            Counter(zip(*(words[i:] for i in range(n)), strict=False))
            for words in (source, correction, reference)
        )
        wrong = Counter({gram: count for gram, count in given.items() if gram not in right})
        counts += [max(0, (ours & right).total() - (ours & wrong).total()), ours.total()]
    return counts


def google_gleu(sentences: Sequence[Sentence], corrections: Corrections) -> float:
    """Return Google's GLEU (Wu et al., 2016). It ignores the source, so changing nothing scores well."""
    from nltk.translate.gleu_score import corpus_gleu

    return float(corpus_gleu([each.references for each in sentences], corrections))


def edit_scores(sentences: Sequence[Sentence], corrections: Corrections) -> dict[str, float | None]:
    """Return the precision, recall and F0.5 of the corrections' edits.

    Each sentence is scored against the reference that shares most edits with it, or in a tie the one with
    fewest.
    """
    right = made = needed = 0
    for sentence, correction in zip(sentences, corrections, strict=True):
        ours, *theirs = (
            Counter(alignment.edits(sentence.source, each)) for each in (correction, *sentence.references)
        )
        closest = max(theirs, key=lambda edits: ((ours & edits).total(), -edits.total()))
        right, made, needed = right + (ours & closest).total(), made + ours.total(), needed + closest.total()
    return {
        "precision": right / made if made else None,
        "recall": right / needed if needed else None,
        "f0.5": 1.25 * right / (made + 0.25 * needed) if made or needed else None,
    }


class Counts(NamedTuple):
    """The numbers of edits that are right, that were made, and that the annotator made."""

    right: int = 0
    made: int = 0
    needed: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(self, other, strict=True)))

    @property
    def f_score(self) -> float:
        weighted = self.made + _BETA_SQUARED * self.needed
        return (1 + _BETA_SQUARED) * self.right / weighted if weighted else 1.0


class _Path(NamedTuple):
    """A path so far. Paths compare by their fields in this order, and the least is best."""

    minus_matches: int = 0
    other_steps: int = 0
    other_edits: int = 0
    matched: tuple[int, ...] = ()


def m2_scores(sentences: Sequence[Sentence], corrections: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return the precision, recall and F0.5 of MaxMatch (Dahlmeier and Ng, 2012), CoNLL-2014's score.

    A correction can be cut into edits in many ways. Each is a path through the lattice of the cheapest
    alignments of source and correction, and the path with the most of an annotator's edits counts. Each
    sentence takes the annotator who gives the best score so far.
    """
    total = Counts()
    for sentence, correction in zip(sentences, map(tuple, corrections), strict=True):
        lattice = _lattice(sentence.source, correction)
        total = max(
            (total.plus(_edit_counts(lattice, correction, gold)) for gold in sentence.gold),
            key=lambda each: (each.f_score, each.right, -each.made - _BETA_SQUARED * each.needed),
        )
    return {
        "m2_precision": total.right / total.made if total.made else 1.0,
        "m2_recall": total.right / total.needed if total.needed else 1.0,
        "m2_f0.5": total.f_score,
    }


def _lattice(source: Words, correction: Words) -> Lattice:
    """Return the steps of every cheapest alignment, with a substitution at a cost of 1 and at one of 2."""
    end = (len(source), len(correction))
    lattice: Lattice = defaultdict(dict, {end: {}})
    band = distance(source, correction)  # no cheapest alignment strays further from the diagonal
    nodes = [(i, j) for i, j in product(range(end[0] + 1), range(end[1] + 1)) if abs(i - j) <= band]
    for substitution in (1, 2):
        cost, cheapest = {(0, 0): 0}, {(0, 0): list[tuple[Node, int]]()}
        for i, j in nodes[1:]:
            is_same = source[i - 1 : i] == correction[j - 1 : j]
            prices = {(i - 1, j): 1, (i, j - 1): 1, (i - 1, j - 1): 0 if is_same else substitution}
            totals = {before: cost[before] + price for before, price in prices.items() if before in cost}
            cost[i, j] = min(totals.values())
            cheapest[i, j] = [(before, prices[before]) for before in totals if totals[before] == cost[i, j]]
        leading_to_the_end = {end}
        for node in reversed(cost):
            for before, price in cheapest[node] if node in leading_to_the_end else ():
                leading_to_the_end.add(before)
                lattice[before][node] = price == 0
    return dict(sorted(lattice.items()))


def _edit_counts(lattice: Lattice, correction: Words, gold: Sequence[GoldEdit]) -> Counts:
    """Find the best path. A state is a node, and the words kept in the open edit, or None between edits."""
    best: dict[Node, dict[int | None, _Path]] = defaultdict(dict, {(0, 0): {None: _Path()}})

    def offer(node: Node, kept: int | None, path: _Path) -> None:
        for state in {kept, None}:  # an edit may end anywhere
            best[node][state] = min(path, best[node].get(state, path))

    for node, steps in lattice.items():
        for kept, path in best[node].items():
            for after, keeps in steps.items():
                longer = path._replace(other_steps=path.other_steps + 1)
                if kept is None and not keeps:
                    offer(after, 0, longer._replace(other_edits=path.other_edits + 1))
                elif kept is not None and kept + keeps <= MAX_UNCHANGED_WORDS:
                    offer(after, kept + keeps, longer)
                else:
                    offer(after, None, longer)
        path = best[node][None]
        for number, after in _gold_edits_from(node, lattice, correction, gold):
            if number not in path.matched:
                offer(
                    after,
                    None,
                    path._replace(minus_matches=path.minus_matches - 1, matched=(*path.matched, number)),
                )
    path = best[max(lattice)][None]
    return Counts(len(path.matched), len(path.matched) + path.other_edits, len(gold))


def _gold_edits_from(
    node: Node, lattice: Lattice, correction: Words, gold: Sequence[GoldEdit]
) -> Iterator[tuple[int, Node]]:
    """Yield the number of each gold edit that the correction makes from a node on, and the node after it."""
    for number, edit in enumerate(gold):
        for words in edit.corrections if edit.start == node[0] else ():
            after = (edit.end, node[1] + len(words))
            if correction[node[1] : after[1]] == words and _is_one_edit(lattice, node, after):
                yield number, after


def _is_one_edit(lattice: Lattice, start: Node, end: Node) -> bool:
    """Return whether some path between two nodes changes a word, and keeps few enough for one edit."""
    reached = {(start, 0, False)}
    while reached:
        reached = {
            (after, kept + keeps, has_changed or not keeps)
            for node, kept, has_changed in reached
            for after, keeps in lattice[node].items()
            if after[0] <= end[0] and after[1] <= end[1] and kept + keeps <= MAX_UNCHANGED_WORDS
        }
        if any(node == end and has_changed for node, _, has_changed in reached):
            return True
    return False
