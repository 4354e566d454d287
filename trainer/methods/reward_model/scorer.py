"""A causal language model with a head that scores a whole text, and texts in the form that it reads."""

from collections.abc import Mapping, Sequence

import torch
from more_itertools import longest_common_prefix
from torch import Tensor, nn

from trainer.methods.reward_model.settings import RewardModelJob
from trainer.sdk import Group, LanguageModel, Pair, Renderer, Row, seed_for, stored_score_head


class Scorer:
    """A linear head on a language model's state after a text's last token. It is a checkpoint's part."""

    loads_in_place = True

    def __init__(self, model: LanguageModel, renderer: Renderer, seed: int) -> None:
        """A model that is a reward model already keeps its head. A new one is drawn as in transformers."""
        self._model, weight = model, stored_score_head(renderer.source)
        if weight is None:
            deviation = getattr(renderer.config.get_text_config(), "initializer_range", 0.02)
            generator = torch.Generator().manual_seed(seed_for(seed, "score"))
            weight = deviation * torch.randn(1, model.hidden_size, generator=generator)
        self.weight = nn.Parameter(weight.to(model.device, torch.float32))

    def scores(self, groups: Sequence[Group]) -> Tensor:
        """Return the [S] scores of the groups' sequences. No logits are computed."""
        return self._model.predict(groups).hidden.float() @ self.weight[0]

    def state_dict(self) -> Mapping[str, Tensor]:
        return {"weight": self.weight.detach()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.weight.detach().copy_(state["weight"])


def encode_pair(job: RewardModelJob, renderer: Renderer, row: Row, limit: int) -> Pair | str:
    """Return a row's pair, whose common first tokens are its prompt; or why it is of no use."""
    if isinstance(sides := job.encode_answers(renderer, row), str):
        return sides
    both = [each.prompt + each.completion for each in sides]
    shared = len(list(longest_common_prefix(both)))
    return Pair(row, as_a_group(both[0], shared), as_a_group(both[1], shared))


def as_a_group(ids: list[int], shared: int = 1) -> Group:
    """Return a text as a prompt of its `shared` first tokens, and a completion of the rest.

    A model gives its state before each scored token, so the one scored token is a further one at the end.
    """
    prompt, rest = ids[: max(1, shared)], ids[max(1, shared) :]
    return Group(prompt, [[*rest, 0]], [[False] * len(rest) + [True]])
