"""reasoning-gym's generators as sources, and their reward."""

import ast
import json
import os
import re
from importlib import metadata, util
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from tests.support import agents
from tests.support.running import build, curve, load, rlk, train
from trainer.assets import ROOT
from trainer.data.gym import library, scoring, source
from trainer.data.notices import notify
from trainer.data.rows import read_rows
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.launch.prepare import check
from trainer.runs.lock import Lock
from trainer.spec.sources import GymData
from trainer.text.config.scores import ReasoningGymSettings
from trainer.text.rewards.batch import RewardBatch
from trainer.text.rewards.gym import ReasoningGym, answer_in
from trainer.usercode import sandbox

# It has 200 questions, so that any two seeds would share some.
SUMS = "{reasoning_gym: chain_sum, size: 100, settings: {max_terms: 2, max_digits: 1}}"
JOB = """
method: grpo
model: {name: models/scripted}
data: DATA
sampling: {max_new_tokens: 4, engine: simple}
algorithm: {k: 2, kl_coef: 0}
train: {steps: 1, batch_size: 3, precision: fp32, threads: 1}
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("assets")


@pytest.fixture(autouse=True)
def _files(project, cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(cache))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(cache))
    Path("gym.yaml").write_text(JOB.replace("DATA", f"{{train: {SUMS}, val: 0.02}}"))
    notify.cache_clear()


def rows_of(name, size=1, **settings):
    return read_rows(GymData(reasoning_gym=name, size=size, settings=settings), {}, "prompt", split="train")


def reward(say=print, **settings):
    """Return a function from a row and some completions to their scores, which keeps its workers."""
    context = Context(Ranks(torch.device("cpu")), torch.float32, say=say)
    scorer = ReasoningGym(ReasoningGymSettings(type="reasoning_gym", **settings), context)
    return lambda row, *texts: scorer(RewardBatch([row] * len(texts), list(texts), [[]] * len(texts), 0, 1))


def with_metadata(row, **changes):
    entry = ast.literal_eval(row["reasoning_gym"]["entry"])
    entry["metadata"] |= changes
    row["reasoning_gym"]["entry"] = repr(entry)
    return row


def test_three_sources_with_three_kinds_of_reward_train_from_one_file_without_python():
    Path("maths.jsonl").write_text(json.dumps({"prompt": "Halve 1.", "references": "0.5"}))
    Path("code.jsonl").write_text(json.dumps({"prompt": "Write f.", "tests": ["assert f() == 7"]}))
    maths, code = "{train: maths.jsonl, rewards: [math_answer]}", "{train: code.jsonl, rewards: [code]}"
    mix = f"{{maths: {maths}, code: {code}, puzzles: {{train: {SUMS}, val: 0.02, share: 1}}}}"
    Path("mix.yaml").write_text(JOB.replace("DATA", f"{{mix: {mix}}}"))
    for file in Path().glob("*.py"):
        file.unlink()
    run = train("mix.yaml", "run")
    assert {(each["source"], *each["rewards"]) for each in run.train_samples} == {
        ("maths", "math_answer"),
        ("code", "code"),
        ("puzzles", "reasoning_gym"),
    }
    (record,) = curve(run, "train")
    for name in ("maths", "code", "puzzles"):
        assert (record[f"sources/{name}/rows"], record[f"sources/{name}/reward"]) == (1, 0)
    assert run.result()["metrics"].keys() == {"val.puzzles"}
    assert Lock.read(run.lock).pins().settings["data.mix.puzzles.train.revision"].startswith("sha256-")


def test_a_generator_brings_its_reward_unless_the_source_names_others(capsys):
    def rewards(*settings):
        return [[each.type for each in job.rewards] for job in load("gym.yaml", *settings).sources().values()]

    assert rewards() == [["reasoning_gym"]] and rewards("rewards=[length]") == [["length"]]
    mix = f"{{a: {{train: count.txt}}, b: {{train: {SUMS}}}, c: {{train: {SUMS}, rewards: [exact_match]}}}}"
    found = rewards("data.train=null", "data.val=null", f"data.mix={mix}", "rewards=[length]")
    assert found == [["length"], ["reasoning_gym"], ["exact_match"]]
    for settings in ([], ["rewards=[length]"]):
        check(load("gym.yaml", *settings))
        assert ("its own reward is not used" in capsys.readouterr().err) == bool(settings)


def test_a_right_answer_is_rewarded_in_a_step():
    method = build("gym.yaml", "train.batch_size=1", "sampling.max_new_tokens=40")
    answer = method.dataset.batch(1)[0].row["completion"]
    script = agents.Scripted(method.dataset.renderer.tokenizer, [answer, "<answer>99</answer>"])
    method.loader.generator = lambda *_: script
    assert method.step(1).metrics["reward"] == 0.5


def test_no_question_is_in_two_splits_or_twice_in_one_whatever_the_seed(capsys):
    def prompts(seed):
        data = load("gym.yaml", f"seed={seed}", f"data.val={SUMS}", f"data.test={SUMS}").read_data()
        return {split: [row["prompt"][0]["content"] for row in rows] for split, rows in data.items()}

    found = prompts(1)
    every = [prompt for own in found.values() for prompt in own]
    assert len(found["train"]) == 100 and len(set(every)) == len(every) > 130
    assert f"(val): has only {len(found['val'])} distinct questions, not 100" in capsys.readouterr().err
    assert prompts(2) == found
    assert [row["prompt"] for row in load("gym.yaml").read_split("val")] == [
        [{"role": "user", "content": each}] for each in found["val"][:2]
    ]


def test_items_are_the_same_under_any_hash_seed(monkeypatch):
    found = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", f"cache-{seed}")
        found.append(rows_of("ransom_note", 20))  # which draws from a set of letters
    assert found[0] == found[1] and len(found[0]) == 20


def test_a_resume_refuses_other_items_and_a_changed_source_is_pinned_anew(monkeypatch):
    run = train("gym.yaml", "run", "train.steps=2", stop_after=1)
    lock = Lock.read(run.lock)
    assert lock.stages[0].environments[0].software["reasoning-gym"] == scoring.VERSION
    assert "data.train.revision" in lock.pins_for(load("gym.yaml")).settings
    for change in ("size=5", "settings.max_terms=3", "reasoning_gym=products", "revision=other"):
        assert "data.train.revision" not in lock.pins_for(load("gym.yaml", f"data.train.{change}")).settings

    cached = source._cached
    monkeypatch.setattr(
        source, "_cached", lambda *given: cached(*given) | {"items": cached(*given)["items"][1:]}
    )
    with pytest.raises(InputError, match=f"not the pinned {lock.job['data']['train']['revision']}"):
        train("gym.yaml", "run", "train.steps=2")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("data.train.reasoning_gym=chainsum", "no such generator; .*chain_sum"),
        ("data.train.reasoning_gym=codeio", "outside of any sandbox"),
        ("data.train.settings.max_term=2", "no setting 'max_term'; .*max_terms"),
        ("data.train.settings.max_terms=many", "'max_terms' is 'many': should be a valid integer"),
        ("data.train.settings.max_terms=1", "refuses its settings: max_terms must be >= min_terms"),
        ("data.train.settings.seed=1", "takes no `seed`"),
        ("data.train.sizes=1", "sizes.*size"),
        ("data.val=count.txt", "count.txt:1: the score 'reasoning_gym' needs rows from"),
    ],
)
def test_a_bad_generator_or_setting_is_refused(setting, cause):
    with pytest.raises(InputError, match=cause):
        check(load("gym.yaml", setting))


def test_a_library_that_is_missing_or_of_another_version_is_refused(monkeypatch):
    assert f'"reasoning-gym=={scoring.VERSION}"' in (ROOT / "pyproject.toml").read_text()
    job, find_spec = load("gym.yaml", "rewards=[length]"), util.find_spec
    monkeypatch.setattr(metadata, "version", lambda _: "0.2.0")
    with pytest.raises(InputError, match=r"and 0\.2\.0 is installed"):
        check(job)
    monkeypatch.setattr(util, "find_spec", lambda name: None if name == "reasoning_gym" else find_spec(name))
    with pytest.raises(InputError, match=r"pip install '\.\[gym\]'"):
        check(job)


@pytest.mark.long
def test_check_loads_neither_torch_nor_the_library():
    done = rlk("check", "gym.yaml", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "100 train rows, 2 val rows" in done.stdout and "trainer.data.gym.source" in imported
    assert not any(name.startswith(("torch.", "reasoning_gym")) for name in imported)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<answer>1</answer> No: <answer>\n2\n</answer>. Done.", "2"),
        ("I write it in <answer> tags: <answer>2</answer>", "2"),
        (r"So \boxed{1}, or rather \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"\boxed{1} <answer>\boxed{2}</answer>", "2"),
        (" 2\n", "2"),
        ("<answer>2", "<answer>2"),
    ],
)
def test_which_text_is_the_answer(reply, answer):
    assert answer_in(reply) == answer


def test_only_the_answer_counts_and_partial_credit_only_on_request():
    row = load("gym.yaml").read_split("train")[0]
    right, hedged = row["completion"], f"<answer>{row['references']} or 99</answer>"
    thoughts = [f"<think>{right}</think><answer>99</answer>", f"<think>{right}", f"<think>99</think>{right}"]
    assert reward()(row, right, hedged, "", *thoughts) == [1, 0, 0, 0, 0, 1]
    share = len(row["references"]) / len(answer_in(hedged))
    assert reward(partial_credit=True)(row, right, hedged) == [1, share]


def test_a_scorer_that_evaluates_runs_in_the_sandbox_and_reads_only_literals(monkeypatch):
    started, serving = [], sandbox.serving
    monkeypatch.setattr(sandbox, "serving", lambda *given: started.append(given) or serving(*given))
    (row,) = rows_of("spiral_matrix")
    literal = str(row["references"].split()).replace("'", "")
    assert reward(partial_credit=True)(row, row["references"], literal, f"list({literal})") == [1, 0.1, 0]
    assert len(started) == 1


def test_without_a_sandbox_such_a_job_is_refused_before_its_model_loads(monkeypatch):
    def refuse():
        raise InputError("Landlock is not available")

    monkeypatch.setattr(sandbox, "check", refuse)
    monkeypatch.setattr("trainer.text.method.ModelLoader", None)
    Path("gym.yaml").write_text(JOB.replace("DATA", "{train: {reasoning_gym: spiral_matrix, size: 1}}"))
    with pytest.raises(InputError, match="Landlock"):
        build("gym.yaml")


def test_the_tables_name_every_scorer_that_evaluates():
    root = Path(util.find_spec("reasoning_gym").origin).parent.parent
    found = {
        name
        for name, module in library.generator_modules().items()
        if re.search(
            r"\b(eval|parse_expr|sympify)\(answer", (root / f"{module.replace('.', '/')}.py").read_text()
        )
    }
    assert found == scoring.NEED_THE_SANDBOX
    assert all(f"`{name}`" in (ROOT / "docs/guides/mixture.md").read_text() for name in found)


@pytest.mark.long
def test_an_answer_that_takes_too_long_scores_0_and_the_next_is_scored():
    said, (row,) = [], rows_of("countdown")
    assert reward(said.append, timeout_seconds=1)(row, "9**9**9**9", row["references"]) == [0, 1]
    assert len(said) == 1 and "took over 1 s" in said[0]


@pytest.mark.long
def test_wrong_answers_that_the_library_accepts_or_raises_on_score_0():
    score = reward()
    countdown = with_metadata(rows_of("countdown")[0], numbers=[1, 81, 1, 1], target=81)
    assert score(countdown, "81*1*1*1", "81*1", "81 + 1/(1+1)", "(81+1-1-1) + E/E") == [1, 0, 0, 0]
    puzzle = with_metadata(rows_of("puzzle24")[0], numbers=[4, 6, 1, 2])
    assert score(puzzle, "4*6*(2-1)", "4*6*1*1", "4*6+1/2") == [1, 0, 0]
    for name, wrong in {"complex_arithmetic": "nan", "game_of_life_halting": "maybe"}.items():
        assert [score(row, row["references"], wrong) for row in rows_of(name, 4)] == [[1, 0]] * 4
    (row,) = rows_of("gsm_symbolic")
    assert score(row, row["references"], f"-{row['references']}") == [1, 0]
    (row,) = rows_of("simple_integration")
    integrand = ast.literal_eval(row["reasoning_gym"]["entry"])["metadata"]["integrand"]
    assert score(row, row["references"], f"integrate({integrand})") == [1, 0]
    moves = '[{"Agent[9.5, 9.5]": "move(box_red, square[0.5, 0.5])"}]'
    assert score(rows_of("boxnet")[0], moves, "[1]", "7") == [0, 0, 0]


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(library.generator_modules().keys() - library.REFUSED.keys()))
def test_each_generator_repeats_its_items_and_tells_its_answer_from_nonsense(name, monkeypatch):
    rows, score = rows_of(name, 3), reward()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", "another")
    assert rows_of(name, 3) == rows and len(rows) == 3
    for row in rows:
        known = ast.literal_eval(row["reasoning_gym"]["entry"])["metadata"]
        examples = [row.get("references"), known.get("example_answer"), known.get("example_correct_answer")]
        examples += [json.dumps(known["possible_answer"])] if "possible_answer" in known else []
        if right := next(filter(None, examples), None):
            assert score(row, f"<answer>{right}</answer>") == [1]
        assert score(row, "", "zzz", "nan", row["prompt"]) == [0] * 4
