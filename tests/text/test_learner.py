"""What a training step costs: its passes, and the host's reads of the device."""

import pytest
import torch

from tests.support import tiny
from tests.support.running import build, load
from trainer.errors import InputError
from trainer.gpu_test.tracing import trace
from trainer.text.generation.generator import SamplingParams
from trainer.text.generation.inference_model import InferenceModel
from trainer.text.generation.kv_cache import CacheShape
from trainer.text.generation.model_runner import ModelRunner
from trainer.text.kernels import load_kernels
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.learner import Learner, MicroBatch
from trainer.text.memory.sizing import LOGITS_AT_ONCE
from trainer.text.models.language_model import Execution, LanguageModel

FULL_LENGTH = ("sampling.min_new_tokens=6", "data.train=one.txt", "train.batch_size=4")
META = torch.device("meta")


@pytest.fixture(autouse=True)
def _one_prompt(project):
    (project / "one.txt").write_text("a b\n")


def passes(*settings, **options):
    """Take a step. Return the tokens of the policy's passes without gradients and with, and the gradient."""
    method, fed, gradients = build("rloo.yaml", *FULL_LENGTH, *settings, **options), {False: [], True: []}, []
    embedding, update = method.policy.module.get_input_embeddings(), method.optimizer.step
    embedding.register_forward_pre_hook(lambda _, ids: fed[torch.is_grad_enabled()].append(ids[0].numel()))
    method.optimizer.step = lambda step: gradients.append(method.optimizer.gradient.clone()) or update(step)
    method.step(1)
    return fed[False], fed[True], gradients[0]


@pytest.mark.parametrize(("variant", "extra_pass"), [("rloo", True), ("grpo", False)])
def test_a_budget_bounds_each_pass_and_only_a_kl_in_the_reward_needs_a_second(variant, extra_pass):
    # A group is a prompt of 3 tokens, and 3 completions that feed 5 each.
    whole, packed, split = (
        passes(f"algorithm.variant={variant}", f"train.micro_batch_tokens={budget}")
        for budget in (999, 40, 14)
    )
    assert (whole[:2], packed[:2]) == (([], [72]), ([], [36, 36]))
    assert sorted(split[1]) == [8] * 4 + [13] * 4
    assert split[0] == split[1] * extra_pass
    for each in (packed, split):
        torch.testing.assert_close(each[2], whole[2])


def test_groups_with_no_gradient_are_not_computed(project, monkeypatch):
    (project / "some.py").write_text(
        "def some(prompts):\n    return [n * (n < 3) for n in range(len(prompts))]\n"
    )
    settings = ("rewards=[{type: python, function: 'some.py:some'}]", "algorithm.kl_coef=0")
    skipping = passes(*settings)
    monkeypatch.setattr(Learner, "token_budget", None)  # without one, passes have a fixed number of sequences
    everything = passes(*settings)
    assert (skipping[1], everything[1]) == (
        [13],
        [72],
    )  # the middle one of 0, 1 and 2 has the advantage 0 too
    torch.testing.assert_close(skipping[2], everything[2])


def test_a_budget_is_refused_where_it_would_be_ignored():
    with pytest.raises(InputError, match="give either micro_batch_size or micro_batch_tokens"):
        load("rloo.yaml", "train={micro_batch_tokens: 100, micro_batch_size: 2}")
    with pytest.raises(
        InputError, match=r"the method gec does not pack by tokens; use train\.micro_batch_size"
    ):
        load("gec.yaml", "train.micro_batch_tokens=100")


def without_values(kind):
    """A bf16 model on the meta device, where any read by the host raises."""
    model = LanguageModel(tiny.model(kind), Execution(shares_prefix=True, kernels="triton"))
    model.module.to(META, torch.bfloat16)
    model.device, model.execution = META, Execution(torch.bfloat16, shares_prefix=True, kernels="triton")
    return model


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_the_host_reads_nothing_in_a_micro_batch_and_no_logits_are_in_fp32(interpreter, kind, monkeypatch):
    monkeypatch.setitem(LOGITS_AT_ONCE, "meta", 2**20)
    method, model = build("rloo.yaml", *FULL_LENGTH, "sampling.top_p=0.9"), without_values(kind)
    _, batch = method.roll_out(1)
    method.score(batch)

    def learn():
        method.policy = model
        method.loss(MicroBatch(batch, method.distribution, META))[0].backward()

    launches = trace(learn, run_kernels=False)
    names = [each.name for each in launches]
    assert names.count("_varlen_attn.default") == names.count("_varlen_attn_backward.default") == 2
    assert not any("softmax" in name for name in names)
    assert not any("float32 torch.Size([72, 16])" in each.arguments for each in launches)


@pytest.mark.parametrize(("kind", "in_a_block"), [("qwen2", 10), ("qwen3", 12), ("gpt2", 11)])
def test_the_host_reads_nothing_in_a_decode_step_of_ten_kernels_a_block(interpreter, kind, in_a_block):
    def launches(layers):
        policy = LanguageModel(tiny.model(kind, num_hidden_layers=layers), Execution(shares_prefix=True))
        model, kernels = InferenceModel(policy, load_kernels("triton")), load_kernels("triton")
        model.module.to(META)
        model.device, shape = META, CacheShape(layers, 4 if kind == "gpt2" else 2, 8, torch.float32)
        runner = ModelRunner(model, kernels, shape, sequences=8, max_length=40, pages=9, sync_interval=16)
        params = SamplingParams(LogitsProcessor((0, 2), 0.7, 2, top_p=0.9), 9)
        return len(trace(lambda: runner.step(params, 8), run_kernels=False))

    assert launches(3) - launches(2) == in_a_block
