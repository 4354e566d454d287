import codecs
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings, strategies as st

from tests.support.running import load
from trainer import methods
from trainer.errors import InputError
from trainer.spec import loading, refs, secrets, yaml_io
from trainer.spec.inputs import Inputs
from trainer.spec.layers import parse_override, sweep_points

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
tricky = st.sampled_from(
    ["on", "no", "y", "1e-5", "010", "1_000", "null", "~", "1:30", "0x1F", ".inf", "<<", "="]
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | tricky
)
trees = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text() | tricky, inner), max_leaves=8
)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


@seeded
@given(trees)
def test_what_is_dumped_reads_back_here_and_in_pyyaml(value):
    text = yaml_io.dump(value)
    assert repr(yaml_io.parse(text, "job", Path()).value) == repr(value)
    assert yaml.safe_load(text) == value


@seeded
@given(st.text(alphabet="ab.=0 :-[]{}&*!#'\"\n\t,|>%?\0"))
def test_any_override_is_a_value_or_a_clear_error(text):
    try:
        key, _ = parse_override(text)
    except InputError as error:
        assert str(error).startswith("--set ")
    else:
        assert len(key) == text.partition("=")[0].count(".") + 1


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-5", 1e-5),
        ("on", "on"),
        ("no", "no"),
        ("010", "010"),
        ("1_000", 1000),
        ("'1'", "1"),
        ("", None),
        ("True", True),
    ],
)
def test_plain_values_follow_yaml_1_2(text, value):
    assert repr(parse_override(f"key={text}")[1].value) == repr(value)


def test_a_sweep_is_a_grid():
    assert sweep_points(["a=1e-5,x", "b=[1, 2]"]) == [("a=1e-05", "b=[1, 2]"), ('a="x"', "b=[1, 2]")]


def collected(job, episodes):
    from trainer.methods.trajectory.environment import GymEnvironment
    from trainer.methods.trajectory.method import collect

    environment = GymEnvironment.of(job.environment, {}, job.data.keep_observations)
    return collect(
        job.data.collect.model_copy(update={"episodes": episodes}), environment, job.seed, lambda: None
    )


@pytest.mark.parametrize("name", loading.templates())
def test_every_template_loads_and_its_data_reads(name):
    for stage in load(name).stages():
        rows = {split: len(own) for split, own in stage.read_data().items()}
        if getattr(stage.data, "collect", None):  # it has no files, and plays its episodes when it starts
            assert (rows, len(collected(stage, episodes=2).summaries())) == ({}, 2)
        else:
            assert rows.keys() == {"train", *stage.eval_splits()}
            assert min(rows.values()) > 0


def test_mappings_merge_lists_replace_and_paths_follow_the_file_that_gives_them(project):
    write("sub/own.txt", "a\n")
    write("sub/job.yaml", "extends: ../rloo.yaml\ndata: {val: own.txt}\nalgorithm: {k: 5}\nfiles: [own.txt]")
    job = load("sub/job.yaml", "files=[val.txt]", "rewards.0.weight=2")
    assert (job.algorithm.k, job.algorithm.kl_coef, job.rewards[0].weight) == (5, 0.05, 2)
    assert [job.data.train, job.data.val, *job.files] == [
        str(project / n) for n in ("prompts.txt", "sub/own.txt", "val.txt")
    ]


def test_a_partial_section_keeps_the_methods_defaults(project):
    write(
        "least.yaml",
        "{method: rloo, model: {name: a}, data: {train: val.txt}, rewards: [{type: classifier, model: b}]}",
    )
    assert load("least.yaml", "optimizer.warmup_steps=3").optimizer.lr == 1e-6


def test_epochs_replace_inherited_steps_and_the_reverse(project):
    assert load("rloo.yaml", "train.epochs=2").train.steps is None
    assert load("rloo.yaml", "train.epochs=2", "train.steps=3").train.epochs is None


def test_a_file_named_like_its_template_may_extend_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load(write("rloo", "extends: rloo\nseed: 4")).seed == 4


@pytest.mark.parametrize(
    "encode", [lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.replace("\n", "\r\n").encode("utf-16")]
)
def test_a_job_saved_on_windows_reads_the_same(project, encode):
    Path("saved.yaml").write_bytes(encode(Path("rloo.yaml").read_text()))
    assert load("saved.yaml") == load("rloo.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stpes: 3", r"bad.yaml:3: train.stpes: unknown key; did you mean 'steps'\?"),
        ("seed: 1\nseed: 2", "bad.yaml:3: 'seed' is given twice, first at bad.yaml:2"),
        ("train:\n\tsteps: 3", "bad.yaml:3: not valid YAML: a tab"),
        ("algorithm:\n  k: 1", "bad.yaml:3: algorithm.k: should be greater than or equal to 2"),
        ("train: {steps: true}", "bad.yaml:2: train.steps: should be a valid integer"),
        ("train: {steps: 2, epochs: 1}", "give either steps or epochs"),
        (
            "train: {micro_batch_size: big}",
            "train.micro_batch_size: should be a valid integer, or should be 'auto'",
        ),
        ("train: 5", "bad.yaml:2: train: should be a mapping"),
        ("method: rlo", "bad.yaml:2: method: unknown method 'rlo'; did you mean 'rloo'"),
        ("format: 2", "format 2 needs a newer rlk"),
        ("rewards:\n- type: pyton", "bad.yaml:3: rewards.0: unknown type 'pyton'; did you mean 'python'"),
        ("rewards:\n- type: python", "bad.yaml:3: rewards.0.function: is required"),
        (
            "rewards:\n- type: python\n  function: rewards.py:early",
            "bad.yaml:4: .* defines no 'early'; did you mean",
        ),
        ("rewards: [{type: python, function: rewards.py}]", "expected FILE.py:NAME"),
        ("data:\n  train: prompt.txt", "bad.yaml:3: data.train: no such file: .*did you mean 'prompts.txt'"),
        ("model: {name: ./absent}", "neither a hub id nor a folder"),
        ("requirements: ['x @ https://example.com/x.whl']", "a URL cannot be pinned"),
        ("first: bad.yaml\nnotes: x", "bad.yaml:2: .*bad.yaml: no such job file"),
        ("notes: &a [*a]", "levels of nesting"),
        (
            "notes: [&a [1,1,1,1,1,1,1,1], "
            + ", ".join(f"&{'a' * (n + 1)} [{', '.join(['*' + 'a' * n] * 8)}]" for n in range(1, 9))
            + "]",
            "100,000 values",
        ),
    ],
)
def test_a_bad_job_is_refused_with_file_line_and_cause(project, text, message):
    with pytest.raises(InputError, match=message):
        load(write("bad.yaml", f"extends: rloo.yaml\n{text}"))


def test_a_bad_override_is_named(project):
    with pytest.raises(
        InputError, match=r"--set optimiser\.lr: optimiser: unknown key; did you mean 'optimizer'"
    ):
        load("rloo.yaml", "optimiser.lr=1")
    with pytest.raises(InputError, match="rewards has no item 3"):
        load("rloo.yaml", "rewards.3.weight=1")


def test_jobs_that_extend_each_other_are_refused(project):
    write("b.yaml", "extends: a.yaml")
    with pytest.raises(InputError, match=r"a\.yaml -> b\.yaml -> a\.yaml"):
        load(write("a.yaml", "extends: b.yaml"))


def test_jobs_that_are_each_others_first_stage_are_refused(project):
    write("b.yaml", "extends: rloo.yaml\nfirst: a.yaml")
    with pytest.raises(InputError, match=r"in a circle: a\.yaml -> b\.yaml -> a\.yaml"):
        load(write("a.yaml", "extends: rloo.yaml\nfirst: b.yaml"))


def test_stages_start_from_the_model_that_the_user_chose(project):
    job = load("rloo.yaml", "first=rloo", "first.train.steps=3")
    assert (job.first.model.name, job.first.train.steps) == (str(project / "models/gpt2"), 3)
    assert load("rloo", "first=rloo.yaml").model.name == str(project / "models/gpt2")
    with pytest.raises(InputError, match="name the model in one place"):
        load("rloo.yaml", "first=rloo.yaml", "model.name=models/llama")


def test_a_reward_travels_with_what_it_imports_and_is_not_run(project):
    write("code/judge.py", "import os, helper\nraise SystemExit\ndef score(): ...")
    write("code/helper.py", "from tools.words import LIST")
    for name in ("tools/__init__.py", "tools/words.py", "tools/list.txt", "unused.py"):
        write(f"code/{name}", "")
    job = load("rloo.yaml", "rewards.0.function=code/judge.py:score")
    carried = [
        path.relative_to(project / "code").as_posix() for path in refs.code_files(project / "code/judge.py")
    ]
    assert carried == ["helper.py", "judge.py", "tools/__init__.py", "tools/list.txt", "tools/words.py"]
    before = Inputs(job).hashes()
    write("code/tools/list.txt", "word")
    assert [name for name, digest in Inputs(job).hashes().items() if digest != before[name]] == [
        "rewards.0.function"
    ]


def test_a_secret_in_the_job_or_its_code_is_refused_without_being_shown(project, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "a-long-private-value")
    with pytest.raises(InputError, match=r"rewards\.0\.kwargs\.key holds") as refusal:
        secrets.refuse_secrets(load("rloo.yaml", "rewards.0.kwargs.key=a-long-private-value"))
    assert "private" not in str(refusal.value)
    write("rewards.py", f"def early_letters(): ...\nTOKEN = 'hf_{'x' * 34}'")
    with pytest.raises(InputError, match=r"rewards\.py:2: this looks like a secret"):
        secrets.refuse_secrets(load("rloo.yaml"))
    assert secrets.redact("401 for a-long-private-value") == "401 for [secret]"


@pytest.mark.parametrize("first", ["sft", "{method: sft, data: {train: pairs.jsonl}}", "[sft, reward-model]"])
def test_the_users_model_settings_reach_every_earlier_stage(project, first):
    given = (f"first={first}", "model={lora: {r: 3}, gradient_checkpointing: true}")
    models = [stage.model for stage in load("rloo.yaml", *given).stages()]
    assert {(model.lora.r, model.gradient_checkpointing) for model in models} == {(3, True)}


def test_a_stage_keeps_its_own_model_settings_and_takes_none_that_it_cannot(project):
    job = load("rloo.yaml", "first=sft", "model.lora={r: 3}", "first.model.lora=null")
    assert (job.first.model.lora, job.model.lora.r) == (None, 3)
    stored = loading.from_dict(job.to_dict(), "lock", project)
    assert loading.resolve(stored, (), methods.SCHEMAS).to_dict() == job.to_dict()
    assert load("ilql.yaml", "first=sft", "model.trainable_layers=0").first.model.trainable_layers is None
    first = load("rloo.yaml", "first=trpo", "model.gradient_checkpointing=true").first
    assert first.model.gradient_checkpointing == "auto"


def test_the_labels_of_a_tagger_are_chosen_in_its_first_stage():
    assert load("gec", "model.max_word_labels=5000").first.model.max_word_labels == 5000


def test_a_stored_job_of_three_stages_reads_back(project):
    job = load("rlhf").to_dict()
    assert loading.resolve(loading.from_dict(job, "lock", project), (), methods.SCHEMAS).to_dict() == job


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# " + "a" * 2**22, r"job\.yaml: holds over 4 MiB"),
        (f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 100}]", r"job\.yaml:\d: more than 4 MiB of text"),
        (f"a: &a {{{'x' * 1000}: 1}}\nb: [{'*a, ' * 5000}]", r"job\.yaml:\d: more than 4 MiB of text"),
    ],
    ids=["file", "values", "keys"],
)
def test_a_job_of_too_much_text_is_refused(tmp_path, text, cause):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        yaml_io.read(tmp_path / "job.yaml")
