"""Every way of computing with images gives the log-probabilities of transformers' own forward pass."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support.running import build
from tests.support.tiny_vision import shape
from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.text.config.layouts import in_our_layout
from trainer.text.generation.generator import Request
from trainer.text.generation.paged import PagedGenerator
from trainer.text.generation.simple import SimpleGenerator
from trainer.text.models import vision
from trainer.text.types import Group, Prompt

FAST = ["qwen2_5_vl", "qwen3_vl", "idefics3"]
OTHERS = ["gemma3", "qwen3_5", pytest.param("llava", marks=pytest.mark.long)]
ROWS = [
    ("no image, but some words", []),
    ("<image>what?", [shape("red")]),
    ("<image>what?", [shape("blue")]),  # the same token ids as the last, but for the image
    ("is <image> like <image>?", [shape("green", size=(40, 16)), shape("yellow", size=(16, 24))]),
]


def started(folder, *overrides):
    method = build("job.yaml", f"model.name={folder}", "sampling.max_new_tokens=5", *overrides)
    rows = [
        in_our_layout(Row({"prompt": [{"role": "user", "content": text}], "images": images}, "row"))
        for text, images in ROWS
    ]
    return method, [each.prompt for each in method.dataset.encode(rows, 5, None)]


def transformers_own(method, model, number, completion):
    """Return a completion's log-probabilities, with the inputs that the whole processor makes of a row."""
    (text, images), renderer = ROWS[number], method.dataset.renderer
    parts = [
        each for own in text.split("<image>") for each in ({"type": "image"}, {"type": "text", "text": own})
    ]
    chat = renderer.tokenizer.apply_chat_template(
        [{"role": "user", "content": parts[1:]}], tokenize=False, add_generation_prompt=True
    )
    inputs = dict(
        renderer.images._processor(text=[chat], images=[images] if images else None, return_tensors="pt")
    )
    prompt, more = inputs["input_ids"].shape[1], len(completion) - 1
    inputs["input_ids"] = torch.cat(
        [inputs["input_ids"], torch.tensor([completion[:-1]], dtype=torch.long)], 1
    )
    for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, more), value=name == "attention_mask")
    logits = model(**inputs, use_cache=False).logits[0, prompt - 1 :]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def own_logprobs(model, groups):
    ids = [token for group in groups for each in group.completions for token in each]
    return model.predict(groups).logits.log_softmax(-1)[range(len(ids)), ids]


@pytest.mark.parametrize("kind", FAST + OTHERS)
@torch.no_grad()
def test_packed_padded_paged_and_simple_passes_equal_transformers(vlm, kind):
    model, completions = AutoModelForImageTextToText.from_pretrained(vlm(kind)), [[5, 9, 7], [8], [3, 4]]
    for shares in ("true", "false"):
        method, prompts = started(vlm(kind), f"sampling.share_prefix={shares}")
        assert method.policy.execution.shares_prefix == (shares == "true" and kind != "gemma3")
        expected = [transformers_own(method, model, n, each) for n in range(4) for each in completions]
        found = own_logprobs(method.policy, [Group(each, completions) for each in prompts])
        torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)
        assert (expected[3] - expected[6]).abs().max() > 0.01  # the image matters
        generator = method.loader.generator(method.policy)
        is_paged = shares == "true" and kind not in ("gemma3", "qwen3_5")
        assert isinstance(generator, PagedGenerator if is_paged else SimpleGenerator)
        assert_it_samples_as_transformers(method, model, generator, prompts)


def assert_it_samples_as_transformers(method, model, generator, prompts):
    params, image_token = method.loader.sampling, method.dataset.renderer.images.token_id
    params = replace(
        params, processor=replace(params.processor, stop_ids=(image_token,))
    )  # transformers' limit
    generator.sync_weights()
    drawn = generator.generate_all([Request(prompts[n // 2], n, params, n) for n in range(8)])
    for n, each in enumerate(drawn):
        expected = transformers_own(method, model, n // 2, each.ids)
        torch.testing.assert_close(torch.tensor(each.log_probs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fixed_rows", [False, True])
@torch.no_grad()
def test_images_survive_chunked_prefills_preemption_and_drafts(vlm, fixed_rows):
    method, prompts = started(vlm("qwen3_vl"), "sampling.max_new_tokens=40")
    usual = method.loader.engine
    sizes = {"prefill_tokens": 3, "cache_bytes": 1, "draft_tokens": 2, "batch_invariant": fixed_rows}
    generator = PagedGenerator(method.policy, usual.kernels, replace(usual.config, **sizes))
    model = AutoModelForImageTextToText.from_pretrained(vlm("qwen3_vl"))
    assert_it_samples_as_transformers(method, model, generator, prompts)
    assert generator.preemptions


@torch.no_grad()
def test_a_sampled_image_token_is_an_ordinary_token(vlm):
    method, prompts = started(vlm("qwen3_vl"))
    token = method.dataset.renderer.images.token_id
    whole = own_logprobs(method.policy, [Group(prompts[1], [[5, token, 7]])])
    torch.testing.assert_close(whole[:2], own_logprobs(method.policy, [Group(prompts[1], [[5, token]])]))
    method.loader.engine.sync_weights()
    request = Request(prompts[1].then([5, token]), 0, replace(method.loader.sampling, max_new_tokens=1))
    (drawn,) = method.loader.engine.generate_all([request])
    expected = own_logprobs(method.policy, [Group(Prompt(request.prompt.ids), [drawn.ids])])
    assert drawn.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "lost"),
    [("qwen3_vl", "position_ids"), ("qwen3_vl", "deepstack_visual_embeds"), ("gemma3", None)],
)
def test_a_mistake_that_sampler_and_trainer_would_share_is_found_at_start_up(vlm, monkeypatch, kind, lost):
    usual = vision._arguments_of_the_trunk
    monkeypatch.setattr(vision, "_arguments_of_the_trunk", lambda *given: usual(*given) | {lost: None})
    monkeypatch.setattr(vision, "_TOKEN_TYPES", ())
    with pytest.raises(InputError, match="differs from that of transformers' own forward pass"):
        started(vlm(kind))


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
def test_a_trained_tower_gets_transformers_gradient_and_a_zero_one_without_images(vlm, kind):
    method, prompts = started(vlm(kind), "model={freeze_towers: false, gradient_checkpointing: true}")
    model, completions = AutoModelForImageTextToText.from_pretrained(vlm(kind)), [[5, 9], [8]]
    own_logprobs(method.policy, [Group(prompts[0], completions)]).sum().backward()
    with_gradients = {name for name, each in method.policy.named_parameters() if each.grad is not None}
    own_logprobs(method.policy, [Group(each, completions) for each in prompts[1:]]).sum().backward()
    sum(transformers_own(method, model, n, each).sum() for n in range(4) for each in completions).backward()
    assert with_gradients == {name for name, each in model.named_parameters() if each.grad is not None}
    for name, weight in method.policy.named_parameters():
        torch.testing.assert_close(weight.grad, model.get_parameter(name).grad, atol=1e-3, rtol=1e-3)


def test_an_image_is_encoded_once_for_its_group_the_sampler_the_trainer_and_the_reference(monkeypatch):
    method, usual, encoded = build("job.yaml", "algorithm.kl_coef=0.1"), vision.ImageEncoder._encode, []
    monkeypatch.setattr(
        vision.ImageEncoder, "_encode", lambda own, image: encoded.append(image) or usual(own, image)
    )
    method.step(1)
    assert sorted(encoded) == sorted({each.row["image"] for each in method.dataset.batch(1)})
