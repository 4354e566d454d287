"""Correct sentences in rounds, with no reference in sight."""

from collections.abc import Iterable, Sequence

from more_itertools import sliced

from trainer.data.rows import Row
from trainer.engine.method import Context, StepOutput
from trainer.methods.gec import alignment, labels, m2, scores
from trainer.methods.gec.corpus import Corpus, Sentence
from trainer.methods.gec.environment import is_too_long
from trainer.methods.gec.settings import TaggerJob
from trainer.methods.gec.spacing import Text
from trainer.methods.gec.tagger import Tagger
from trainer.runs.records import Record

_AT_ONCE = 512


def read_split(job: TaggerJob, split: str, context: Context) -> list[Sentence]:
    return _read_corpus(job, split, context).sentences


def _read_corpus(job: TaggerJob, split: str, context: Context) -> Corpus:
    corpus = job.data.read(split)
    if corpus.skipped:
        context.say(f"{split}: skipped {len(corpus.skipped)} sentences, the first at {corpus.skipped[0]}")
    return corpus


class Corrector:
    def __init__(self, job: TaggerJob, context: Context, tagger: Tagger, splits: Sequence[str]) -> None:
        self._rounds, self._context, self._tagger = job.evaluation.rounds, context, tagger
        self._corpora = {split: _read_corpus(job, split, context) for split in splits}

    def correct(self, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """A sentence is done when a round changes nothing, or would leave it empty or too long."""
        states, active = list(map(alignment.started, sentences)), list(range(len(sentences)))
        for _ in range(self._rounds):
            changed = []
            for place, log_probs in self._tagger.read([states[number] for number in active]):
                number = active[place]
                new = labels.apply(states[number], self._tagger.likeliest(log_probs))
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
            metrics |= m2.m2_scores([*sentences, *unaligned], corrections + self._correct_together(unaligned))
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
