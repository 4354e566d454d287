"""`data.chat` gives training, evaluation and prediction the same prompts."""

import json
from pathlib import Path

import pytest

from tests.support.running import build, load, train
from trainer import inference
from trainer.errors import InputError
from trainer.launch.prepare import check
from trainer.testing import tiny

TEMPLATE = tiny.CHAT_TEMPLATE.replace("<bos>", "<bos> {{ mark }} ").replace(
    "<{{ m.role }}>", "<{{ m.role | replace('system', 'unk') }}>"
)
CHAT = "data.chat={system: j, template: mine.jinja, template_kwargs: {mark: i}}"


@pytest.fixture(autouse=True)
def template(project):
    Path("mine.jinja").write_text(TEMPLATE)


def words(dataset, ids):
    return " ".join(dataset.renderer.tokenizer.convert_ids_to_tokens(ids))


def test_an_empty_section_makes_text_a_users_turn_and_another_job():
    Path("rows.txt").write_text("a b\n")
    dataset = build("rloo.yaml", "data.train=rows.txt", "data.chat={}").dataset
    assert words(dataset, dataset.examples["train"][0].ids) == "<bos> <user> a b <end> <assistant>"
    train("sft.yaml", "run", "train.steps=2", "data.val=null", stop_after=1)
    with pytest.raises(InputError, match=r"data\.chat"):
        train("sft.yaml", "run", "train.steps=2", "data.val=null", "data.chat={}")


def test_a_rows_own_system_prompt_and_variables_win():
    own = [{"role": "system", "content": "c"}, {"role": "user", "content": "a"}]
    rows = [
        {"prompt": "a"},
        {"prompt": "a", "system": "b", "chat_template_kwargs": {"mark": "h"}},
        {"prompt": own},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = build("rloo.yaml", "data.train=rows.jsonl", CHAT).dataset
    assert [words(dataset, each.ids) for each in dataset.examples["train"]] == [
        f"<bos> {mark} <unk> {system} <end> <user> a <end> <assistant>" for mark, system in ("ij", "hb", "ic")
    ]


@pytest.mark.parametrize("method", ["sft", "ilql"])
def test_training_evaluation_and_prediction_read_one_prompt(method, monkeypatch):
    Path("rows.jsonl").write_text('{"prompt": "a", "completion": "b", "reward": 1}\n' * 2)
    settings = [
        "data={train: rows.jsonl, val: rows.jsonl}",
        CHAT,
        "train.steps=1",
        "metrics=[]",
        "sampling.engine=simple",
    ]
    settings += ["data.max_length=20"] * (method == "ilql")
    built, expected = build(f"{method}.yaml", *settings), "<bos> i <unk> j <end> <user> a <end> <assistant>"
    group = built.targets[0].group if method == "sft" else built.data.trajectories[0].group()
    assert words(built.dataset, [*group.prompt.ids, *group.completions[0]]) == f"{expected} b <end>"

    run, prompts = train(f"{method}.yaml", "run", *settings), []
    assert (run.export / "chat_template.jinja").read_text() == TEMPLATE
    exported = inference.open_export(load(f"{method}.yaml", *settings), run, ["val"])
    from trainer.text.generation.simple import SimpleGenerator

    add = SimpleGenerator.add_request
    monkeypatch.setattr(
        SimpleGenerator, "add_request", lambda self, each: prompts.append(each.prompt.ids) or add(self, each)
    )
    exported.evaluate("val")
    evaluated = len(prompts)
    list(exported.predict([{"prompt": "a"}]))
    assert 0 < evaluated < len(prompts) and {words(built.dataset, each) for each in prompts} == {expected}


@pytest.mark.parametrize(
    ("text", "setting", "cause"),
    [
        (
            "{% generation %}{{ messages }}{% endgeneration %}\n{% if %}",
            "system=a",
            r"mine.jinja:2: not a valid Jinja",
        ),
        ("Hello.", "system=a", "mine.jinja: is not a chat template"),
        (TEMPLATE, "template_kwargs.tools=1", "'tools' is set by rlk"),
    ],
    ids=range(3),
)
def test_a_bad_template_is_refused_by_a_check(text, setting, cause):
    Path("mine.jinja").write_text(text)
    with pytest.raises(InputError, match=cause):
        check(load("rloo.yaml", CHAT, f"data.chat.{setting}"))
