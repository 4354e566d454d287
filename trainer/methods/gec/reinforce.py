"""REINFORCE on whole episodes of correction.

    G_t = r_t + gamma * G_(t+1)
    loss = -mean over states of (G - b) * sum over words of log pi(label)

With searched actions nearly every G is positive, so this imitates the search in proportion to its returns.
Sampled actions give the true policy gradient.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from trainer.engine import randomness
from trainer.engine.method import Context, StepOutput
from trainer.methods.gec import alignment, labels
from trainer.methods.gec.alignment import Mark, distance
from trainer.methods.gec.corpus import Words
from trainer.methods.gec.environment import CorrectionEnv
from trainer.methods.gec.labels import APPEND, DELETE, KEEP, REPLACE, UNKNOWN, Vocabulary
from trainer.methods.gec.settings import GecJob
from trainer.methods.gec.training import Labelled, TaggerMethod


@dataclass
class CorrectionEpisode:
    """The rounds of edits that the policy made to one sentence."""

    states: list[Words]  # one more than there are steps
    actions: list[list[int]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # of each whole action
    entropies: list[float] = field(default_factory=list)  # of a state's average word
    truncated: bool = False

    def shown(self) -> str:
        steps = zip(self.states, self.states[1:], self.rewards, strict=False)
        return "\n".join(f"{reward:+g}  {alignment.marked(old[1:], new[1:])}" for old, new, reward in steps)


def returns_of(rewards: Sequence[float], gamma: float) -> list[float]:
    return list(accumulate(reversed(rewards), lambda later, reward: reward + gamma * later))[::-1]


def baselines(returns: Sequence[Sequence[float]]) -> list[float]:
    """Return each episode's baseline: the mean return of the others' states, as its own would add bias."""
    total, count = sum(map(sum, returns)), sum(map(len, returns))
    return [(total - sum(own)) / max(1, count - len(own)) for own in returns]


class Gec(TaggerMethod):
    headline = ("reward", "loss")

    def __init__(self, job: GecJob, context: Context) -> None:
        super().__init__(job, context)
        self.job = job

    def step(self, step: int) -> StepOutput:
        settings, ranks = self.job.algorithm, self.context.ranks
        with self.context.phase("sample"):
            episodes = ranks.concatenate(self.play(step))
        self.context.stop_point()
        self.context.note("samples", [episode.states for episode in episodes])
        self.context.note("rewards", [episode.rewards for episode in episodes])
        returns = [returns_of(episode.rewards, settings.gamma) for episode in episodes]
        subtracted = baselines(returns) if settings.baseline else [0.0] * len(episodes)
        states = [
            Labelled(state, action, value - baseline)
            for episode, values, baseline in zip(episodes, returns, subtracted, strict=True)
            for state, action, value in zip(episode.states, episode.actions, values, strict=False)
        ]
        with self.context.phase("train"):
            for share in self.context.shares(states):
                self.accumulate(share, len(states))
            update = self.update(step)
        return self._report(step, episodes, [value for values in returns for value in values], update)

    def play(self, step: int) -> list[CorrectionEpisode]:
        """Return this rank's episodes of a step."""
        return [episode for share in self.shares_of(step) for episode in self._play_side_by_side(step, share)]

    def _play_side_by_side(self, step: int, share: Sequence[tuple[int, int]]) -> list[CorrectionEpisode]:
        """Play some episodes together, so that a round tags all their unfinished sentences in one batch."""
        settings, vocabulary = self.job.algorithm, self.tagger.vocabulary
        environments, episodes, infos = [], [], []
        for place, number in share:
            environments.append(CorrectionEnv(self.sentences, vocabulary, settings))
            seed = randomness.seed_for(self.job.seed, "episode", step, place)
            state, info = environments[-1].reset(seed=seed, options={"sentence": number})
            episodes.append(CorrectionEpisode([state]))
            infos.append(info)
        active = list(range(len(episodes)))
        while active:
            going_on = []
            for place, read in self.tagger.read([episodes[n].states[-1] for n in active]):
                n, log_probs = active[place], read.numpy()
                episode, generator = episodes[n], environments[n].np_random
                if settings.actions != "sample":
                    seen = (episode.states[-1], infos[n]["marks"], infos[n]["reference"], log_probs)
                    action = search(
                        *seen,
                        vocabulary,
                        generator,
                        may_keep=settings.search_keep,
                        only_closest=settings.actions == "closest",
                    )
                else:
                    action = draw(log_probs, generator).tolist()
                state, reward, terminated, episode.truncated, infos[n] = environments[n].step(action)
                episode.states.append(state)
                episode.actions.append(action)
                episode.rewards.append(reward)
                episode.log_probs.append(float(log_probs[range(len(action)), action].sum()))
                episode.entropies.append(-(read.exp() * read).sum(1).mean().item())
                if not (terminated or episode.truncated):
                    going_on.append(n)
            active = sorted(going_on)
        return episodes

    def _report(
        self, step: int, episodes: list[CorrectionEpisode], returns: list[float], update: dict[str, float]
    ) -> StepOutput:
        """Return the step's metrics, which are means over its episodes, and its samples.

        `reward` is an episode's summed reward, and `last_reward` that of its last step. `episode_length`
        counts its steps, and `length_change` is the share by which its sentence has grown.
        """
        mean = statistics.fmean
        spread = {
            "rewards": [reward for episode in episodes for reward in episode.rewards],
            "returns": returns,
            "log_probs": [value for episode in episodes for value in episode.log_probs],
            "entropies": [value for episode in episodes for value in episode.entropies],
            "episode_lengths": [float(len(episode.rewards)) for episode in episodes],
            "sentence_lengths": [
                float(len(state) - 1) for episode in episodes for state in episode.states[:-1]
            ],
        }
        metrics = {
            "reward": mean(sum(episode.rewards) for episode in episodes),
            "last_reward": mean(episode.rewards[-1] for episode in episodes),
            "episode_length": mean(spread["episode_lengths"]),
            "truncated": mean(episode.truncated for episode in episodes),
            "length_change": mean(len(each.states[-1]) / len(each.states[0]) - 1 for each in episodes),
            "entropy": mean(spread["entropies"]),
        }
        samples = [
            {
                "prompt": " ".join(each.states[0][1:]),
                "completion": " ".join(each.states[-1][1:]),
                "reward": sum(each.rewards),
            }
            for each in episodes
        ]
        report = StepOutput({**metrics, **update}, samples)
        if step % self.job.algorithm.log_every == 0:
            report.histograms, report.texts = spread, {"episode": episodes[0].shown()}
        return report


def helpful(
    words: Sequence[str], place: int, mark: Mark, reference: Sequence[str], vocabulary: Vocabulary
) -> list[str]:
    """Return the labels that a word's mark allows, and that each bring the sentence closer to the reference.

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
    """Return a label's number for each word, drawn by the policy from among the labels that help.

    It goes from right to left, and judges each word after the edits to its right. `log_probs` is [words,
    labels].
    """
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
    """Draw an index from the softmax of each row, by the Gumbel-max trick."""
    return (log_probs + generator.gumbel(size=log_probs.shape)).argmax(-1)
