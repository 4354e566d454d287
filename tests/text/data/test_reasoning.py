"""A completion's reasoning is told from its answer, and only the answer is graded."""

import pytest

from trainer.data.rows import Row
from trainer.text.data.reasoning import split_reasoning
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rewards.rules import ExactMatch, NumericAnswer

HARMONY = "<|channel|>analysis<|message|>Not 7.<|end|><|start|>assistant<|channel|>final<|message|>12"


@pytest.mark.parametrize(
    ("cue", "text", "reasoning", "rest"),
    [
        ("", " 12", None, " 12"),
        ("", "\n<think>\nNot 7.\n</think>\n\n12", "Not 7.", "12"),
        ("assistant\n<think>\n", "Not 7.</think>12", "Not 7.", "12"),
        ("assistant\n<think>\n", "It is 12, or", "It is 12, or", ""),
        ("<think>\n\n</think>\n\n", "12", None, "12"),
        ("Use <think> tags. Answer:", "12", None, "12"),
        ("", "[THINK]Not 7.[/THINK]12", "Not 7.", "12"),
        ("", HARMONY, "Not 7.", "12"),
        ("", "<|channel|>final<|message|>12", None, "12"),
    ],
)
def test_reasoning_is_split_from_the_rest(cue, text, reasoning, rest):
    reply = split_reasoning(text, cue)
    assert (next(iter(reply.fields.values()), None), reply.rest) == (reasoning, rest)


def test_a_guess_inside_the_reasoning_earns_nothing():
    texts = ["<think>7?</think>12", "<think>12?</think>No.", "<think>It is 12", "It is 12", "12</think>12"]
    rows = [Row({"references": "<think>4 x 3</think> 12"}, "row")] * len(texts)
    batch = RewardBatch(rows, texts, [[]] * len(texts), 0, 1, cues=["", "", "", "<think>", "<think>"])
    assert ExactMatch()(batch) == NumericAnswer()(batch) == [1, 0, 0, 0, 1]
    assert NumericAnswer()(batch.part([3, 4])) == [0, 1]
