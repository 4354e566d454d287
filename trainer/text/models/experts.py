"""The load-balancing loss of a mixture of E experts (Fedus et al., 2021), as transformers defines it.

    loss = coefficient * E * sum_e f_e * P_e

f_e is how often a token is sent to expert e, and P_e the router's mean probability for it. Both are means
over every layer and every token of an update, so the loss does not depend on how the update is split.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from trainer.errors import InputError
from trainer.text.config.job import TextJob


def balancing_coefficient(job: TextJob, config: Any, say: Callable[[str], None]) -> float:
    """Return the weight of the balancing loss, and say which of the router's settings training follows."""
    text, asked = config.get_text_config(), job.model.router_aux_loss_coef
    if any(getattr(text, name, 0) for name in ("router_jitter_noise", "input_jitter_noise")):
        say("the router's jitter noise is off, as dropout is, so that sampling and scoring route alike")
    own = getattr(text, "router_aux_loss_coef", 0) if getattr(text, "output_router_logits", False) else 0
    coefficient, obstacle = own if asked == "auto" else asked, None
    if config.is_encoder_decoder or not all(
        hasattr(text, name) for name in ("output_router_logits", "num_experts_per_tok")
    ):
        obstacle = f"a {config.model_type} model has no router logits that rlk can read"
    elif job.uses_forward_ad:
        obstacle = f"the method {job.method} trains its policy without a loss"
    if obstacle and asked != "auto" and asked:
        raise InputError(f"model.router_aux_loss_coef: {obstacle}")
    if coefficient and not obstacle:
        say(f"adding the router's load-balancing loss, with the weight {coefficient:g}")
        return float(coefficient)
    if own:
        cause = obstacle or "model.router_aux_loss_coef is 0"
        say(f"leaving out the router's load-balancing loss, which config.json asks for: {cause}")
    return 0.0


def router_sums(layers: tuple[Tensor, ...], copies: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return, both [E], how many tokens each expert got and its summed probability, over all layers.

    `layers` has the router's logits for N positions, each of which stands for `copies` [N] tokens.
    """
    counts, probabilities = [], []
    for logits in layers:
        chances = logits.reshape(len(copies), -1).float().softmax(-1)
        chosen = functional.one_hot(chances.topk(top_k).indices, chances.shape[1]).sum(1)
        counts.append((chosen * copies[:, None]).sum(0))
        probabilities.append((chances * copies[:, None]).sum(0))
    return sum(counts[1:], counts[0]), sum(probabilities[1:], probabilities[0])


def balancing_loss(probabilities: Tensor, all_counts: Tensor, top_k: int) -> Tensor:
    """Return a micro-batch's part of the loss, from its summed probabilities and the update's counts."""
    rows = all_counts.sum() / top_k
    return len(all_counts) * (all_counts / rows * probabilities / rows).sum()
