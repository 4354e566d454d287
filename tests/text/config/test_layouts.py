"""The same example, as different tools save it, gives the same row."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.running import load
from trainer.errors import InputError

pytestmark = pytest.mark.usefixtures("project")


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


def job_of(method, *rows, file="rows.jsonl"):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return load(f"{method}.yaml", f"data={{train: {file}, val: null}}", "train.eval_every=null")


def read(method, *rows, **options):
    return job_of(method, *rows, **options).read_split("train")


Q, A, B = says("user", "Q"), says("assistant", "A"), says("assistant", "B")
TIDE, MOON = {"name": "tide", "arguments": {"at": 1}}, {"name": "moon", "arguments": {"of": "Mars"}}


def calls(*functions):
    return says("assistant", "", tool_calls=[{"type": "function", "function": each} for each in functions])


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                says("User", "Q"),
                says("assistant", None, function_call=TIDE),
                says("function", "R"),
                A,
            ]
        },
        {
            "messages": [
                Q,
                says("tool_call", json.dumps(TIDE)),
                says("tool_response", "R"),
                says("model", "A"),
            ]
        },
        {
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", json.dumps(TIDE)), ("observation", "R"), ("gpt", "A")
            )
        },
    ],
)
def test_a_chat_with_a_call(row):
    assert read("sft", row)[0]["messages"] == [Q, calls(TIDE), says("tool", "R"), A]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "input": "", "output": "B", "history": [["Q", "A"]]},
        {"query": "Q", "response": "B", "history": [["Q", "A"]]},
        {"prompt": [Q, A, Q], "reward_model": {"style": "rule", "ground_truth": "B"}},
        {"messages": [Q, A, Q], "completion": "B"},
        {"messages": [Q, A, Q, B], "reward_model": {"ground_truth": "7"}},
    ],
)
def test_a_question_with_its_answer(row):
    (found,) = read("sft", row)
    assert (found["prompt"], found["references"]) == ([Q, A, Q], ["B"])


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": sharegpt(("human", "Q"))}
        | dict(zip(("chosen", "rejected"), sharegpt(("gpt", "A"), ("gpt", "B")), strict=True)),
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"messages": [Q, A], "rejected_response": "B"},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"instruction": "Q", "chosen_response": "A", "rejected_response": "B"},
        {"instruction": "Q", "rejected_response": "B", "chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]},
        {"question": "Q", "messages": [Q, A], "chosen": [Q, A], "rejected": [Q, B]},
    ],
)
def test_a_pair(row):
    (found,) = read("dpo", row)
    assert (found["prompt"], found["chosen"], found["rejected"]) == ([Q], [A], [B])


def test_a_pair_keeps_the_start_of_its_prompt_that_its_chats_lack():
    system = says("system", "S")
    assert read("dpo", {"prompt": [system], "chosen": [Q, A], "rejected": [Q, B]})[0]["prompt"] == [system, Q]


@pytest.mark.parametrize(
    ("method", "row", "cause"),
    [
        ("dpo", {"Question": "Q", "chosen": "A", "rejected": "B"}, "data.columns: {prompt: Question}"),
        (
            "dpo",
            {"prompt": [says("user", "P")], "chosen": [Q, A], "rejected": [Q, B]},
            "is not how the chats",
        ),
        ("dpo", {"prompt": [Q], "chosen": [A | {"weight": 0}], "rejected": [B]}, "a pair is scored whole"),
        ("sft", {"messages": [Q, A | {"weight": 0.5}]}, "message 2 of 'messages' has the weight 0.5"),
        ("sft", {"messages": [Q, says("function_call", "tide(1)"), A]}, "a call must be JSON"),
        ("rloo", {"prompt": "Q", "video": "cat.mp4"}, "has the column 'video'"),
        ("rloo", {"prompt": "Q", "image": "cat.png"}, "set data.image_folder"),
        ("rloo", {"prompt": "<image> Q", "images": ["17"]}, "set data.image_folder"),
        ("rloo", {"prompt": "Q", "image": {"bytes": None, "path": "17"}}, "set data.image_folder"),
    ],
)
def test_a_row_that_would_lose_something_is_refused(method, row, cause):
    with pytest.raises(InputError, match=r"rows\.jsonl:1: ") as raised:
        read(method, row)
    assert cause in str(raised.value)


def test_an_instruction_keeps_its_passage_and_is_not_repeated_or_shown_against_an_environments_will():
    assert read("sft", {"instruction": "Q", "context": "P", "response": "A"})[0]["prompt"] == [
        says("user", "Q\nP")
    ]
    (pair,) = read("dpo", {"instruction": "Q?", "chosen": "Human: Q? Bot: A", "rejected": "Human: Q? Bot: B"})
    assert (pair["prompt"], pair["chosen"]) == ("Human: Q? Bot:", " A")
    Path("rows.jsonl").write_text('{"instruction": "a hidden goal"}')
    Path("mine.py").write_text("class Game:\n    def reset(self, instruction): ...")
    job = load("rloo.yaml", "data.train=rows.jsonl", "environment=mine.py:Game")
    assert job.read_split("train")[0]["prompt"] == [says("user", "")]


def test_a_containers_image_is_an_ordinary_column():
    assert read("rloo", {"prompt": "Q", "image": "python:3.11", "images": []})[0]["image"] == "python:3.11"


def test_parquet_gives_each_call_its_own_arguments():
    rows = [{"messages": [Q, calls(each)]} for each in (TIDE, MOON)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    assert [each["messages"][1] for each in read("sft", file="rows.parquet")] == [calls(TIDE), calls(MOON)]


def test_a_file_to_predict_from_may_have_the_jobs_columns_or_any_layout():
    job_of("sft", {"Question": "Q"}, {"prompt": "Q"}, {"messages": [Q, A]})
    data = load("sft.yaml", "data.columns={prompt: question, completion: answer}").data
    assert [each["prompt"] for each in data.inputs(Path("rows.jsonl"))] == ["Q", "Q", [Q]]
