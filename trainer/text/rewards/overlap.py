"""Scores of a completion against its references, each from the standard library for it.

The libraries are optional, so each is imported by the score that uses it.
"""

from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

from transformers import AutoModel

from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.pretrained import PretrainedSource
from trainer.text.config.references import references_of
from trainer.text.config.scores import BertScoreSettings, MeteorSettings, RougeSettings, SacrebleuSettings
from trainer.text.data.reasoning import split_reasoning
from trainer.text.rewards.batch import RewardBatch


class AgainstReferences:
    """The base of the scores that compare each completion with its row's references."""

    def __call__(self, batch: RewardBatch) -> list[float]:
        return [self.score(*pair) for pair in zip(*stripped(batch), strict=True)]

    def score(self, text: str, references: list[str]) -> float:
        """Return one completion's score against its references."""
        raise NotImplementedError


def stripped(batch: RewardBatch) -> tuple[list[str], list[list[str]]]:
    """Return the completions and their references, without reasoning or the white space around them."""
    references = [
        [split_reasoning(each).rest.strip() or each.strip() for each in references_of(row)]
        for row in batch.rows
    ]
    return [text.strip() for text in batch.answers], references


class Rouge(AgainstReferences):
    """This scores ROUGE F1 with stemming, against the best reference."""

    def __init__(self, settings: RougeSettings) -> None:
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer

        self._kind = settings.type
        # Left to make this tokenizer itself, the scorer logs it, which configures Python's root logger.
        self._scorer = RougeScorer([self._kind], tokenizer=DefaultTokenizer(use_stemmer=True))

    def score(self, text: str, references: list[str]) -> float:
        return float(self._scorer.score_multi(references, text)[self._kind].fmeasure)


class Sacrebleu(AgainstReferences):
    """This scores BLEU, chrF or TER, divided by 100."""

    def __init__(self, settings: SacrebleuSettings) -> None:
        from sacrebleu.metrics import BLEU, CHRF, TER

        self._corpus = {"bleu": BLEU, "chrf": CHRF, "ter": TER}[settings.type]()
        # Without `effective_order`, a sentence of three words would score 0 for having no 4-gram.
        self._sentence = BLEU(effective_order=True) if settings.type == "bleu" else self._corpus

    def score(self, text: str, references: list[str]) -> float:
        return self._sentence.sentence_score(text, references).score / 100

    def corpus(self, batch: RewardBatch) -> float:
        """Return the score from the counts of all sentences together, which is not the mean of theirs."""
        texts, references = stripped(batch)
        streams: Any = list(zip_longest(*references))  # None where a row has fewer references
        return self._corpus.corpus_score(texts, streams).score / 100


class Meteor(AgainstReferences):
    """This scores METEOR with nltk, optionally counting WordNet's synonyms as matches."""

    def __init__(self, settings: MeteorSettings) -> None:
        from nltk.corpus import wordnet
        from nltk.tokenize import NLTKWordTokenizer
        from nltk.translate.meteor_score import meteor_score

        self._meteor, self._words = meteor_score, NLTKWordTokenizer().tokenize
        self._wordnet = wordnet if settings.synonyms else SimpleNamespace(synsets=lambda word: [])
        try:
            self._wordnet.synsets("word")
        except LookupError:
            raise InputError(
                "meteor needs WordNet for its synonyms: run `python -m nltk.downloader wordnet`, "
                "or write `{type: meteor, synonyms: false}`"
            ) from None

    def score(self, text: str, references: list[str]) -> float:
        return self._meteor(
            [self._words(each) for each in references], self._words(text), wordnet=self._wordnet
        )


class BertScore(AgainstReferences):
    """This scores BERTScore F1 against the best reference, without idf weights or a baseline."""

    def __init__(self, settings: BertScoreSettings, context: Context) -> None:
        from torchmetrics.functional.text import bert_score

        source = PretrainedSource(settings.model, settings.revision, settings.trust_remote_code)
        config, tokenizer = source.config(), source.tokenizer()
        if (settings.layer or 0) > config.num_hidden_layers:
            raise InputError(f"bertscore: {settings.model} has only {config.num_hidden_layers} layers")
        self._bert_score = bert_score
        self._options = {
            "model": source.model(AutoModel, context.device, unused=("pooler.",)),
            "user_tokenizer": tokenizer,
            "num_layers": settings.layer,
            "device": context.device,
            "max_length": min(tokenizer.model_max_length, config.max_position_embeddings, 512),
            "truncation": True,
        }

    def score(self, text: str, references: list[str]) -> float:
        if not text:
            return 0.0
        # One completion a call: torchmetrics 1.9 sorts both sides by length and does not restore their
        # order, so within a batch it pairs completions with other rows' references.
        return self._bert_score([text] * len(references), references, **self._options)["f1"].max().item()
