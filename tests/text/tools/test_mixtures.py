"""Several sources in one job: their shares, rewards, tools and metrics, and the curriculum."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st

from tests.support.running import build, curve, load, rlk_here, train
from trainer.errors import InputError
from trainer.launch.prepare import check
from trainer.runs.directory import RunDirectory
from trainer.testing import assert_same_bits, running, three_ranks
from trainer.text.config.mix import apportion
from trainer.text.data.order import Curriculum

MIX = """
method: grpo
model: {name: models/random}
data:
  chat: {template: chat.jinja}
  mix:
    words: {train: words.csv, val: 0.25, share: 3, columns: {prompt: Q}, rewards: [{type: regex, pattern: a}]}
    sums: {train: sums.jsonl, val: sums.jsonl, share: 2, system: h, rewards: [numeric_answer, length]}
    dice: {train: letters.txt, tools: [dice.py:roll], environment: dice.py:Dice, rewards: []}
sampling: {max_new_tokens: 16, max_turns: 3}
algorithm: {k: 3}
optimizer: {lr: 1e-3}
train: {steps: 2, batch_size: 6, precision: fp32, threads: 1}
"""


@pytest.fixture(autouse=True)
def _files(project):
    Path("mix.yaml").write_text(MIX)
    Path("words.csv").write_text("Q,source\n" + "".join(f"{a} {b},wiki\n" for a in "ab" for b in "cdef"))
    Path("sums.jsonl").write_text(
        "".join(json.dumps({"prompt": f"g {n}", "references": n}) + "\n" for n in range(3))
    )


def test_shares_worked_by_hand():
    assert apportion(10, {"a": 1, "b": 1, "c": 1}) == {"a": 4, "b": 3, "c": 3}
    assert apportion(8, {"a": 0.7, "b": 0.2, "c": 0.1}) == {"a": 6, "b": 1, "c": 1}  # 5.6, 1.6 and 0.8


@settings(max_examples=50, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 500), st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=6))
def test_counts_add_up_and_each_is_within_one_of_its_quota(total, shares):
    counts = list(apportion(total, dict(enumerate(shares))).values())
    assert sum(counts) == total
    assert all(
        abs(count - total * share / sum(shares)) < 1 + 1e-9
        for count, share in zip(counts, shares, strict=True)
    )


def test_each_source_has_its_share_rewards_tools_metrics_and_validation_and_a_resume_the_same_bits():
    run = train("mix.yaml", "run", "algorithm={refills: 1, normalize_each_reward: true}")
    parts = {"words": {"regex"}, "sums": {"numeric_answer", "length"}, "dice": {"Dice"}}
    for record in curve(run, "train"):
        trained = [
            each for each in run.train_samples if each["step"] == record["step"] and not each.get("dropped")
        ]
        assert Counter(each["source"] for each in trained) == {"words": 9, "sums": 6, "dice": 3}
        assert [record[f"sources/{name}/rows"] for name in parts] == [3, 2, 1]
        total = sum(record[f"sources/{name}/rows"] * record[f"sources/{name}/reward"] for name in parts)
        assert record["reward"] == pytest.approx(total / 6) and record["sampler_gap"] < 1e-5
    for each in run.train_samples:
        assert each["rewards"].keys() == parts[each["source"]] and ("messages" in each) == (
            each["source"] == "dice"
        )
    assert {each["row"] for each in run.train_samples if each["source"] == "sums"} == {
        f"sums.jsonl:{n}" for n in (1, 2, 3)
    }
    assert run.result()["metrics"].keys() == {"val.words", "val.sums"}
    settings = "algorithm={refills: 1, normalize_each_reward: true}"
    train("mix.yaml", "resumed", settings, stop_after=1)
    assert_same_bits(train("mix.yaml", "resumed", settings), run)

    for file in ("words.csv", "sums.jsonl", "dice.py"):
        Path(file).unlink()
    scores = json.loads(rlk_here("eval", "run", "--split=val.sums", "--json").stdout)
    assert scores == run.result()["metrics"]["val.sums"]["after"]
    Path("asked.jsonl").write_text('{"prompt": "a", "source": "words"}\n{"prompt": "b"}\n')
    answers = rlk_here("predict", "run", "--data=asked.jsonl", "--json").stdout.splitlines()
    assert ["messages" in json.loads(each) for each in answers] == [False, True]


def test_a_source_has_the_prompts_of_its_own_job_and_an_agent_plays_beside_the_others():
    agent = "data.mix.team={train: letters.txt, agent: 'clients.py:team'}"
    method = build("mix.yaml", agent, "train.batch_size=7", "sampling.max_new_tokens=60")
    decode = method.dataset.renderer.tokenizer.decode
    output = method.step(1)
    assert output.metrics["sources/team/agent/requests"] == 8 and output.metrics["sampler_gap"] < 1e-5
    for each in method.dataset.batch(1):
        assert decode(each.ids).startswith("<bos> <user> h <end>") == (each.source == "sums")
        assert (" j " in decode(each.ids)) == (each.source == "dice")  # which the template writes for tools


def test_an_export_knows_of_each_source_whether_its_rows_were_chats():
    Path("chats.jsonl").write_text('{"prompt": [{"role": "user", "content": "a"}]}')
    tokenizer = build("mix.yaml").dataset.renderer.tokenizer
    tokenizer.chat_template = Path("chat.jinja").read_text()
    tokenizer.save_pretrained("templated")
    mix = "{mix: {chats: {train: chats.jsonl}, texts: {train: letters.txt}}}"
    model = "{name: models/random, tokenizer: templated}"
    Path("two.yaml").write_text(f"{{method: grpo, model: {model}, data: {mix}, rewards: [length]}}")
    sources = build("two.yaml", "sampling.max_new_tokens=4").dataset.sources
    assert {name: each.is_trained_on_chats() for name, each in sources.items()} == {
        "chats": True,
        "texts": False,
    }


def test_no_source_trains_on_anothers_held_out_file_and_the_order_of_the_sources_is_no_setting():
    Path("all").mkdir()
    Path("all/one.txt").write_text("a\n")
    Path("all/two.txt").write_text("b\n")
    x, y, jobs = "x: {train: all}", "y: {train: letters.txt, val: all/two.txt}", []
    for mix in (f"{x}, {y}", f"{y}, {x}"):
        Path("two.yaml").write_text(
            f"{{method: grpo, model: {{name: m}}, data: {{mix: {{{mix}}}}}, rewards: [length]}}"
        )
        jobs.append(load("two.yaml", "train.batch_size=3"))
        assert [(name, each.rows_in_a_step) for name, each in jobs[-1].sources().items()] == [
            ("x", 2),
            ("y", 1),
        ]
    assert [row["prompt"] for row in jobs[0].read_data()["train.x"]] == ["a"]


def test_check_reads_each_source_against_its_own_rewards_and_counts_its_epochs():
    printed = rlk_here("check", "mix.yaml", "--set=train.steps=30").stdout
    assert "6 train.words rows, 2 val.words rows" in printed
    assert "source words: 3 of a step's 6 rows, 15 epochs" in printed
    assert "source sums: 2 of a step's 6 rows, 20 epochs" in printed


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("data.mix.words.rewards=[numeric_answer]", "words.csv:.*references"),
        ("data.mix.sums.rewards=[{type: python, function: 'mine.py:score'}]", "takes 'Q', which is neither"),
        ("data.mix.sums.rewards=null", "data.mix.sums: rewards: needs at least 1 entry"),
        ("data.mix.sums.share=0.01", "data.mix.sums.share: is too small .* raise train.batch_size to 401"),
        ("data.mix.sums.train=null", "data.mix.sums: data.train: is required"),
        ("data.mix.dice.agent=clients.py:team", "data.mix.dice: agent: an agent runs its own tools"),
        ("data.val=0.1", "each source has its own `val`"),
        ("rewards=[length]", "rewards: has no effect, since each source"),
        ("data={curriculum: pass_rate, shuffle: false}", "each decide which rows a step takes"),
    ],
)
def test_a_mixture_that_cannot_work_is_refused_by_the_name_of_its_source(setting, cause):
    Path("mine.py").write_text("def score(completions, Q): ...")
    with pytest.raises(InputError, match=cause):
        check(load("mix.yaml", setting))


@pytest.mark.parametrize(
    ("method", "figure"), [("sft", "loss"), ("dpo", "margin"), ("reward-model", "margin")]
)
def test_methods_on_given_answers_train_on_a_mixture(method, figure):
    rows = [{"prompt": f"a {n}", "completion": "b c", "chosen": "b c", "rejected": "d"} for n in range(5)]
    Path("one.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("two.csv").write_text("Q,completion,chosen,rejected\ne,f f f,f f f,g\ng,e,e,f f\n")
    two = "{train: two.csv, val: two.csv, columns: {prompt: Q}, system: h}"
    mix = f"{{one: {{train: one.jsonl, share: 3}}, two: {two}}}"
    data = f"{{chat: {{template: chat.jinja}}, mix: {mix}}}"
    Path("given.yaml").write_text(f"{{method: {method}, model: {{name: models/random}}, data: {data}}}")
    settings = (
        "train={steps: 2, batch_size: 4, precision: fp32}",
        "optimizer.lr=0.01",
    )
    run = train("given.yaml", "run", *settings, *["sampling.max_new_tokens=4"] * (method == "sft"))
    record = curve(run, "train")[-1]
    weights = [record.get(f"sources/{name}/tokens", rows) for name, rows in (("one", 3), ("two", 1))]
    own = [record[f"sources/{name}/{figure}"] for name in ("one", "two")]
    assert record[figure] == pytest.approx(np.average(own, weights=weights), rel=1e-4) and own[0] != own[1]
    assert list(run.result()["metrics"]) == ["val.two"]


def test_an_actor_critic_method_trains_on_a_mixture_in_which_one_source_abstains():
    Path("mine.py").write_text(
        "def never(completions, log_extra):\n"
        "    log_extra('source', ['mine'] * len(completions))\n    return [None] * len(completions)"
    )
    Path("ppo.yaml").write_text(MIX.replace("grpo", "ppo").replace("algorithm: {k: 3}", ""))
    never = "data.mix.sums.rewards=[{type: python, function: 'mine.py:never'}]"
    (record,) = curve(run := train("ppo.yaml", "run", never, "train.steps=1"), "train")
    assert {each["source"] for each in run.train_samples if each.get("custom/source") == "mine"} == {"sums"}
    assert (record["sources/sums/reward"], record["sources/sums/unscored"]) == (None, 1)
    assert record["reward"] == pytest.approx(
        (3 * record["sources/words/reward"] + record["sources/dice/reward"]) / 4
    )


def test_without_shuffling_each_source_keeps_the_order_of_its_file():
    dataset = build("mix.yaml", "data.shuffle=false").dataset
    drawn = [each.number for step in (1, 2, 3) for each in dataset.batch(step) if each.source == "sums"]
    assert drawn == [0, 1, 2, 0, 1, 2]


def curriculum(rows, *settings):
    return Curriculum(load("random.yaml", "data.curriculum=pass_rate", "train.batch_size=8", *settings), rows)


def test_a_curriculum_draws_what_teaches_and_no_row_vanishes():
    order, drawn = curriculum(100), Counter()
    for step in range(1, 1500):
        rows = order.rows(step)
        assert len(set(rows)) == 8
        order.observe(step, 0, [(row, row < 25) for row in rows])
        drawn.update(rows if step > 200 else ())
    assert len(drawn) == 100 and sum(drawn[row] for row in range(25)) > 0.85 * drawn.total()
    assert order.shares(1500) == {"new": 0, "teaching": 0.25}


@pytest.mark.parametrize("lag", [0, 1])
def test_a_step_that_is_cut_short_after_it_has_sampled_draws_the_same_rows_again(lag):
    settings = ["sampling={engine: vllm, lag: 1}"] * lag
    order = curriculum(12, *settings)
    for step in range(1, 12):
        expected = [order.rows(step, refill) for refill in (0, 1)]
        for _ in range(2):
            for refill, rows in enumerate(expected):
                assert order.rows(step, refill) == rows
                order.observe(step, refill, [(row, row % 3 == 0) for row in rows])
            ahead, state, order = order.rows(step + 1), order.state_dict(), curriculum(12, *settings)
            order.load_state_dict(state)
            assert order.rows(step + 1) == ahead and len(state["recent"]) == 16 * min(step, 1 + lag)


def test_the_table_of_ten_million_rows_takes_a_byte_for_each():
    order = curriculum(10**7)
    order.observe(1, 0, [(row, False) for row in order.rows(1)])
    assert sum(each.nbytes for each in map(torch.Tensor.numpy, order.state_dict().values())) < 1.001e7


def test_a_run_with_a_curriculum_resumes_with_the_same_bits():
    settings = (
        "data={curriculum: pass_rate, val: null}",
        "environment=null",
        "tools=[]",
        "train={steps: 5, batch_size: 2}",
    )
    settings += ("sampling.max_new_tokens=3",)
    expected = train("random.yaml", "whole", *settings)
    assert curve(expected)[0]["curriculum/new"] == 1 > curve(expected)[-1]["curriculum/new"]
    train("random.yaml", "resumed", *settings, stop_after=3)
    assert_same_bits(train("random.yaml", "resumed", *settings), expected)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["paged", "simple"])
def test_an_exact_mixture_with_a_curriculum_changes_its_number_of_ranks_with_the_same_bits(engine):
    job = Path("mix.yaml").absolute()
    settings = [*running.exact_settings(job), "train={steps: 4, batch_size: 6}", "data.curriculum=pass_rate"]
    settings += [f"sampling.engine={engine}"]
    expected = train(job, "one", *settings)
    train(job, "moved", *settings, stop_after=2)
    three_ranks.train([(job, Path("moved").absolute(), settings, None)])
    assert_same_bits(RunDirectory(Path("moved")), expected)
