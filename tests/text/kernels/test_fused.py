"""The Triton kernels under the interpreter. `make kernels` compiles them, and `rlk gpu-test` runs them."""

from dataclasses import replace

import pytest
import torch

from tests.support import tiny
from tests.support.scoring import score
from tests.text.models.test_paths import GROUPS, WARM, gradient, one_by_one
from trainer.text.kernels import checks, load_kernels
from trainer.text.kernels.checks import TOLERANCE, KernelShapes, kernel_errors
from trainer.text.kernels.types import LogitsProcessor
from trainer.text.models.language_model import Execution, LanguageModel

pytestmark = pytest.mark.usefixtures("interpreter")
CPU = torch.device("cpu")
# No size is a power of two, and a row of the vocabulary or of the network takes several blocks.
ODD = KernelShapes(
    vocabulary=4500, hidden=24, inner=1100, heads=3, key_heads=1, head_dim=12, window=50, cap=2.0
)


def test_each_kernel_equals_its_plain_form_at_awkward_shapes():
    errors = dict(kernel_errors(ODD, [LogitsProcessor((0, 4499), 0.7, 2, min_p=0.01)], CPU, torch.float32))
    assert len(errors) == 6 and max(errors.values()) < 1e-5


def test_bisection_finds_the_cutoffs_among_the_ties_of_bf16():
    processor = LogitsProcessor((), 1.5, top_k=150, top_p=0.99)  # the cutoff is a negative logit
    errors = dict(kernel_errors(replace(ODD, vocabulary=200, inner=8), [processor], CPU, torch.bfloat16))
    del errors["paged_attention"]  # the interpreter cannot multiply matrices in bf16
    assert errors["sample 1"] < 1e-5 and max(errors.values()) < TOLERANCE[torch.bfloat16]


def test_the_check_notices_a_kernel_that_is_slightly_wrong(monkeypatch):
    fused = load_kernels("triton")
    wrong = replace(fused, silu_mul=lambda gate, up: 1.001 * fused.silu_mul(gate, up))
    monkeypatch.setattr(
        checks, "load_kernels", lambda name, **_: wrong if name == "triton" else load_kernels(name)
    )
    errors = kernel_errors(replace(ODD, inner=8), [], CPU, torch.float32)
    assert next(name for name, error in errors if error > TOLERANCE[torch.float32]) == "silu_mul"


def test_logits_that_are_not_finite_show_in_the_log_probability_and_still_give_a_token():
    logits = torch.zeros(3, 20).index_put_(
        (torch.arange(2), torch.tensor(19)), torch.tensor([torch.nan, torch.inf])
    )
    for name in ("triton", "torch"):
        tokens, logprobs = load_kernels(name).sample(
            logits, torch.arange(3), torch.arange(3), LogitsProcessor(())
        )
        assert logprobs.isfinite().tolist() == [False, False, True] and tokens.max() < 20


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {}),
        ("mistral", {"sliding_window": 3}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_fused_blocks_train_as_transformers_own_do(kind, changes):
    master = tiny.model(kind, num_hidden_layers=1, **changes)
    model = LanguageModel(master, Execution(shares_prefix=True, kernels="triton"))
    assert "forward" in vars(model.module.model.layers[0].mlp)
    ours, expected = score(WARM, model, GROUPS).sum(1), one_by_one(master)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradient(master, ours), gradient(master, expected), atol=1e-4, rtol=1e-4)
