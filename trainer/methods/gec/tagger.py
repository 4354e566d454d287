"""The tagger that gives each word an edit label, and the corrector that applies its labels in rounds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from more_itertools import sliced
from torch import Tensor, nn
from transformers import AutoModelForTokenClassification

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.engine.method import Context, StepOutput
from trainer.errors import InputError
from trainer.methods.gec import alignment, labels, scores
from trainer.methods.gec.corpus import Corpus, Sentence, Text
from trainer.methods.gec.environment import is_too_long
from trainer.methods.gec.labels import APPEND, KEEP, Vocabulary
from trainer.methods.gec.settings import TaggerJob, TaggerSettings
from trainer.pretrained import PretrainedSource
from trainer.rl.dropout import KeyedDropout
from trainer.runs.records import Record

_AT_ONCE = 512


class Tagger:
    """An encoder with one linear layer that labels each word. It is a transformers token classifier."""

    def __init__(
        self,
        source: PretrainedSource,
        settings: TaggerSettings,
        context: Context,
        new_vocabulary: Callable[[], Vocabulary],
    ) -> None:
        """Load a trained tagger, or a bare encoder, whose labels `new_vocabulary` is then called to give."""
        self._context, config = context, source.config()
        self._tokenizer = source.tokenizer(add_prefix_space=True)
        if self._tokenizer.cls_token is None:
            raise InputError(f"{source.name} is not an encoder such as BERT or RoBERTa")
        is_trained = config.id2label.get(0) == KEEP
        self.vocabulary = (
            Vocabulary(config.id2label[n] for n in range(config.num_labels))
            if is_trained
            else new_vocabulary()
        )
        self.model = source.model(
            AutoModelForTokenClassification,
            context.device,
            unused=() if is_trained else ("classifier.",),
            id2label=dict(enumerate(self.vocabulary.labels)),
            label2id=self.vocabulary.numbers,
            ignore_mismatched_sizes=not is_trained,
        )
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = settings.dropout
        self.model.get_input_embeddings().requires_grad_(not settings.freeze_embeddings)
        # RoBERTa keeps two of its positions for padding.
        self._limit = min(
            self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 514) - 2
        )
        fits = [label == KEEP or label.startswith(APPEND) for label in self.vocabulary.labels]
        self._fits_start = torch.tensor(fits)

    def passes(self, states: Sequence[Sequence[str]]) -> Iterator[list[int]]:
        """Yield the states' numbers in micro-batches of similar length."""
        by_length = sorted(range(len(states)), key=lambda n: len(states[n]))
        return map(list, self._context.micro_batches(by_length))

    def log_probs(
        self, states: Sequence[Sequence[str]], *, frozen: bool = False, key: tuple[int | str, ...] = ()
    ) -> list[Tensor]:
        """Return each state's [words, labels] log-probabilities, for $START and the words that fit.

        A word's vector is the mean of its pieces, and that of $START is the encoder's own first token. With a
        `key`, a state's dropout masks depend only on that and on its words.
        """
        context = self._context
        encoded = self._tokenizer(
            [list(state[1:]) for state in states],
            is_split_into_words=True,
            split_special_tokens=True,
            truncation=True,
            max_length=self._limit,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )
        owners = torch.tensor(
            [
                [0, *(-1 if word is None else word + 1 for word in encoded.word_ids(row)[1:])]
                for row in range(len(states))
            ]
        )
        counts = (owners.amax(1) + 1).tolist()
        belongs = (owners[:, None, :] == torch.arange(max(counts))[:, None]).float().to(context.device)

        def dropout(part: str, lengths: list[int]) -> AbstractContextManager[object]:
            if not key:
                return nullcontext()
            seeds = [randomness.seed_for(*key, part, *state) for state in states]
            return KeyedDropout(seeds, lengths, context.device, randomness.seed_for(*key, part))

        with (
            dropout("encoder", encoded["attention_mask"].sum(1).tolist()),
            context.autocast(),
            torch.set_grad_enabled(torch.is_grad_enabled() and not frozen),
        ):
            hidden = self.model.base_model(**encoded.to(context.device)).last_hidden_state
        means = belongs @ hidden.float() / belongs.sum(2, keepdim=True).clamp(min=1)
        if key:
            with dropout("head", counts):
                means = self.model.dropout(means)
        words = torch.cat([own[:count] for own, count in zip(means, counts, strict=True)])
        return list(
            self.model.classifier(words if key else self.model.dropout(words)).log_softmax(-1).split(counts)
        )

    @torch.no_grad()
    def read(self, states: Sequence[Sequence[str]]) -> Iterator[tuple[int, Tensor]]:
        """Yield each state's number with its log-probabilities on the CPU, without dropout."""
        self.model.eval()
        for numbers in self.passes(states):
            found = self.log_probs([states[n] for n in numbers])
            # One copy for the pass, since each copy waits for the device.
            yield from zip(numbers, torch.cat(found).cpu().split(list(map(len, found))), strict=True)

    def likeliest(self, log_probs: Tensor) -> list[str]:
        log_probs = log_probs.cpu()
        first = log_probs[0].masked_fill(~self._fits_start, -torch.inf).argmax()
        return [self.vocabulary.labels[number] for number in (int(first), *log_probs[1:].argmax(-1).tolist())]

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        (folder / "labels.txt").write_text("".join(f"{label}\n" for label in self.vocabulary.labels), "utf-8")


def read_split(job: TaggerJob, split: str, context: Context) -> list[Sentence]:
    return _read_corpus(job, split, context).sentences


def _read_corpus(job: TaggerJob, split: str, context: Context) -> Corpus:
    corpus = job.data.read(split)
    if corpus.skipped:
        context.say(f"{split}: skipped {len(corpus.skipped)} sentences, the first at {corpus.skipped[0]}")
    return corpus


class Corrector:
    """Corrects sentences in rounds, with no reference in sight, for evaluation and prediction."""

    def __init__(self, job: TaggerJob, context: Context, tagger: Tagger, splits: Sequence[str]) -> None:
        self._rounds, self._context, self.tagger = job.evaluation.rounds, context, tagger
        self._corpora = {split: _read_corpus(job, split, context) for split in splits}

    def correct(self, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """Return the corrected sentences. Each is done when a round leaves it the same, empty or too long."""
        states, active = list(map(alignment.started, sentences)), list(range(len(sentences)))
        for _ in range(self._rounds):
            changed = []
            for place, log_probs in self.tagger.read([states[number] for number in active]):
                number = active[place]
                new = labels.apply(states[number], self.tagger.likeliest(log_probs))
                if (
                    new != states[number]
                    and new[1:]
                    and not is_too_long(len(new), len(sentences[number]) + 1)
                ):
                    states[number] = new
                    changed.append(number)
            active = sorted(changed)
        return [state[1:] for state in states]

    def evaluate(self, split: str) -> StepOutput:
        sentences, unaligned = self._corpora[split].sentences, self._corpora[split].unaligned
        sources, corrections = [sentence.source for sentence in sentences], self._correct_together(sentences)
        pairs = list(zip(sentences, corrections, strict=True))
        metrics = {
            "gleu": scores.gleu(sentences, corrections),
            "gleu_unchanged": scores.gleu(sentences, sources),
            "google_gleu": scores.google_gleu(sentences, corrections),
            **scores.edit_scores(sentences, corrections),
            "changed": sum(tuple(new) != sentence.source for sentence, new in pairs) / len(pairs),
        }
        if all(sentence.gold for sentence in sentences):
            metrics |= scores.m2_scores(
                [*sentences, *unaligned], corrections + self._correct_together(unaligned)
            )
        records = [
            {
                "prompt": " ".join(sentence.source),
                "completion": " ".join(new),
                "references": sentence.record()["references"],
            }
            for sentence, new in pairs
        ]
        return StepOutput(metrics, records)

    def _correct_together(self, sentences: Sequence[Sentence]) -> list[list[str]]:
        """Return the corrections of all the sentences on every rank, which share the work."""
        context, corrections = self._context, []
        for part in sliced([sentence.source for sentence in sentences], _AT_ONCE * context.ranks.world_size):
            mine = [each for share in context.shares(part, _AT_ONCE // 8) for each in self.correct(share)]
            corrections += context.ranks.concatenate(mine)
            context.stop_point()
        return corrections

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        given = [_text_of(row) for row in rows]
        for lines in sliced(given, _AT_ONCE):
            texts = list(map(Text.of, lines))
            corrections = iter(self.correct([sentence for text in texts for sentence in text.sentences()]))
            for line, text in zip(lines, texts, strict=True):
                words = [word for _ in text.sentences() for word in next(corrections)]
                edits = alignment.edits(text.words, words)
                yield {
                    "source": line,
                    "text": text.rewritten(edits),
                    "marked": alignment.marked(text.words, words),
                    "edits": [
                        {"word": start, "from": " ".join(text.written[start:end]), "to": " ".join(new)}
                        for start, end, new in edits
                    ],
                }


def _text_of(given: Record) -> str:
    row = given if isinstance(given, Row) else Row(given, "the input")
    text = row["prompt"] if "prompt" in row else row.need("text")
    if not isinstance(text, str):
        raise row.error(f"the text is {text!r:.40}, where words belong")
    return text
