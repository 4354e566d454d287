import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.support import tiny
from tests.support.running import build, load, train
from trainer import inference
from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.launch import hub
from trainer.pretrained import PretrainedSource
from trainer.text.data.rendering import Renderer

CHAT = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b c"},
    {"role": "user", "content": "d"},
    {"role": "assistant", "content": "e"},
]


def on(*rows):
    """The override that trains and evaluates on these rows."""
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data={train: rows.jsonl, val: rows.jsonl}"


def learned(method):
    """Each target's tokens, with the ones that carry a loss in brackets."""
    shown = []
    for target in method.targets:
        (completion,), (flags,) = target.group.completions, target.group.flags()
        own = (
            f"[{tiny.WORDS[i]}]" if flag else tiny.WORDS[i] for i, flag in zip(completion, flags, strict=True)
        )
        shown.append(" ".join([*(tiny.WORDS[i] for i in target.group.prompt.ids), *own]))
    return shown


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"prompt": "a b", "completion": " c"}, [], ["<bos> a b [c] [<eos>]"]),
        ({"prompt": "a", "references": [" b", " c"]}, [], ["<bos> a [b] [<eos>]", "<bos> a [c] [<eos>]"]),
        ({"prompt": "a b", "completion": " c"}, ["algorithm.loss_on=all"], ["<bos> [a] [b] [c] [<eos>]"]),
        ({"prompt": "a", "completion": " b c d"}, ["data.max_completion_tokens=2"], ["<bos> a [b] [c]"]),
        ({"text": "a b"}, [], ["<bos> [a] [b] [<eos>]"]),
        (
            {"messages": CHAT},
            [],
            ["<bos> <user> a <end> <assistant> [b] [c] [<end>] <user> d <end> <assistant> [e] [<end>]"],
        ),
        (
            {"prompt": CHAT[:3], "completion": CHAT[3:]},
            [],
            ["<bos> <user> a <end> <assistant> b c <end> <user> d <end> <assistant> [e] [<end>]"],
        ),
    ],
)
def test_which_tokens_are_learned(project, row, overrides, expected):
    assert learned(build("sft.yaml", on(row), *overrides)) == expected


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bart"])
def test_loss_and_gradient_equal_those_of_transformers_one_example_at_a_time(project, name):
    rows = [{"prompt": "a b " * (n % 7 + 1), "completion": " c d e" * (n % 5 + 1)} for n in range(24)]
    settings = ("optimizer={name: sgd, lr: 1, max_grad_norm: null}", "train.batch_size=24")
    method = build("sft.yaml", on(*rows), f"model.name=models/{name}", *settings)
    model, total, count = method.loader.load_policy().master, 0, 0
    for target in method.targets:
        prompt, (answer,) = target.group.prompt.ids, target.group.completions
        pair = (
            (prompt, answer) if method.policy.is_seq2seq else (prompt + answer, [-100] * len(prompt) + answer)
        )
        total += model(torch.tensor([pair[0]]), labels=torch.tensor([pair[1]])).loss * len(answer)
        count += len(answer)
    (total / count).backward()
    metrics = method.step(1).metrics
    assert (metrics["loss"], metrics["tokens"]) == (pytest.approx(total.item() / count, rel=1e-5), count)
    for before, after in zip(model.parameters(), method.policy.master.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("share", "most"), [(True, 1.05), (False, 1.6)])
def test_little_is_spent_on_padding(project, share, most):
    rows = [{"prompt": "a", "completion": " c" * (55 if n < 4 else n % 9 + 1)} for n in range(64)]
    method = build("sft.yaml", on(*rows), "train.batch_size=64", f"sampling.share_prefix={share}")
    fed = []
    method.policy.module.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: fed.append(ids[0].numel())
    )
    method.step(1)
    real = sum(target.group.size - 1 for target in method.targets)
    assert real <= sum(fed) <= most * real  # padding all to the longest would take 5.8 times as many


@pytest.mark.parametrize("name", ["gpt2", "t5", "bart"])
def test_four_pairs_are_learned_by_heart_and_the_export_stops_at_eos(project, name):
    pairs = {"a b": " c d e", "b a": " f", "g": " h h i j", "c c c": " a b"}
    data = on(*({"prompt": prompt, "completion": answer} for prompt, answer in pairs.items()))
    settings = (
        "train={epochs: 70, batch_size: 4, eval_every: null}",
        "optimizer.lr=0.01",
        "metrics=[exact_match]",
    )
    run = train("sft.yaml", "run", data, f"model.name=models/{name}", "evaluation.temperature=0", *settings)
    after = run.result()["metrics"]["val"]["after"]
    assert (run.result()["step"], after["exact_match"], after["truncated"]) == (70, 1, 0)
    model = (AutoModelForCausalLM if name == "gpt2" else AutoModelForSeq2SeqLM).from_pretrained(run.export)
    found = model.generate(**tiny.tokenizer()("g", return_tensors="pt"), do_sample=False)
    assert found[0, -5:].tolist() == [13, 13, 14, 15, tiny.EOS]


def test_a_real_chat_template_is_followed_token_for_token(project):
    job = load("sft.yaml", "model.name=HuggingFaceTB/SmolLM2-135M-Instruct")
    codec = Renderer(PretrainedSource(job.model.name, hub.fetch(job, quiet=True)["model.revision"]))
    parts = codec.encode_dialogue(Row({}, ""), CHAT)
    whole = codec.tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert [token for part in parts for token in part] == whole[:-1]  # all but the closing newline
    assert [codec.tokenizer.decode(part) for part in parts[1::2]] == ["b c<|im_end|>", "e<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, "a row needs a `prompt` with"),
        ({"prompt": "a"}, "this one has prompt"),
        ({"prompt": "", "completion": "b"}, "the prompt is empty"),
        ({"prompt": "a", "completion": " "}, "holds an empty answer"),
        ({"prompt": "a", "completion": None}, "must be text"),
        ({"prompt": "a", "references": []}, "must be text"),
        ({"prompt": "a", "completion": float("nan")}, "must be text"),
        ({"prompt": "a", "completion": True}, "must be text"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "has 0 images, but its messages have places for 1",
        ),
        ({"messages": CHAT, "tools": "add"}, "a list of JSON schemas"),
        ({"messages": CHAT[:3]}, "must end with an answer"),
        ({"messages": "a"}, "must be a list of messages"),
        ({"messages": CHAT}, "plain and chat prompts are mixed"),
    ],
)
def test_a_bad_row_is_named_before_a_model_loads(project, row, message):
    job = load("sft.yaml", on({"prompt": "a", "completion": " b"}, row))
    with pytest.raises(InputError, match=f"rows.jsonl:2: .*{message}"):
        job.read_data()


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        (
            {"prompt": "a", "completion": " b" * 70},
            ["metrics=[]"],
            "rows.jsonl:1: .*data.max_completion_tokens",
        ),
        ({"messages": CHAT}, ["model.name=models/t5"], "one answer at a time"),
        ({"text": "a"}, ["model.name=models/t5", "algorithm.loss_on=all"], "never predicts its prompt"),
    ],
)
def test_what_the_model_cannot_learn_is_refused(project, row, overrides, message):
    with pytest.raises(InputError, match=message):
        build("sft.yaml", on(row), *overrides)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "completion": " b", "references": None, "messages": None}, "<bos> a [b] [<eos>]"),
        ({"text": "a", "prompt": None, "completion": None}, "<bos> [a] [<eos>]"),
        (
            {
                "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, CHAT[3]],
                "completion": None,
            },
            "<bos> <user> a <end> <assistant> [e] [<end>]",
        ),
        (
            {"prompt": CHAT[:1], "completion": CHAT[1:]},
            "<bos> <user> a <end> <assistant> [b] [c] [<end>] <user> d <end> <assistant> [e] [<end>]",
        ),
        ({"prompt": CHAT[:2], "completion": " d"}, "<bos> <user> a <end> <assistant> b c [d] [<end>]"),
    ],
)
def test_null_columns_parts_exchanges_and_prefills_are_read(project, row, expected):
    assert learned(build("sft.yaml", on(row))) == [expected]


def test_a_tool_call_needs_no_content(project):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    rows = [
        {"messages": [CHAT[0], call, {"role": "tool", "content": "1"}, CHAT[3]]},
        {"messages": [CHAT[0], call]},
    ]
    read = load("sft.yaml", on(*rows)).read_data()["train"]
    assert [row["references"] for row in read] == [["e"], ['[{"function": {"name": "f"}}]']]


def test_rows_labelled_false_are_left_out_with_a_notice(project, capsys):
    labels = {" b": True, " c": False, " d": "False", " e": None}
    data = on(*({"prompt": "a", "completion": text, "label": label} for text, label in labels.items()))
    assert learned(build("sft.yaml", data)) == ["<bos> a [b] [<eos>]", "<bos> a [e] [<eos>]"]
    assert "train: left out 2 of 4 rows, which have `label: false`" in capsys.readouterr().err


def test_text_is_a_users_turn_for_a_model_trained_on_chats_even_without_its_data(project):
    overrides = (on({"messages": CHAT}), "train.steps=1")
    run, job = train("sft.yaml", "run", *overrides), load("sft.yaml", *overrides)
    as_chat = list(inference.open_export(job, run, []).predict([{"prompt": CHAT[:1]}]))
    data = Path("rows.jsonl").rename("away.jsonl")
    assert list(inference.open_export(job, run, []).predict([{"prompt": "a"}])) == as_chat

    # An export of an earlier release has no note of it, so the data decides.
    data.rename("rows.jsonl")
    file = run.export / "tokenizer_config.json"
    config = json.loads(file.read_text())
    del config["rlk_trained_on_chats"]
    file.write_text(json.dumps(config))
    assert list(inference.open_export(job, run, []).predict([{"prompt": "a"}])) == as_chat


def test_the_answers_in_a_history_are_learned(project):
    row = {"instruction": "c", "output": "d", "system": "e", "history": [["a", "b"]]}
    Path("rows.jsonl").write_text(json.dumps(row))
    group = (
        build("sft.yaml", "model.name=models/llama", "data={train: rows.jsonl, val: null}").targets[0].group
    )
    learned = [
        tiny.WORDS[each] for each, flag in zip(group.completions[0], group.flags()[0], strict=True) if flag
    ]
    assert learned == ["b", "<end>", "d", "<end>"]


def test_a_frozen_head_that_cannot_tell_the_stop_token_from_others_is_refused(project):
    model = tiny.model("llama", tie_word_embeddings=False)
    model.lm_head.weight.data[[tiny.END_OF_TURN, 13, 14, 15]] = model.lm_head.weight.data[15].clone()
    tiny.save(model, Path("base"))
    Path("rows.jsonl").write_text(json.dumps({"instruction": "a", "output": "b"}))
    settings = ("model={name: base, lora: {r: 2}}", "data={train: rows.jsonl, val: null}")
    with pytest.raises(InputError, match=r"has not learned <end>.* 3 others.*model.train_embeddings"):
        build("sft.yaml", *settings)
    method = build("sft.yaml", *settings, "model.train_embeddings=true")
    method.step(1)
    head = method.policy.state_dict()["lm_head.weight"]
    assert not head[tiny.END_OF_TURN].equal(head[15])
