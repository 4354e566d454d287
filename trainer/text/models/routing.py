"""Routing replay (Ma et al., 2025): a mixture of experts trains on the experts that its sampler chose.

Routes are [positions, blocks, top_k] numbers of experts. A model that `follows_routes` takes them as the
argument `routes`. Its routers take the experts given there, and write their own choice wherever they find -1.
The experts' weights still come from the router's present scores, so the router keeps its gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.text.models.parts import decoder_blocks
from trainer.text.types import Group

EXPERTS_IMPLEMENTATION = "grouped_mm"  # transformers would choose one for each batch, by its size


def mixtures_of(model: Any) -> dict[int, Any]:
    """Return the layers that have a router and transformers' own experts, by the number of their block."""
    if model.config.is_encoder_decoder or not any(map(_is_a_mixture, model.modules())):
        return {}
    blocks = enumerate(decoder_blocks(model))
    return {number: each for number, block in blocks for each in block.modules() if _is_a_mixture(each)}


def route_shape(config: Any) -> tuple[int, int] | None:
    """Return a model's blocks and the experts that each chooses for a token, or None if it does not say."""
    text = config.get_text_config()
    top_k = getattr(text, "num_experts_per_tok", None)
    return (text.num_hidden_layers, top_k) if isinstance(top_k, int) else None


def route_dtype(experts: int) -> type[np.signedinteger[Any]]:
    """Return the smallest type that holds -1 and the number of any expert."""
    return np.int8 if experts <= 128 else np.int16


def follows_routes(model: Any) -> int:
    """Make a model take `routes`. Return how many experts a layer has, or 0 if it cannot take them."""
    if not (route_shape(model.config) and (mixtures := mixtures_of(model))):
        return 0
    held = _experts_of(next(iter(mixtures.values())))
    experts = max(held.num_experts, len(held.down_proj))  # split experts count only those of their rank
    for number, block in enumerate(decoder_blocks(model)):
        # The routes come as the block's argument, so that `recompute_blocks` gives them to it again.
        block.forward = partial(_forward_of_a_block, block.forward, mixtures.get(number), number)
    for layer in mixtures.values():
        layer.forward = partial(_forward, layer, layer.forward, experts)
    return int(experts)


def routes_in_a_pass(groups: Sequence[Group], width: int | None) -> np.ndarray | None:
    """Return the routes of a packed row as [1, N, blocks, top_k], or those of rows padded to a `width`."""
    known = [each for group in groups for each in group.routes or () if each is not None]
    if not known:
        return None

    def unknown(count: int) -> np.ndarray:
        return np.full((count, *known[0].shape[1:]), -1, known[0].dtype)

    pieces = []
    for group in groups:
        prompt, given = len(group.prompt.ids), group.routes or [None] * len(group.completions)
        rows = [
            unknown(prompt + len(completion) - 1) if each is None else each
            for completion, each in zip(group.completions, given, strict=True)
        ]
        if width is None:  # the prompt stands once
            pieces += [next((each for each in given if each is not None), rows[0])[:prompt]]
            pieces += [each[prompt:] for each in rows]
        else:
            pieces += [piece for each in rows for piece in (each, unknown(width - len(each)))]
    joined = np.concatenate(pieces)
    return joined.reshape(-1, width or len(joined), *joined.shape[1:])


def _is_a_mixture(module: nn.Module) -> bool:
    return hasattr(_experts_of(module), "has_gate")


def _experts_of(module: nn.Module) -> Any:
    experts = getattr(module, "experts", None)
    return experts.get_base_layer() if experts is not None and hasattr(experts, "get_base_layer") else experts


def _forward_of_a_block(
    forward: Callable[..., Any],
    layer: Any,
    number: int,
    *args: Any,
    routes: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if layer is not None:
        layer.routes = None if routes is None else routes.flatten(0, 1)[:, number]
    return forward(*args, **kwargs)


def _forward(layer: Any, forward: Callable[..., Any], experts: int, *args: Any, **kwargs: Any) -> Any:
    routes, layer.routes = getattr(layer, "routes", None), None
    if routes is None:
        return forward(*args, **kwargs)
    with _ChooseExperts(routes, experts):
        return forward(*args, **kwargs)


class _ChooseExperts(TorchFunctionMode):
    """This replaces the `topk` over all experts, which every router has, however it weights the chosen."""

    def __init__(self, routes: Tensor, experts: int) -> None:
        super().__init__()
        self._routes, self._experts = routes, experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or args[0].shape[-1] != self._experts:
            return found
        given = self._routes.view(found.indices.shape)
        chosen = torch.where(given < 0, found.indices, given)
        given.copy_(chosen)
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
