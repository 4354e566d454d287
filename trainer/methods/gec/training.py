"""Supervised training of a tagger, and what REINFORCE shares with it.

Both filter the training sentences, and then raise the weighted log-probability of some labels.
"""

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from rapidfuzz.distance import Indel

from trainer.engine import randomness
from trainer.engine.method import Context, Exported, Method, StepOutput
from trainer.engine.optimizer import Optimizer
from trainer.errors import InputError
from trainer.methods.gec import alignment, labels
from trainer.methods.gec.corpus import Sentence, Words
from trainer.methods.gec.labels import KEEP, UNKNOWN, Vocabulary
from trainer.methods.gec.settings import GecSftJob, SentenceFilter, TaggerJob
from trainer.methods.gec.tagger import Corrector, Tagger, read_split
from trainer.pretrained import PretrainedSource

_SENTENCES_IN_A_PASS = {"cpu": 16, "cuda": 64}


class Labelled(NamedTuple):
    """A sentence's words, a label for each, and the weight of their log-probability in the loss."""

    state: Sequence[str]
    labels: Sequence[int]
    weight: float


class TaggerMethod(Method):
    """The base of `gec-sft` and `gec`: a tagger, its two optimisers, evaluation and export."""

    libraries = ("lemminflect", "nltk", "rapidfuzz")

    def __init__(self, job: TaggerJob, context: Context) -> None:
        self._job, self.context = job, context
        given = read_split(job, "train", context)
        self.sentences = _some(filtered(given, job.data.filter))
        self.tagger = Tagger(PretrainedSource.of(job.model), job.model, context, self._new_vocabulary)
        if job.model.labels and self._new_vocabulary().labels != self.tagger.vocabulary.labels:
            raise InputError(f"model.labels: {job.model.name} is trained on other labels, which it must keep")
        context.say(f"{len(self.tagger.vocabulary)} labels")
        if job.data.filter.solvable:
            self.sentences = _some([each for each in self.sentences if self._is_solvable(each)])
        if len(self.sentences) < len(given):
            context.say(f"data.filter keeps {len(self.sentences)} of {len(given)} training sentences")
        self.corrector = Corrector(job, context, self.tagger, job.eval_splits())
        model, head_lr = self.tagger.model, job.algorithm.head_lr
        for_head = job.optimizer if head_lr is None else job.optimizer.model_copy(update={"lr": head_lr})
        self.encoder = Optimizer(model.base_model.named_parameters(), job, context)
        self.head = Optimizer(model.classifier.named_parameters(), job, context, for_head)
        self.parts = {"tagger": model, "optimizer": self.encoder, "head_optimizer": self.head}
        self.train_rows = len(self.sentences)

    def _is_solvable(self, sentence: Sentence) -> bool:
        self.context.ranks.on_progress()
        return is_solvable(sentence, self.tagger.vocabulary)

    def _new_vocabulary(self) -> Vocabulary:
        settings = self._job.model
        if settings.labels:
            return Vocabulary.read(Path(settings.labels))
        return alignment.vocabulary_for(self.sentences, settings.max_word_labels)

    def auto_micro_batch_size(self) -> int:
        return _SENTENCES_IN_A_PASS[self.context.device.type]

    def shares_of(self, step: int) -> Iterator[Sequence[tuple[int, int]]]:
        """Yield this rank's shares of a step's batch, as pairs of a place in it and a sentence's number."""
        job = self._job
        rows = randomness.batch_rows(job.seed, step, job.train.batch_size, self.train_rows)
        self.context.note("data", [self.sentences[row].record() for row in rows])
        return self.context.shares(list(enumerate(rows)))

    def accumulate(self, mine: Sequence[Labelled], in_step: int, *, frozen: bool = False) -> None:
        """Add the gradient of this rank's states. `in_step` counts the states of all ranks.

        loss = -mean(weight * sum over words of log p(label))
        """
        job = self._job
        self.tagger.model.train(job.model.dropout > 0)
        key = (job.seed, "dropout", self.context.steps_done) if job.model.dropout else ()
        for numbers in self.tagger.passes([each.state for each in mine]):
            batch, total = [mine[number] for number in numbers], torch.zeros((), device=self.context.device)
            found = self.tagger.log_probs([each.state for each in batch], frozen=frozen, key=key)
            counts = list(map(len, found))
            labels = [
                label for each, count in zip(batch, counts, strict=True) for label in each.labels[:count]
            ]
            # One copy for the pass, since each copy waits for the device.
            chosen = torch.tensor(labels, device=total.device).split(counts)
            for each, log_probs, own in zip(batch, found, chosen, strict=True):
                total = total - each.weight * log_probs.gather(1, own[:, None]).sum()
            self.head.backward(total / in_step)

    def update(self, step: int, *, frozen: bool = False) -> dict[str, float]:
        head = self.head.step(step)
        encoder = {"grad_norm": 0.0, "lr": 0.0} if frozen else self.encoder.step(step)
        norm = math.hypot(head["grad_norm"], encoder["grad_norm"])
        return {"loss": head["loss"], "grad_norm": norm, "lr": encoder["lr"], "head_lr": head["lr"]}

    def evaluate(self, split: str) -> StepOutput:
        return self.corrector.evaluate(split)

    def export(self, folder: Path) -> None:
        self.tagger.save(folder)

    @classmethod
    def open_export(cls, job: TaggerJob, context: Context, folder: Path, splits: Sequence[str]) -> Exported:
        context.fit_micro_batch(job.train.micro_batch_size, _SENTENCES_IN_A_PASS[context.device.type])
        source = PretrainedSource(str(folder), trust_remote_code=job.model.trust_remote_code)
        tagger = Tagger(source, job.model, context, lambda: Vocabulary.read(folder / "labels.txt"))
        return Corrector(job, context, tagger, splits)


def _some(sentences: list[Sentence]) -> list[Sentence]:
    if not sentences:
        raise InputError("data.filter leaves no training sentence")
    return sentences


def filtered(sentences: Sequence[Sentence], settings: SentenceFilter) -> list[Sentence]:
    """Return the sentences that pass `data.filter`, apart from `solvable`. Every seed keeps the same ones."""
    passing = [sentence for sentence in sentences if _passes(sentence, settings)]
    correct = [number for number, each in enumerate(passing) if each.source in each.references]
    dropped = random.Random(0).sample(
        correct, round(len(correct) * (1 - settings.correct_examples_percent / 100))
    )
    return [passing[number] for number in sorted(set(range(len(passing))).difference(dropped))]


def _passes(sentence: Sentence, settings: SentenceFilter) -> bool:
    if not settings.min_words <= len(sentence.source) <= (settings.max_words or len(sentence.source)):
        return False
    text = " ".join(sentence.source)
    similarities = (Indel.normalized_similarity(text, " ".join(each)) for each in sentence.references)
    return not settings.min_similarity or statistics.fmean(similarities) >= settings.min_similarity


def is_solvable(sentence: Sentence, vocabulary: Vocabulary) -> bool:
    """Return whether rounds of the vocabulary's labels can turn a sentence into one of its references."""
    return any(_reaches(sentence.source, reference, vocabulary) for reference in sentence.references)


def _reaches(words: Sequence[str], reference: Words, vocabulary: Vocabulary) -> bool:
    for _ in range(len(words) + len(reference) + 1):  # a round mends at least one word
        needed = alignment.target_labels(words, reference, vocabulary)
        if UNKNOWN in needed or set(needed) == {KEEP}:
            break
        words = labels.apply(alignment.started(words), needed)[1:]
    return tuple(words) == reference


class GecSft(TaggerMethod):
    """Trains by cross-entropy on the labels that align each sentence with one of its references."""

    headline = ("loss",)

    def __init__(self, job: GecSftJob, context: Context) -> None:
        super().__init__(job, context)
        self.job = job

    def step(self, step: int) -> StepOutput:
        job, vocabulary, mine = self.job, self.tagger.vocabulary, []
        frozen = (step - 1) * job.train.batch_size < job.algorithm.frozen_epochs * self.train_rows
        for share in self.shares_of(step):
            labelled = [self._labelled(step, place, number) for place, number in share]
            self.accumulate(labelled, job.train.batch_size, frozen=frozen)
            mine += labelled
        update = self.update(step, frozen=frozen)
        targets = self.context.ranks.concatenate([vocabulary.labels[n] for each in mine for n in each.labels])
        edits = len(targets) - targets.count(KEEP)
        return StepOutput({**update, "unknown_edits": targets.count(UNKNOWN) / edits if edits else None})

    def _labelled(self, step: int, place: int, number: int) -> Labelled:
        sentence, vocabulary = self.sentences[number], self.tagger.vocabulary
        drawn = randomness.generator(self.job.seed, "reference", step, place).integers(
            len(sentence.references)
        )
        labels = alignment.target_labels(sentence.source, sentence.references[drawn], vocabulary)
        return Labelled(
            alignment.started(sentence.source), [vocabulary.numbers[each] for each in labels], 1.0
        )
