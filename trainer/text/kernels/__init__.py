"""The operations that a step spends its time in, each in two forms: plain torch, and fused Triton kernels.

Both forms treat a row alike in any batch, use no atomics, and are never chosen by a timing.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import import_module

from torch import Tensor

TRITON_OPERATIONS = ("add_rms_norm", "rope", "silu_mul", "paged_attention", "sample", "token_logprobs")
# The last is torch's FlashAttention, which needs no Triton. `varlen.py` has both its forms.
OPERATIONS = (*TRITON_OPERATIONS, "varlen_attention")


@dataclass(frozen=True)
class Kernels:
    """One form of each operation, in any mix of fused and plain. `plain.py` documents the arguments."""

    fused: frozenset[str]  # the operations that have their fused form
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]]
    rope: Callable[..., tuple[Tensor, Tensor]]
    silu_mul: Callable[..., Tensor]
    paged_attention: Callable[..., Tensor]
    sample: Callable[..., tuple[Tensor, Tensor]]
    token_logprobs: Callable[..., Tensor]

    @property
    def is_fused(self) -> bool:
        """Whether any operation has its fused form."""
        return bool(self.fused)

    @property
    def name(self) -> str:
        """The value of `model.kernels` that these kernels come under."""
        return "triton" if self.fused else "torch"

    @property
    def plain(self) -> frozenset[str]:
        """The operations that have their plain form."""
        return frozenset(OPERATIONS) - self.fused

    def fuses(self, operation: str) -> bool:
        """Return whether one of `OPERATIONS` has its fused form."""
        assert operation in OPERATIONS
        return operation in self.fused


def load_kernels(name: str, plain: Collection[str] = ()) -> Kernels:
    """Return the forms that `model.kernels` calls `torch` or `triton`, but for the operations kept `plain`.

    Triton is imported only if one of its kernels is among them.
    """
    fused = frozenset(OPERATIONS if name == "triton" else ()).difference(plain)
    forms = (
        getattr(import_module(f"{__name__}.{'fused' if each in fused else 'plain'}"), each)
        for each in TRITON_OPERATIONS
    )
    return Kernels(fused, *forms)
