"""The rewards of completions."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.text.config.scores import AnyReward
from trainer.text.rewards import overlap, rules
from trainer.text.rewards.batch import PythonFunction, RewardBatch
from trainer.text.rewards.classifier import Classifier
from trainer.text.rewards.code import Code
from trainer.text.rewards.gym import ReasoningGym
from trainer.text.rewards.judge import Judge
from trainer.text.rewards.rules import MathAnswer
from trainer.usercode import isolation
from trainer.usercode.rewards import Scored, WeightedSum, mean, mean_of_each_source

RewardFunction = Callable[[RewardBatch], Sequence[float | None]]


def scorer_for(entry: AnyReward, context: Context) -> RewardFunction:
    """Return the function that scores completions for an entry of `rewards` or `metrics`."""
    match entry.type:
        case "classifier":
            return Classifier(entry, context)
        case "python":
            return PythonFunction(entry)
        case "regex":
            return rules.Regex(entry)
        case "repetition_penalty":
            return rules.RepetitionPenalty(entry)
        case "length":
            return rules.Length(entry)
        case "exact_match":
            return rules.ExactMatch()
        case "numeric_answer":
            return rules.NumericAnswer()
        case "math_answer":
            return MathAnswer(entry, context)
        case "reasoning_gym":
            return ReasoningGym(entry, context)
        case "code":
            return Code(entry, context)
        case "judge":
            return Judge(entry, context)
        case "rouge1" | "rouge2" | "rougeL" | "rougeLsum":
            return overlap.Rouge(entry)
        case "bleu" | "chrf" | "ter":
            return overlap.Sacrebleu(entry)
        case "meteor":
            return overlap.Meteor(entry)
        case "bertscore":
            return overlap.BertScore(entry, context)


def request_of(batch: RewardBatch) -> list[object]:
    """Return what the journal knows a batch by. It knows the step already."""
    return [batch.rows, batch.texts, batch.ids, batch.messages]


def _complement(scorer: RewardFunction) -> RewardFunction:
    return lambda batch: [None if score is None else 1 - score for score in scorer(batch)]


class Rewards(WeightedSum[RewardBatch]):
    """The weighted sum of a job's rewards. TER, an error rate, counts as 1 - TER."""

    def __init__(self, settings: Sequence[AnyReward], context: Context) -> None:
        def maximised(entry: AnyReward) -> RewardFunction:
            scorer = scorer_for(entry, context)
            return _complement(scorer) if entry.type == "ter" else scorer  # TER is an error rate

        if context.exact:
            isolation.key_random_functions()
        super().__init__(settings, maximised, context.journal, request_of)
        self._scores_groups_apart = context.exact

    def score_groups(
        self, batch: RewardBatch, groups: Mapping[int, Sequence[int]], key: Sequence[int | str]
    ) -> list[Scored]:
        """Score a rank's completions, whose numbers `groups` has by the number of their prompt.

        A reward may round, normalise or draw by its batch, so an exact run calls it for each group.
        """
        if not self._scores_groups_apart:
            return self.score(batch, randomness.seed_for(*key, *groups))
        return self.score_each({randomness.seed_for(*key, n): batch.part(own) for n, own in groups.items()})


def summarise(scored: Sequence[Scored]) -> dict[str, float | None]:
    """Return the rewards' mean and spread, each source's mean, and the means that reward functions logged."""
    rewards = [entry.reward for entry in scored if entry.reward is not None]
    logged = [pair for entry in scored for pair in entry.logged]
    own = {
        "reward": mean(rewards),
        "reward_std": statistics.pstdev(rewards) if rewards else None,
        "unscored": 1 - len(rewards) / len(scored),
    }
    if any(entry.is_truncated for entry in scored):
        own["reward_truncated"] = mean(entry.is_truncated for entry in scored)
    parts = mean_of_each_source(scored)
    custom = {
        f"custom/{name}": mean(value for key, value in logged if key == name)
        for name, _ in dict(logged).items()
    }
    return own | parts | custom if parts else custom
