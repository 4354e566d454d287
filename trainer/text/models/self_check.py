"""Whether a model can take the fast path: its configuration is read, and then both paths are tried."""

from typing import Any

import torch
from torch import Tensor

from trainer.text.kernels.attention import Attention, LayerAttentionConfig
from trainer.text.memory.architecture import Architecture
from trainer.text.models.head import is_separable
from trainer.text.models.language_model import Execution, LanguageModel
from trainer.text.models.layout import pack
from trainer.text.types import Group

_GROUPS = [Group([1, 2, 3], [[3, 1], [2, 3]]), Group([2], [[1, 1], [3, 2]])]


def packed_attention_unsupported(master: Any, longest: int) -> str | None:
    """Return why this fp32 model cannot use packed attention for up to `longest` tokens, or None."""
    config = master.config.get_text_config()
    layers = getattr(config, "layer_types", None) or ()
    if (model := Architecture.of(config.to_dict())) and (reason := model.plain_path_reason(longest)):
        return reason
    if not master.is_backend_compatible():
        return "its attention cannot be replaced"
    if not is_separable(master):
        return "its head alone gives other logits than the model does"
    try:
        shared = LanguageModel(master, Execution(shares_prefix=True))
        agrees, windows = _agrees(shared, LanguageModel(master, Execution())), _windows_of(shared)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, KeyError) as error:
        return f"its attention cannot be replaced ({type(error).__name__})"
    # The trial is too short to reach the end of a window.
    window = getattr(config, "sliding_window", None) if not layers or "sliding_attention" in layers else None
    if window and window < longest and window not in windows:
        return f"it does not say which layers attend within its window of {window} tokens"
    return None if agrees else "it gives other logits when completions share a prompt"


@torch.no_grad()
def _agrees(shared: LanguageModel, plain: LanguageModel) -> bool:
    found, expected = (model.predict(_GROUPS).logits.log_softmax(-1) for model in (shared, plain))
    # A trained model's logits are far apart, and round more.
    return bool((found - expected).abs().max() <= 1e-3 * (expected.max() - expected.min()))


@torch.no_grad()
def _windows_of(model: LanguageModel) -> set[int | None]:
    inputs = pack([Group([1], [[1]])], model.device).inputs
    recorder = _WindowRecorder(inputs["attention"])
    model.module.base_model(**inputs | {"attention": recorder}, use_cache=False)
    return recorder.windows


class _WindowRecorder:
    def __init__(self, attention: Attention) -> None:
        self._attention, self.windows = attention, set[int | None]()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_config: LayerAttentionConfig) -> Tensor:
        self.windows.add(layer_config.window)
        return self._attention.attend(query, key, value, layer_config)
