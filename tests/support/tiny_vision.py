"""Tiny random vision-language models with their processors, and a task that only the image can solve."""

import json
import random
import string
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

COLOURS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 220), "yellow": (245, 220, 30)}
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'  # one token, so that it is quickly learned
_SPECIAL = ["<end>", "<user>", "<assistant>", "<tool>", "<system>", "<image>", "<boi>", "<eoi>", "<video>"]
_SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|endoftext|>"]
_TEMPLATE = """\
{% if tools %}<system>{% for t in tools %}{{ t.function.name }}{% endfor %}<end>{% endif %}\
{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}\
{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{% endif %}\
{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}\
<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
_QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 32, "initializer_range": 0.15}
_QWENS_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
_QWENS_PIXELS |= {"size": {"shortest_edge": 64, "longest_edge": 1024}}
_SQUARE = {"size": {"height": 16, "width": 16}}


def tokenizer(image):
    """Return a tokenizer of single characters and the four colours, whose template writes `image`."""
    letters = ["<unk>", *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n"]
    core = Tokenizer(models.BPE({each: n for n, each in enumerate(letters)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(_SPECIAL)
    core.add_tokens([*COLOURS, CALL])
    named = {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "video")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_TEMPLATE.replace("IMAGE", image),
        eos_token="<end>",
        pad_token="<unk>",
        extra_special_tokens=named,
    )


def write(kind, folder, **text):
    """Write a model of a Hugging Face type, with its tokenizer and its processor, and return the folder."""
    is_qwen = kind.startswith("qwen")
    words = tokenizer("<boi><image><eoi>" if is_qwen else "<boi>" if kind == "gemma3" else "<image>")
    number = words.convert_tokens_to_ids
    text = {
        "vocab_size": len(words),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
    } | text
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.15}
    text |= {"eos_token_id": number("<end>"), "bos_token_id": None, "pad_token_id": None}
    own, whole, vision, pixels = {"image_token_id": number("<image>")}, {}, _QWEN, _QWENS_PIXELS
    if is_qwen:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        own |= {"video_token_id": number("<video>"), "vision_start_token_id": number("<boi>")}
        own |= {"vision_end_token_id": number("<eoi>")}
    if kind == "qwen2_5_vl":
        vision = vision | {"window_size": 16, "fullatt_block_indexes": [1]}
    elif kind.startswith("qwen3_vl"):
        vision = vision | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    elif kind == "qwen3_5":
        vision = vision | {"num_position_embeddings": 4}
        text["rope_parameters"] |= {"partial_rotary_factor": 1.0}
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    elif kind == "idefics3":
        vision, whole, own = _SIGLIP, {"image_seq_len": 4}, own | {"scale_factor": 2, "pad_token_id": None}
        pixels = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        pixels |= {"max_image_size": {"longest_edge": 16}}
    elif kind == "gemma3":
        vision, whole, own = _SIGLIP, {"image_seq_length": 4}, own | {"mm_tokens_per_image": 4}
        pixels = {"image_processor_type": "Gemma3ImageProcessor", **_SQUARE}
    elif kind == "llava":
        vision, pixels = (
            _SIGLIP | {"model_type": "siglip_vision_model"},
            {"image_processor_type": "SiglipImageProcessor", **_SQUARE},
        )
        own |= {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
        whole = {"patch_size": 4, "vision_feature_select_strategy": "full"}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(vision), **own)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's starts as zeros
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(pixels))
    (Path(folder) / "processor_config.json").write_text(json.dumps(whole))
    return folder


def shape(colour, seed=0, size=(16, 16)):
    """Return a square of a colour, at a random place on grey."""
    image, rng = PIL.Image.new("RGB", size, "gray"), random.Random(seed)
    x, y = rng.randint(0, size[0] - 11), rng.randint(0, size[1] - 11)
    PIL.ImageDraw.Draw(image).rectangle((x, y, x + 10, y + 10), COLOURS[colour])
    return image


def write_rows(name, count, *, first=0, shuffled=False, **columns):
    """Write rows that ask one question, and whose answers are the colours of their images unless `shuffled`.

    In `columns`, `{colour}` stands for a row's answer, and `{other}` for a wrong one.
    """
    Path("images").mkdir(exist_ok=True)
    names, lines = list(COLOURS), []
    for n in range(first, first + count):
        shape(names[(n // 4 if shuffled else n) % 4], n // 16 if shuffled else n).save(
            file := f"images/{name}{n}.png"
        )
        filled = {
            key: each.format(colour=names[n % 4], other=names[(n + 1) % 4]) for key, each in columns.items()
        }
        lines.append(json.dumps({"prompt": "?", "image": file} | filled) + "\n")
    Path(f"{name}.jsonl").write_text("".join(lines))
