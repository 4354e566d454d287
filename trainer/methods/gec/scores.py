"""The scores of a corpus of corrections. Two different ones are called GLEU."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainer.methods.gec import alignment
from trainer.methods.gec.corpus import Sentence

Corrections = Sequence[Sequence[str]]
_ORDERS, _DRAWS = range(1, 5), 500


def gleu(sentences: Sequence[Sentence], corrections: Corrections) -> float:
    """The JFLEG metric (Napoles et al., 2016), averaged over draws of one reference for each sentence."""
    generator, totals = np.random.default_rng(0), np.zeros((_DRAWS, 2 + 2 * len(_ORDERS)))
    for sentence, correction in zip(sentences, corrections, strict=True):
        counts = np.array([_counts(sentence.source, correction, each) for each in sentence.references])
        totals += counts[generator.integers(len(counts), size=_DRAWS)]
    totals = totals[totals.all(1)]  # the other draws score 0
    length, reference_length, earned, possible = totals[:, 0], totals[:, 1], totals[:, 2::2], totals[:, 3::2]
    brevity = np.minimum(0, 1 - reference_length / length)
    return float(np.exp(brevity + np.log(earned / possible).mean(1)).sum() / _DRAWS)


def _counts(source: Sequence[str], correction: Sequence[str], reference: Sequence[str]) -> list[int]:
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
    """Wu et al. (2016). It ignores the source, so leaving a sentence alone scores well."""
    from nltk.translate.gleu_score import corpus_gleu

    return float(corpus_gleu([each.references for each in sentences], corrections))


def edit_scores(sentences: Sequence[Sentence], corrections: Corrections) -> dict[str, float | None]:
    """Each sentence is held to the reference that shares most edits with it, and then asks for fewest."""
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
