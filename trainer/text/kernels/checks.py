"""Compare each fused kernel with its plain form, on a device and at a model's shapes.

A run does this before it trusts the kernels, and so do `rlk gpu-test` and the tests.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trainer.text.kernels import OPERATIONS, Kernels, load_kernels
from trainer.text.kernels.packed import Span, packed_attention
from trainer.text.kernels.types import PAGE_SIZE, LayerAttentionConfig, LogitsProcessor, PagedBatch

# The largest error that rounding explains, as a share of the largest value.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_ROWS = 6


@dataclass(frozen=True)
class KernelShapes:
    """The sizes of a model that the kernels are compiled for."""

    vocabulary: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_dim: int
    window: int | None = None
    cap: float | None = None


def kernel_errors(
    shapes: KernelShapes,
    processors: Sequence[LogitsProcessor],
    device: torch.device,
    dtype: torch.dtype,
    only: Collection[str] = OPERATIONS,
) -> Iterator[tuple[str, float]]:
    """Yield the name and the error of each operation among `only`, to be held against `TOLERANCE`.

    A NaN counts as an infinite error.
    """
    kernels = load_kernels("triton", plain=set(OPERATIONS).difference(only))
    for name, operation in operations(shapes, processors, device).items():
        if not kernels.fuses(name.partition(" ")[0]):
            continue
        found = operation(kernels, _Inputs(device, dtype, dtype))
        # The plain form gets the same numbers in fp32, so that only the kernel's rounding counts.
        expected = operation(load_kernels("torch"), _Inputs(device, dtype, torch.float32))
        errors = (
            (a.float() - b).abs().max() / b.abs().max().clamp(min=1)
            for a, b in zip(found, expected, strict=True)
        )
        yield name, torch.stack(list(errors)).nan_to_num(torch.inf).max().item()


class _Inputs:
    """Random tensors that are the same on any device: rounded to one type, and then held in another."""

    def __init__(self, device: torch.device, rounded: torch.dtype, held: torch.dtype) -> None:
        self.device, self._rounded, self._held = device, rounded, held
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._rounded).to(self.device, self._held)

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def with_gradients(self, function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in inputs]
            output = function(*leaves)
            gradients = torch.autograd.grad(output, leaves, self.normal(*output.shape).to(output.dtype))
        return [output.detach(), *gradients]


Operation = Callable[[Kernels, _Inputs], Sequence[Tensor]]


def operations(
    shapes: KernelShapes, processors: Sequence[LogitsProcessor], device: torch.device
) -> dict[str, Operation]:
    """Return, by name, a function that runs each operation on random inputs and returns all its results."""
    checks = [_add_rms_norm, _rope, _silu_mul, _paged_attention]
    checks += [_varlen_attention] if device.type == "cuda" else []  # torch has no such kernel for CPUs
    named: dict[str, Operation] = {check.__name__[1:]: partial(check, shapes) for check in checks}
    for number, processor in enumerate(processors, 1):
        named[f"sample {number}"] = partial(_sample, shapes, processor)
        named[f"token_logprobs {number}"] = partial(_token_logprobs, shapes, processor)
    return named


def launch(operation: Operation, device: torch.device, dtype: torch.dtype) -> Sequence[Tensor]:
    """Run the fused form of one of `operations` alone."""
    return operation(load_kernels("triton"), _Inputs(device, dtype, dtype))


def _joined(shapes: KernelShapes, inputs: _Inputs, tokens: int) -> Sequence[Tensor]:
    """Return queries, keys and values as slices of one projection, which is how the blocks pass them."""
    heads = [shapes.heads, shapes.key_heads, shapes.key_heads]
    return inputs.normal(tokens, sum(heads), shapes.head_dim).split(heads, 1)


def _add_rms_norm(shapes: KernelShapes, kernels: Kernels, inputs: _Inputs) -> Sequence[Tensor]:
    x, residual, weight = *inputs.normal(2, _ROWS, shapes.hidden), inputs.normal(shapes.hidden)
    of_heads, _ = kernels.add_rms_norm(
        _joined(shapes, inputs, _ROWS)[1], None, inputs.normal(shapes.head_dim), 0.1
    )
    return [*kernels.add_rms_norm(x, residual, weight, 0.1), of_heads]


def _rope(shapes: KernelShapes, kernels: Kernels, inputs: _Inputs) -> Sequence[Tensor]:
    cos, sin = inputs.normal(2, _ROWS, shapes.head_dim // 2).repeat(1, 1, 2)
    query, key, _ = _joined(shapes, inputs, _ROWS)
    return inputs.with_gradients(lambda q, k: torch.cat(kernels.rope(q, k, cos, sin), 1), query, key)


def _silu_mul(shapes: KernelShapes, kernels: Kernels, inputs: _Inputs) -> Sequence[Tensor]:
    return inputs.with_gradients(kernels.silu_mul, *inputs.normal(_ROWS, 2 * shapes.inner).chunk(2, 1))


def _attention_config(shapes: KernelShapes) -> LayerAttentionConfig:
    return LayerAttentionConfig(0, shapes.head_dim**-0.5, shapes.window, shapes.cap)


def _paged_attention(shapes: KernelShapes, kernels: Kernels, inputs: _Inputs) -> Sequence[Tensor]:
    positions = [0, PAGE_SIZE, 256, 300]  # nothing cached, a new page, a whole split, and a second one
    pages = len(positions) * (max(positions) // PAGE_SIZE + 1)
    table = inputs.integers(range(pages - 1, -1, -1)).view(-1, len(positions)).T.contiguous().int()
    cache = inputs.normal(2, shapes.key_heads, pages, PAGE_SIZE, shapes.head_dim)
    batch = PagedBatch(table, inputs.integers(positions))
    return [
        kernels.paged_attention(
            *_joined(shapes, inputs, len(positions)), cache, batch, _attention_config(shapes)
        ),
        cache,
    ]


def _varlen_attention(shapes: KernelShapes, kernels: Kernels, inputs: _Inputs) -> Sequence[Tensor]:
    prompt = range(70)
    spans = [Span(prompt), Span(range(70, 71), prompt), Span(range(71, 300), prompt), Span(range(300, 309))]
    attention = packed_attention(spans, inputs.device, fused=kernels.fuses("varlen_attention"))
    return inputs.with_gradients(
        partial(attention.attend, layer_config=_attention_config(shapes)), *_joined(shapes, inputs, 309)
    )


def _logits(shapes: KernelShapes, processor: LogitsProcessor, inputs: _Inputs) -> tuple[Tensor, Tensor]:
    """Return logits whose stop tokens are likely, and offsets on both sides of the minimum length."""
    logits = 4 * inputs.normal(_ROWS, shapes.vocabulary)
    logits[:, list(processor.stop_ids)] = 16
    return logits, inputs.integers([processor.min_new_tokens * (row % 2) + row // 4 for row in range(_ROWS)])


def _sample(
    shapes: KernelShapes, processor: LogitsProcessor, kernels: Kernels, inputs: _Inputs
) -> Sequence[Tensor]:
    seeds = inputs.integers([2**63 - 1 - 977**row for row in range(_ROWS)])
    tokens, logprobs = kernels.sample(*_logits(shapes, processor, inputs), seeds, processor)
    # As bits, since a neighbouring id is no smaller an error than any other.
    return [(tokens[:, None] >> inputs.integers(range(24))) & 1, logprobs]


def _token_logprobs(
    shapes: KernelShapes, processor: LogitsProcessor, kernels: Kernels, inputs: _Inputs
) -> Sequence[Tensor]:
    logits, offsets = _logits(shapes, processor, inputs)
    # The likeliest allowed tokens, and then some that truncation would rule out.
    ranked = processor.scores(logits, offsets).cpu().argsort(descending=True, stable=True)
    ids = inputs.integers([int(ranked[row, row * row % (shapes.vocabulary // 2)]) for row in range(_ROWS)])
    return inputs.with_gradients(lambda x: kernels.token_logprobs(x, ids, offsets, processor), logits)
