"""Scoring a job's start, comparing scores, chatting and branching, mostly on one shared run of a mixture."""

import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import agents
from tests.support.running import curve, rlk_here, train
from trainer.launch.branch import Branch
from trainer.runs.directory import RunDirectory
from trainer.runs.lock import Lock, Parent
from trainer.runs.scores import PairedScores
from trainer.text.loader import ModelLoader

MIX = """
method: grpo
model: {name: models/random}
data:
  chat: {template: chat.jinja}
  mix:
    words: {train: letters.txt, val: letters.txt, share: 2, rewards: [{type: regex, pattern: a}]}
    dice: {train: letters.txt, tools: [dice.py:roll], rewards: [{type: python, function: "dice.py:letters"}]}
sampling: {max_new_tokens: 8, max_turns: 2}
evaluation: {samples: 4}
algorithm: {k: 4}
optimizer: {lr: 1e-2}
train: {steps: 3, batch_size: 3, precision: fp32, threads: 1, save_every: 1, keep_last: all}
"""

AGENT = """
import json, urllib.request

def play(row, base_url, api_key):
    body = {"model": "m", "messages": [{"role": "user", "content": row["prompt"]}], "max_tokens": 1}
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", json.dumps(body).encode(), headers)
    urllib.request.urlopen(request).close()
    return float("yes" in row["references"])
"""


@pytest.fixture(scope="module")
def parent(tmp_path_factory, agent_models):
    """A finished run of mix.yaml with all its checkpoints, in the current folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(agents.write_project(tmp_path_factory.mktemp("commands") / "project", agent_models))
        patch.setenv("XDG_CONFIG_HOME", str(Path("config").absolute()))
        Path("mix.yaml").write_text(MIX)
        yield train("mix.yaml", "run")


def printed(*arguments, **options):
    return json.loads(rlk_here(*arguments, "--json", **options).stdout)


def lines_of(file):
    return list(map(json.loads, Path(file).read_text().splitlines()))


def test_a_job_file_scores_as_its_run_did_at_the_start_and_a_source_without_validation_on_training_rows(
    parent,
):
    done = rlk_here("eval", "mix.yaml", "--json", "--pass-rates=rates.jsonl")
    scores, before = json.loads(done.stdout), parent.result()["metrics"]["val.words"]["before"]
    assert {name: scores[f"val.words/{name}"] for name in before} == before
    assert "the source dice has no validation set, so this scores at most 256 of its training" in done.stderr
    rates, samples = lines_of("rates.jsonl"), lines_of(parent.samples / "val.words-000000.jsonl")
    assert [(each["split"], each["source"], each["row"]) for each in rates] == [
        (split, split.partition(".")[2], f"letters.txt:{n}")
        for split in ("val.words", "train.dice")
        for n in range(1, 6)
    ]
    passed = [sum(each["reward"] for each in samples[n : n + 4]) for n in range(0, 20, 4)]
    assert [each["pass_rate"] * 4 for each in rates[:5]] == passed and 0 < sum(passed) < 20
    assert scores["val.words/pass@4"] == sum(map(bool, passed)) / 5


def test_rows_with_one_prompt_keep_their_own_pass_rates_and_an_agent_is_scored(parent):
    rows = [{"prompt": "a", "references": each} for each in ("yes", "no", "yes")]
    Path("same.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("told.py").write_text(AGENT)
    settings = ["data.train=same.jsonl", "agent=told.py:play", "rewards=[]", "evaluation.samples=2"]
    scores = printed("eval", "agent.yaml", "--pass-rates=same.out", *(f"--set={each}" for each in settings))
    assert [each["pass_rate"] for each in lines_of("same.out")] == [1, 0, 1]
    assert scores["train/pass@2"] == pytest.approx(2 / 3)


def test_a_method_that_does_not_sample_scores_a_share_of_its_training_rows(parent):
    rows = [{"prompt": "a", "chosen": "b " * n, "rejected": "c"} for n in range(1, 11)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("dpo.yaml").write_text("{method: dpo, model: {name: models/random}, data: {train: pairs.jsonl}}")
    done = rlk_here("eval", "dpo.yaml", "--json")
    assert "the job has no validation set, so this scores 10% of its training rows" in done.stderr
    assert json.loads(done.stdout)["loss"] == pytest.approx(0.693147)  # log 2: the policy is its reference


def test_a_paired_comparison_worked_by_hand():
    found = PairedScores.of([(1, 2), (1, 3), (0, 3), (2, 6), (0, 5), (4, 10)])  # the differences are 1 to 6
    half = 2.570582 * (3.5 / 6) ** 0.5  # Student's quantile for 5 degrees of freedom, and a variance of 3.5
    assert found.interval == pytest.approx((3.5 - half, 3.5 + half))
    assert (found.p_value, found.better) == (2 / 2**6, "second")
    assert PairedScores.of([(1, 0)] * 6).better == "first"
    few = PairedScores.of([(0, 1)] * 4 + [(0, 0)] * 96)  # four coins agree once in eight times
    assert few.excludes_zero and (few.p_value, few.better) == (2 / 2**4, None)
    assert PairedScores.of([(0, 1)]) == PairedScores(1, 0, 1, None, 1)


def test_scores_are_compared_row_by_row_with_the_same_noise(parent):
    found = printed("compare", "run@0", "run", "--scores")
    before, after = (lines_of(parent.samples / f"val.words-00000{step}.jsonl") for step in (0, 3))
    means = [
        [sum(each["reward"] for each in own[n : n + 4]) / 4 for n in range(0, 20, 4)]
        for own in (before, after)
    ]
    changed = {f"letters.txt:{n}": [a, b] for n, (a, b) in enumerate(zip(*means, strict=True), 1) if a != b}
    assert changed and {each["row"]: [each["first"], each["second"]] for each in found["changed"]} == changed
    assert found["scores"] == pytest.approx([sum(own) / 5 for own in means])
    Path("reseeded.yaml").write_text(MIX + "seed: 7\n")
    same = rlk_here("compare", "run@0", "reseeded.yaml", "--scores", "--split=train", "--rows=2").stdout
    assert "+0 over 4 rows (95% interval +0 to +0, p = 1)" in same and "0 rows rose\n0 rows fell" in same
    assert "  train.dice: no clear difference" in same


def test_a_chat_keeps_its_history_runs_tools_and_escapes_what_the_model_writes(parent, monkeypatch):
    settings = (
        "environment=null",
        "tools=[dice.py:roll]",
        "rewards=[length]",
        "data.chat={system: Be brief.}",
    )
    run = train(
        "scripted.yaml", "talker", *settings, "train={steps: 1, batch_size: 1}", "sampling.max_new_tokens=2"
    )
    tokenizer, reply = AutoTokenizer.from_pretrained(run.export), "\x1b[2J[red]<b>word"
    script = agents.Scripted(tokenizer, [agents.call("roll", '{"sides": 1}'), reply, "word"])
    monkeypatch.setattr(ModelLoader, "generator", lambda *_: script)
    typed = f"first\n\n{'word ' * 3000}\ncaf\udce9\nsecond\n/clear\nthird"
    done = rlk_here("chat", "talker", "--set=evaluation.max_new_tokens=200", input=typed, code=2)
    assert done.stdout.splitlines() == [
        '[call] roll({"sides": 1})',
        "[result] 0",
        r"\x1b[2J[red]<b>word",
        "word",
        "Done.",
    ]
    assert "error: message 2" in done.stderr  # it is too long, and the conversation goes on without it
    assert "message 3: has bytes that are not valid text" in done.stderr
    *_, second, third = map(tokenizer.decode, script.contexts)
    assert re.search(f"Be brief.*first.*sides.*<tool_response>.0.*{re.escape(reply)}.*second", second, re.S)
    assert "Be brief." in third and "first" not in third
    long = "word " * 300  # two of these leave no room for a reply
    done = rlk_here("chat", "talker", "--set=evaluation.max_new_tokens=1200", input=f"first {long}\n{long}")
    last = tokenizer.decode(script.contexts[-1])
    assert "forgets the oldest 1" in done.stderr and "Be brief." in last and "first" not in last


def test_a_chat_with_a_mixture_has_the_tools_of_its_source_and_the_weights_of_its_step(parent):
    Path("asked.jsonl").write_text('{"prompt": "b", "source": "dice"}')
    expected = printed("predict", "run", "--step=1", "--data=asked.jsonl")["messages"]
    assert printed("chat", "run", "--step=1", "--source=dice", input="b\n")["messages"] == expected[1:]
    done = rlk_here("chat", "run", "--json", input="b\n")
    assert "of the source dice; --source takes dice, words" in done.stderr
    assert json.loads(done.stdout)["messages"] == printed("predict", "run", "b")["messages"][1:]
    Path("asked.jsonl").write_text('{"prompt": "b", "source": "words"}')
    (reply,) = printed("chat", "run", "--source=words", input="b\n")["messages"]
    assert reply["content"] == printed("predict", "run", "--data=asked.jsonl")["completion"]


def branch(source, step, name, *settings):
    done = rlk_here(
        "rerun", source, f"--from-step={step}", f"--out={name}", *(f"--set={each}" for each in settings)
    )
    return RunDirectory(Path(name).absolute()), done.stdout + done.stderr


def after(step, records):
    return [each for each in records if each["step"] > step]


def test_a_branch_without_a_change_has_its_parents_bits_and_names_its_parent(parent):
    run, said = branch("run", 2, "same", "optimizer.lr=0.01")
    assert "branching from run at step 2, with no change" in said
    assert run.result()["weights_sha256"] == parent.result()["weights_sha256"]
    assert after(2, curve(run)) == after(2, curve(parent))
    assert list(run.train_samples) == after(2, parent.train_samples)
    origin = Lock.read(run.lock).origin
    assert origin.parent == Parent(name="run", step=2)
    assert Path(origin.sources["train.from_checkpoint"]).resolve() == parent.checkpoints / "step-000002"


def test_a_branch_takes_its_new_learning_rate_and_the_same_samples_and_outlives_its_parent(parent):
    shutil.copytree("run", "copy")
    run, said = branch("copy", 2, "slower", "optimizer.lr=0.001")
    assert "with optimizer.lr: 0.01 -> 0.001" in said
    assert list(run.train_samples) == after(2, parent.train_samples)
    assert curve(run, "train")[0]["lr"] == pytest.approx(curve(parent, "train")[2]["lr"] / 10)
    assert run.result()["weights_sha256"] != parent.result()["weights_sha256"]
    shutil.rmtree("copy")
    assert "agree bit for bit" in rlk_here("rerun", "slower", "--verify", "--out=again").stdout
    assert Lock.read(Path("again/run.lock.json")).origin.parent == Parent(name="copy", step=2)


def test_a_branch_turns_the_curriculum_on_keeps_its_table_and_turns_it_off(parent):
    def new_rows(run):
        return [each.get("sources/words/curriculum/new") for each in curve(run, "train")]

    on, said = branch("run", 1, "on", "data.curriculum=pass_rate", "data.mix.words.val=null")
    assert new_rows(on) == [1, 0.6] and "no curriculum_words that fits this job" in said
    kept, _ = branch("on", 2, "kept")
    assert new_rows(kept) == [0.6] and kept.result()["weights_sha256"] == on.result()["weights_sha256"]
    off, _ = branch("on", 2, "off", "data.curriculum=null")
    assert [each["row"] for each in off.train_samples] == [
        each["row"] for each in after(2, parent.train_samples)
    ]
    assert new_rows(off) == [None]


def test_a_branch_is_given_its_checkpoint_here_and_on_a_cluster(parent, tmp_path):
    lock = Lock.read(parent.lock)
    here = Branch.of(lock, parent.lock, "2", [], None, Path("unstarted"))
    launch = here.with_own_checkpoint(here.launch(tmp_path / "here", print, current_inputs=False))
    assert launch.job.train.from_checkpoint == str(Path("unstarted/parent/step-000002").absolute())
    RunDirectory(Path("unstarted")).check_is_a_run_or_empty()  # as a supervisor does before it starts
    far = Branch.of(lock, Path("far"), "last", ["train.steps=5"], 1, None, on_the_volume=[3])
    launch = far.launch(tmp_path / "far", print, current_inputs=False)
    assert launch.job.train.from_checkpoint == "volume:runs/far/checkpoints/step-000003"
    assert (launch.job.train.until, launch.origin.parent) == (4, Parent(name="far", step=3))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval mix", "nor a cluster run"),
        ("eval mix.yaml --step=1", "is a job file, which has no steps"),
        ("eval mix.yaml --pass-rates=letters.txt", "is one of the job's inputs"),
        ("eval random.yaml --pass-rates=out.jsonl", "needs several samples"),
        ("eval run --data=letters.txt", "with --split val.dice or val.words"),
        ("eval run --split=test", "or use --split val.words or train.dice or train.words"),
        ("compare run run --scores --metric=rewards/regx", "did you mean 'rewards/regex'"),
        ("compare run run --scores --metric=pass@8", "add --set evaluation.samples=8"),
        ("compare run run@9 --scores", "has no such checkpoint"),
        ("compare run run --rows=2", "need --scores"),
        ("compare run other_rewards.yaml --scores", "data.mix.words.rewards.0.pattern: a -> b"),
        ("compare run other_rows.yaml --scores", "the two have other rows"),
        ("compare unrewarded.yaml run --scores", "--scores needs `rewards`"),
        ("chat run --source=dize", "did you mean 'dice'"),
        ("rerun run --from-step=9", "it has those of the steps 1, 2, 3"),
        ("rerun run --from-step=last", "no step is left after 3"),
        ("rerun run --from-step=1 --set=model.name=models/gpt2", "the checkpoint has settled that"),
        ("rerun run --from-step=1 --out=run", "needs a directory of its own"),
        ("rerun run --from-step=1 --out=models", "is neither a run directory nor empty"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(parent, monkeypatch, command, cause):
    Path("other_rewards.yaml").write_text(MIX.replace("pattern: a", "pattern: b"))
    Path("other_rows.yaml").write_text(MIX.replace("val: letters.txt", "val: count.txt"))
    model, data = "{name: models/random, teacher: models/mixture}", "{train: letters.txt, val: letters.txt}"
    Path("unrewarded.yaml").write_text(f"{{method: distill, model: {model}, data: {data}}}")
    monkeypatch.setattr(ModelLoader, "__init__", lambda *_, **__: pytest.fail("a model was loaded"))
    assert cause in rlk_here(*command.split(), code=2).stderr
