import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies as st

from tests.support import tiny
from tests.support.running import build, load
from trainer.errors import InputError
from trainer.methods.ilql import maths
from trainer.methods.ilql.trajectories import TrainingSet, dialogue_of
from trainer.pretrained import PretrainedSource
from trainer.text.data.rendering import Renderer
from trainer.text.models.layout import pad

BOS = 99


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def job_with(rows, *overrides, split="train"):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load("ilql.yaml", f"data.{split}=rows.jsonl", "data.max_length=null", *overrides)


def training_set(job):
    return TrainingSet(
        job.read_split("train"), Renderer(PretrainedSource.of(job.model), empty_prompts=True), job.data
    )


def spelt(trajectory):
    """The tokens, with the actions in capitals."""
    words = (tiny.WORDS[token] for token in trajectory.ids)
    return " ".join(w.upper() if acts else w for w, acts in zip(words, trajectory.is_action, strict=True))


def test_actions_are_read_where_they_are_predicted_and_successors_skip_prompts():
    group = dialogue_of([[10, 11], [12, 13], [14], [15, 16]], None, "right", BOS).group()
    layout = pad([group], torch.device("cpu"))
    positions = layout.predicting[torch.tensor(group.scored[0])]
    assert positions.tolist() == [1, 2, 4, 5]
    # With each state valued at its position, a target shows the successor: 2, 4, 5, and then none.
    targets = maths.td_targets(positions.float(), torch.tensor([0.0]), torch.tensor([4]), gamma=1)
    assert targets.tolist() == [2, 4, 5, 0]


@pytest.mark.parametrize(
    ("scores", "expected"), [([0, 1], [-0.7071, 0.7071]), ([3], [0]), ([0.1] * 3, [0] * 3)]
)
def test_scores_are_standardised(scores, expected):
    assert maths.standardised(torch.tensor(scores).double()).tolist() == pytest.approx(expected, abs=1e-4)


@given(
    sizes=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 4)), min_size=1, max_size=3),
    limit=st.integers(2, 26),
    side=st.sampled_from(["left", "right"]),
)
def test_a_cut_dialogue_fits_and_only_its_outputs_are_actions(sizes, limit, side):
    numbers = iter(range(BOS))
    parts = [[next(numbers) for _ in range(size)] for pair in sizes for size in pair]
    outputs = {token for part in parts[1::2] for token in part}
    trajectory = dialogue_of(parts, limit, side, BOS)
    if side == "right" and len(parts[0]) >= limit:
        assert trajectory is None
        return
    assert len(trajectory.ids) <= limit
    assert not trajectory.is_action[0] and trajectory.is_action[-1]
    assert trajectory.is_action == [token in outputs for token in trajectory.ids]
    kept = [token for token in trajectory.ids if token != BOS]
    assert kept == list(range(kept[0], kept[-1] + 1))
    assert kept[0] == 0 if side == "right" else kept[-1] == max(outputs)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "a b"}, "<bos> A B <EOS>"),
        ({"prompt": "a", "completion": " b"}, "<bos> a B <EOS>"),
        ({"prompt": "a", "completion": " b <eos>"}, "<bos> a B <EOS>"),
        ({"dialogue": ["a", "b", "c", "d"]}, "<bos> a B c D <EOS>"),
        ({"prompt": [user("a")], "completion": "b"}, "<bos> <user> a <end> <assistant> B <END>"),
        (
            {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]},
            "<bos> <user> a <end> <assistant> B <END> <user> c <end> <assistant> D <END>",
        ),
        (
            {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
            "<bos> <user> a <end> <assistant> b <end> <user> c <end> <assistant> D <END>",
        ),
    ],
)
def test_each_shape_of_row_becomes_tokens(project, row, expected):
    assert [spelt(each) for each in training_set(job_with([row | {"reward": 1}])).trajectories] == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("a")], "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": [assistant("b")], "rejected": [assistant("c")]},
        {"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]},
        {"prompt": "a", "chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]},
    ],
)
def test_a_pair_is_two_samples(project, row):
    data = training_set(job_with([row]))
    asked = "<bos> <user> a <end> <assistant>"
    assert [spelt(each) for each in data.trajectories] == [f"{asked} B <END>", f"{asked} C <END>"]
    assert list(data.scores) == [1, -1]


def test_a_table_with_its_own_column_names_trains_beside_plain_prompts(project):
    Path("rows.csv").write_text("review,stars\na b,5\nc,1.5\n")
    job = load("ilql.yaml", "data.train=rows.csv", "data.columns={text: review, reward: stars}")
    assert list(training_set(job).scores) == [5, 1.5]
    assert job.read_data()["val"][0]["prompt"] == "b"


def test_what_is_cut_or_dropped_is_counted_and_shown(project):
    pairs = [("a", " b", 1), ("a", " b c d e", 0), ("a b c d", " e", 7)]
    rows = [{"prompt": prompt, "completion": text, "reward": reward} for prompt, text, reward in pairs]
    right = training_set(job_with(rows, "data.max_length=4"))
    assert [spelt(each) for each in right.trajectories] == ["<bos> a B <EOS>", "<bos> a B C"]
    assert right.returns.tolist() == pytest.approx([0.7071, -0.7071], abs=1e-4)
    shown = [" ".join(line.split()) for line in right.describe().splitlines()]
    assert {"prompt '<bos> a'", "output 'b <eos>'", "prompt 2.0 2 2", "total 4.0 4 4"} <= set(shown)
    assert "2 samples, of which 1 were cut; 1 more were dropped" in shown
    left = training_set(job_with(rows, "data.max_length=4", "data.truncation_side=left"))
    assert [spelt(each) for each in left.trajectories[1:]] == ["<bos> D E <EOS>", "c d E <EOS>"]
    assert (left.cut, left.dropped) == (2, 0)
    openings = training_set(job_with(rows, "data.max_prompt_tokens=3"))
    assert (spelt(openings.trajectories[2]), openings.cut) == ("<bos> a b E <EOS>", 1)


def test_a_row_with_no_weight_is_never_drawn(project):
    job_with([{"text": "a b c", "reward": 1, "w": 0}, {"text": "a", "reward": 0, "w": 1}])
    method = build("ilql.yaml", "data.train=rows.jsonl", "data.weighted_by=w", "train.batch_size=8")
    assert method.step(1).metrics["tokens"] == 8 * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "no column 'reward'"),
        ({"text": "a", "reward": "good"}, "the reward is 'good'"),
        ({"text": "a", "reward": float("nan")}, "the reward is nan"),
        ({"answer": "a", "reward": 1}, "none of the columns"),
        ({"prompt": "a", "chosen": "b"}, "no column 'rejected'"),
        ({"prompt": "a", "completion": 3, "reward": 1}, "'completion' is 3"),
        ({"prompt": "a", "completion": ["b", "c"], "reward": 1}, "must be text or a list of messages"),
        ({"dialogue": ["a", "b", "c"], "reward": 1}, "has 3 parts"),
        ({"messages": [user("a")], "reward": 1}, "must end with the assistant's message"),
        ({"messages": [user("a"), {"role": "assistant"}], "reward": 1}, "message 2 of 'messages'"),
    ],
)
def test_a_bad_row_is_named_without_a_model(project, row, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl:2: .*{cause}"):
        job_with([{"text": "a", "reward": 1}, row]).read_data()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.name=models/t5", r"rows\.jsonl:1: an encoder-decoder model takes one prompt and one output"),
        ("data.max_length=2", "no output is left"),
        ("data.max_length=65", "the model has 64 positions"),
    ],
)
def test_data_that_does_not_suit_the_model_is_refused(project, override, cause):
    with pytest.raises(InputError, match=cause):
        training_set(job_with([{"dialogue": ["a", "b", "c", "d"], "reward": 1}], override))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"text": "a b", "reward": 1}, ""),
        ({"prompt": "a", "completion": "b"}, "a"),
        ({"dialogue": ["a", " b", " c", " d"]}, "a b c"),
        ({"messages": [user("a"), assistant("b")]}, [user("a")]),
    ],
)
def test_a_scored_row_can_be_evaluated_on(project, row, prompt):
    assert job_with([row], split="val").read_split("val")[0]["prompt"] == prompt


def test_token_ids_give_the_same_sample_as_their_text(project):
    ids = [[tiny.BOS, 6, 7], [8], [9], [10, 11]]
    tokenised, plain = training_set(
        job_with([{"dialogue": ids, "reward": 1}, {"dialogue": ["a b", " c", " d", " e f"], "reward": 0}])
    ).trajectories
    assert tokenised == plain and spelt(plain) == "<bos> a b C d E F <EOS>"


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[6], [16]], "the id 16 is beyond the 16 tokens"),
        ([[6], [-100]], "part 2 of 'dialogue' is .*whole numbers"),
        ([[6], [7], [8]], "has 3 parts"),
    ],
)
def test_bad_token_ids_are_refused(project, ids, message):
    with pytest.raises(InputError, match=f"rows.jsonl:1: .*{message}"):
        training_set(job_with([{"dialogue": ids, "reward": 1}]))


def test_the_spread_of_q_and_v_is_over_all_of_a_steps_actions(project):
    method = build("ilql.yaml", "train.batch_size=4", micro_batch_size=1)
    method.step(1)
    with torch.no_grad():
        found = method.estimate([method.data.trajectories[row].group() for row in method._order.rows(2)])
    metrics = method.step(2).metrics
    expected = [each.std(correction=0).item() for each in (found.q.mean(0), found.v)]
    assert [metrics["q_std"], metrics["v_std"]] == pytest.approx(expected, rel=1e-2) and expected[0] > 0
