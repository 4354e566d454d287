"""Chats through real templates, and completions through the three families of tokenizers."""

import json
import random
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.text.config.sampling import SamplingSettings
from trainer.text.data.rendering import Renderer
from trainer.text.generation.generator import SamplingParams

TEMPLATES = {
    file.stem: file.read_text()
    for file in sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
}
MARKER = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</?(?:think|assistant|s)>|<\w+_of_\w+>")
ROW = Row({}, "rows.jsonl:1")
TOOL = {"type": "function", "function": {"name": "tide", "description": "When.", "parameters": {}}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


CHAT = [user("Q-one?"), assistant("A-one."), user("Q-two?"), assistant("A-two.")]


def renderer_of(tokenizer, said=None):
    source = SimpleNamespace(
        name="the-model",
        tokenizer=lambda: tokenizer,
        config=lambda: SimpleNamespace(is_encoder_decoder=False),
        generation_config=lambda: SimpleNamespace(eos_token_id=None),
    )
    return Renderer(source, say=(said if said is not None else []).append)


def byte_level(template=None):
    """A token for each byte, and a special one for each of the template's markers."""
    core = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted({"<think>", "</think>", *MARKER.findall(template or "")}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<BOS>", eos_token="<EOS>", chat_template=template
    )


def sentencepiece(template=None):
    words = ["<unk>", "<s>", "</s>", *"▁\n?.-QAabcdefghijklmnopqrstuvwxyz", "▁t", "▁to"]
    tokenizer = transformers.LlamaTokenizer(
        vocab={word: n for n, word in enumerate(words)}, merges=[("▁", "t"), ("▁t", "o")]
    )
    tokenizer.add_tokens(["<think>", *MARKER.findall(template or "")], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def wordpiece():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "go", "##ing", "to"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    return tokenizer


def texts(name, messages, row=ROW, first=1, said=None):
    """The text of each prompt and answer, for each of a chat's sequences."""
    renderer = renderer_of(byte_level(TEMPLATES[name]), said)
    sequences = renderer.encode_answers(row, messages, first)
    return [[renderer.tokenizer.decode(part) for part in parts] for parts in sequences]


def follows_its_template(name):
    said = []
    renderer = renderer_of(byte_level(TEMPLATES[name]), said)
    tokenizer = renderer.tokenizer
    for chat in (CHAT[:2], CHAT):
        parts = renderer.encode_dialogue(ROW, chat)
        given = chat
        if re.match(r"idefics|llava|smolvlm(?!_v2)", name):
            given = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
        whole, ids = tokenizer.apply_chat_template(given)["input_ids"], [i for part in parts for i in part]
        assert ids[:-1] == whole[: len(ids) - 1] and ids[-1] in renderer.stop_ids
        assert ids[-1] == whole[len(ids) - 1] if len(whole) >= len(ids) else name.startswith("glm")
        for part, message in zip(parts, chat, strict=True):
            text = tokenizer.decode(part)
            assert re.findall(r"[QA]-\w+[?.]", text) == [message["content"]]
            if message["role"] == "assistant":
                assert re.fullmatch(r"(final|to=user)?A-\w+\.", re.sub(r"<[^<>]+>|\s", "", text))
                assert part[-1] in tokenizer.added_tokens_decoder
    assert not said


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "gptoss", "glm5", "olmo3_think", "phi3", "llava_next"],
)
def test_a_template_that_rewrites_turns_gives_its_own_tokens_and_only_answers_are_learned(name):
    follows_its_template(name)


@pytest.mark.long
def test_so_does_every_template_of_trl():
    failed = {}
    for name in TEMPLATES:
        try:
            follows_its_template(name)
        except (AssertionError, InputError) as error:
            failed[name] = str(error)[:200]
    assert len(TEMPLATES) > 100 and not failed, json.dumps(failed, indent=1)


def test_reasoning_that_a_later_turn_would_drop_is_learned_in_a_sequence_of_its_own():
    chat = [CHAT[0], assistant("A-one.", reasoning_content="Hm."), *CHAT[2:]]
    (_, first), (prompt, second) = texts("qwen3", chat)
    assert first == "<think>\nHm.\n</think>\n\nA-one.<|im_end|>"
    assert "Hm." not in prompt and "A-one." in prompt and second.endswith("A-two.<|im_end|>")
    with pytest.raises(InputError, match=r"rows.jsonl:1: .* the-model rewrites .* give each a row"):
        renderer_of(byte_level(TEMPLATES["qwen3"])).encode_dialogue(ROW, chat)


def test_reasoning_that_deepseek_strips_from_the_content_is_learned():
    ((prompt, answer),) = texts("deepseek_r1_distill", [CHAT[0], assistant("<think>\nHm.\n</think>\n\nSo.")])
    assert prompt.endswith("<think>\n") and answer.startswith("Hm.\n</think>\n\nSo.<")


@pytest.mark.parametrize("name", ["mistral", "mistral_v2"])
def test_a_system_prompt_that_moves_with_the_last_turn_is_before_every_answer(name):
    sequences = texts(name, CHAT, Row({"system": "Be brief."}, ""))
    assert all("Be brief." in parts[0] for parts in sequences)
    assert [answer.strip() for parts in sequences for answer in parts[1::2]] == ["A-one.<EOS>", "A-two.<EOS>"]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_coder", "deepseekv3", "llama3_1", "gptoss", "glm5"]
)
@pytest.mark.parametrize("arguments", [{"port": "Cork"}, '{"port": "Cork"}'])
def test_a_tool_call_is_learned_and_the_tools_reply_is_not(name, arguments):
    call = assistant(None, tool_calls=[{"function": {"name": "tide", "arguments": arguments}}])
    chat = [CHAT[0], call, {"role": "tool", "content": "NOON", "tool_calls": None}, CHAT[3]]
    learned = "".join(answer for parts in texts(name, chat) for answer in parts[1::2])
    assert all(word in learned for word in ("tide", "Cork", "A-two."))
    assert not any(word in learned for word in ("NOON", "None", '\\"'))


def test_a_token_that_also_ends_reasoning_does_not_stop_a_completion():
    renderer = renderer_of(byte_level(TEMPLATES["inkling"]))
    stops = renderer.tokenizer.convert_ids_to_tokens(renderer.stop_ids)
    assert set(stops) == {"<EOS>", "<|content_model_end_sampling|>"}


def test_columns_reach_the_template():
    columns = {"system": "Be brief.", "tools": json.dumps([TOOL])}
    row = Row(columns | {"chat_template_kwargs": {"enable_thinking": False}}, "")
    ((prompt, answer),) = texts("qwen3", CHAT[:2], row)
    assert "Be brief." in prompt and json.dumps(TOOL) in prompt and prompt.endswith("</think>\n\n")
    assert answer == "A-one.<|im_end|>"


def test_what_a_template_leaves_out_is_named():
    said, row = [], Row({"tools": [TOOL], "chat_template_kwargs": {"effort": 1}}, "rows.jsonl:1")
    texts("llama3", [CHAT[0], CHAT[1]], row, said=said)
    names = [re.search("`(.*?)`", line)[1] for line in said]
    assert names == ["chat_template_kwargs.effort", "tools"]
    with pytest.raises(InputError, match="leaves out the `reasoning_content` of message 2; to train on it"):
        texts("llama3", [CHAT[0], assistant("A.", thinking="Hm.")])
    with pytest.raises(InputError, match=r"the-model .*`tool_calls`"):
        texts("llama3", [CHAT[0], assistant("A.", tool_calls=[{"function": {"name": "tide"}}])])


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3", "idefics3"])
def test_content_in_parts_is_read_as_its_text(name):
    parts = [{"type": "text", "text": "Q-"}, {"type": "text", "text": "one?"}]
    assert texts(name, [user(parts), assistant(parts)]) == texts(name, [CHAT[0], assistant("Q-one?")])


def test_an_answer_goes_on_from_a_prefill():
    renderer = renderer_of(byte_level(TEMPLATES["qwen2_5"]))
    row = Row({"prompt": [CHAT[0], assistant("Working:")]}, "")
    assert renderer.tokenizer.decode(renderer.tokenize_prompts([row])[0]).endswith("assistant\nWorking:")
    assert renderer.tokenizer.decode(renderer.encode_answer(row, " 24")) == " 24<|im_end|>"
    assert renderer.is_continued(row) and not renderer.is_continued(Row({"prompt": CHAT[:1]}, ""))


def test_sentencepiece_puts_no_space_before_a_turn():
    renderer = renderer_of(sentencepiece(TEMPLATES["phi3"]))
    parts = renderer.encode_dialogue(ROW, CHAT)
    assert [i for part in parts for i in part] == renderer.tokenizer.apply_chat_template(CHAT)["input_ids"]


@pytest.mark.parametrize(
    ("make", "tokens", "text"),
    [
        (byte_level, ["Ġ", "<think>", "a", "Ġ", ".", "</think>", "<EOS>"], " <think>a .</think>"),
        (sentencepiece, ["▁to", "<think>", "▁to", "</s>"], " to<think> to"),
        (sentencepiece, ["s", "▁to"], "s to"),
        (wordpiece, ["##ing", "to", "[SEP]"], "ing to"),
        (wordpiece, ["to", "<think>"], " to <think>"),
    ],
)
def test_a_completion_reads_as_the_model_wrote_it(make, tokens, text):
    renderer = renderer_of(make())
    assert renderer.decode(renderer.tokenizer.convert_tokens_to_ids(tokens), continues=True) == text


@pytest.mark.parametrize(
    ("stop", "continued", "reply"),
    [(" to", "", ""), ("<think>", " to", "to"), ("k>s", " to<thin", "to<thin")],
)
def test_stop_strings_are_found_in_that_text(stop, continued, reply):
    renderer = renderer_of(sentencepiece())
    ids = renderer.tokenizer.convert_tokens_to_ids(["▁to", "<think>", "s"])
    params = SamplingParams.of(renderer, SamplingSettings(stop=[stop]))
    assert params.stop.has_ended(ids, 3)
    assert (params.text_of(renderer, ids, continues=True), params.text_of(renderer, ids)) == (
        continued,
        reply,
    )


def random_chat(draw):
    """Return a chat in which each text is a word of its own, and those words in their order."""
    words = []

    def word():
        words.append(f"Word{len(words)}x")
        return words[-1]

    chat = [{"role": "system", "content": word()}] if draw.random() < 0.3 else []
    for _ in range(draw.randint(1, 3)):
        chat.append({"role": draw.choice(["user"] * 9 + ["narrator"]), "content": word()})
        if ids := [f"call{len(words):03d}{n:02d}" for n in range(draw.choice([0, 0, 1, 2]))]:
            functions = [{"name": "tide", "arguments": {"at": word()}} for _ in ids]
            calls = [
                {"type": "function", "id": a, "function": b} for a, b in zip(ids, functions, strict=True)
            ]
            chat.append(assistant("", tool_calls=calls))
            chat += [
                {"role": "tool", "name": "tide", "tool_call_id": each, "content": word()} for each in ids
            ]
        chat.append(assistant(word()))
    return chat, words


@pytest.mark.parametrize(
    "name",
    [name if n % 8 == 0 else pytest.param(name, marks=pytest.mark.long) for n, name in enumerate(TEMPLATES)],
)
def test_every_part_of_a_chat_is_written_once_and_in_order_or_the_row_is_refused(name):
    template, draw = renderer_of(byte_level(TEMPLATES[name])).template, random.Random(name)
    for _ in range(12):
        chat, words = random_chat(draw)
        try:
            asked = template.render(ROW, [*chat, user("?")])  # some write the system prompt only then
            found = re.findall(r"Word\d+x", asked)
        except InputError as error:
            assert str(error).startswith("rows.jsonl:1: the chat template of the-model")
            continue
        may_move = words[:1] * (chat[0]["role"] == "system")
        assert sorted(found) == sorted(words)
        assert [each for each in found if each not in may_move] == words[len(may_move) :]


def test_a_template_may_write_the_system_prompt_only_before_the_answer_that_is_asked_for():
    template = TEMPLATES["mistral"].replace("loop.first and system", "loop.last and system")
    renderer = renderer_of(byte_level(template))
    sequences = renderer.encode_answers(Row({"system": "Be brief."}, ""), CHAT)
    assert ["Be brief." in renderer.tokenizer.decode(parts[0]) for parts in sequences] == [True, True]


def called(*arguments):
    return assistant("", tool_calls=[{"function": {"name": "tide", "arguments": each}} for each in arguments])


@pytest.mark.parametrize(
    ("name", "chat", "cause"),
    [
        (
            "qwen2_5",
            [{"role": "narrator", "content": "Q"}, CHAT[1]],
            "leaves out message 1, of the role 'narrator'",
        ),
        ("gptoss", [CHAT[0], called({"at": 1}, {"at": 2})], "call 2 in message 2; give each call a message"),
    ],
)
def test_what_a_template_loses_is_named(name, chat, cause):
    with pytest.raises(InputError, match=cause):
        texts(name, chat)


@pytest.mark.parametrize("name", ["qwen2_5", "gemma4"])
def test_arguments_as_json_text_give_the_tokens_of_an_object(name):
    assert texts(name, [CHAT[0], called('{"at":1}')]) == texts(name, [CHAT[0], called({"at": 1})])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_an_answer_of_weight_0_is_read_and_not_learned(name):
    ((prompt, answer),) = texts(name, [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]])
    assert "A-one." in prompt and "A-two." in answer
    ((prompt, answer),) = texts(name, [*CHAT[:3], CHAT[3] | {"weight": 0}])
    assert "A-one." in answer and "two" not in prompt + answer


def test_a_text_that_begins_with_bos_gets_no_second_one():
    tokenizer = sentencepiece()
    tokenizer.add_bos_token = True
    rows = [Row({"prompt": text}, "row") for text in ("<s>to", "to")]
    assert [ids.count(tokenizer.bos_token_id) for ids in renderer_of(tokenizer).tokenize_prompts(rows)] == [
        1,
        1,
    ]


def test_a_prompt_far_beyond_the_context_is_refused_by_its_start(monkeypatch):
    renderer, sizes = renderer_of(byte_level()), []
    monkeypatch.setattr(Renderer, "positions", 64)
    monkeypatch.setattr(renderer, "_bare", lambda text: sizes.append(len(text)) or [0] * len(text))
    with pytest.raises(InputError, match="a prompt of 3,000,000 characters exceeds the 64 positions"):
        renderer.refuse_if_far_too_long(Row({"prompt": "a" * 3_000_000}, "row"))
    assert sum(sizes) < 100_000


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_a_template_under_the_name_that_it_reads(name, field):
    ((_, answer),) = texts(name, [CHAT[0], assistant("A.", **{field: "Hm."})])
    assert "Hm." in answer


def test_arguments_that_are_no_json_are_not_quoted_a_second_time():
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
    with pytest.raises(InputError, match="quotes a second time the arguments of call 1"):
        renderer_of(byte_level(template + "{% endfor %}")).template.render(ROW, [CHAT[0], called("{at")])
