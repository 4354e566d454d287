"""Correcting one sentence in rounds, as a Gymnasium environment."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from trainer.methods.gec import alignment, labels
from trainer.methods.gec.alignment import distance, started
from trainer.methods.gec.corpus import Sentence, Words
from trainer.methods.gec.labels import KEEP, START, Vocabulary
from trainer.methods.gec.settings import ReinforceSettings


def is_too_long(length: int, initial: int) -> bool:
    """Return whether a sentence has grown too far beyond its initial length. Both lengths count $START."""
    return length >= max(1.5 * initial, 10)


def _google_gleu(words: Sequence[str], reference: Sequence[str]) -> float:
    from nltk.translate.gleu_score import sentence_gleu  # nltk takes a second to import

    return float(sentence_gleu([reference[1:]], words[1:]))


# How close some words are to a reference, by `algorithm.reward.progress`. Both begin with $START.
_CLOSENESS: dict[str, Callable[[Sequence[str], Sequence[str]], float]] = {
    "distance": lambda words, reference: -distance(words, reference),
    "gaussian": lambda words, reference: math.exp(-(distance(words, reference) ** 2) / (2 * len(reference))),
    "gleu": _google_gleu,
}


class _Sentences(gymnasium.Space[Words]):
    """The space of observations, which are tuples of $START and any words."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, tuple) and x[:1] == (START,) and all(isinstance(word, str) for word in x)

    def sample(self, mask: Any = None, probability: Any = None) -> Words:
        return (
            START,
            *map(str, self.np_random.choice(["the", "cat", "sat", "."], self.np_random.integers(8))),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Sentences)


class CorrectionEnv(gymnasium.Env[Words, Sequence[int]]):
    """An episode corrects one sentence. An action has a label's number for each word, and keeps the rest.

    `info["marks"]` is the mask: what each word needs to become `info["reference"]`, which is drawn once an
    episode. `options={"sentence": n}` picks the sentence; otherwise they come in shuffled passes.
    """

    def __init__(
        self, sentences: Sequence[Sentence], vocabulary: Vocabulary, settings: ReinforceSettings
    ) -> None:
        self.observation_space = _Sentences()
        self.action_space = gymnasium.spaces.Sequence(gymnasium.spaces.Discrete(len(vocabulary)))
        self._sentences, self._vocabulary, self._settings = sentences, vocabulary, settings
        self._pending: list[int] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Words, dict[str, Any]]:
        super().reset(seed=seed)
        number = (options or {}).get("sentence")
        if number is None:
            if seed is not None or not self._pending:
                self._pending = self.np_random.permutation(len(self._sentences)).tolist()
            number = self._pending.pop()
        sentence = self._sentences[number]
        self._words, self._references = started(sentence.source), list(map(started, sentence.references))
        self._reference = self._references[self.np_random.integers(len(self._references))]
        self._initial, self._steps = len(self._words), 0
        return self._observed()

    def step(self, action: Sequence[int]) -> tuple[Words, float, bool, bool, dict[str, Any]]:
        table, before = self._settings.reward, self._words
        chosen = [self._vocabulary.labels[number] for number in action[: len(before)]]
        self._words = after = labels.apply(before, chosen)
        self._steps += 1
        terminated = True
        if after == before:
            left = min(distance(after, each) for each in self._references)
            is_right = left == 0 and set(chosen) <= {KEEP}
            reward = table.correct if is_right else table.fn_penalty - table.distance_penalty * left
        elif len(after) < 3 or is_too_long(len(after), self._initial):
            reward = table.out_of_range_penalty
        else:
            closeness = _CLOSENESS[table.progress]
            reward = max(closeness(after, each) - closeness(before, each) for each in self._references)
            terminated = False
        truncated = not terminated and self._steps >= self._settings.max_episode_steps
        observation, info = self._observed()
        return observation, table.scale * reward, terminated, truncated, info

    def _observed(self) -> tuple[Words, dict[str, Any]]:
        # A sentence that any annotator accepts needs nothing more.
        reference = self._words if self._words in self._references else self._reference
        return tuple(self._words), {
            "reference": tuple(reference),
            "marks": tuple(alignment.marks(self._words, reference)),
        }
