"""The value of a state: a linear head on a language model's last hidden state."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from trainer.text.loader import ModelLoader
from trainer.text.models.language_model import LanguageModel
from trainer.text.models.score_head import freeze_language_head
from trainer.text.types import Group


class Critic:
    """A value head on `trunk`, its own copy of the starting model; or, if that is None, on the policy."""

    loads_in_place = True

    def __init__(self, loader: ModelLoader, policy: LanguageModel, *, separate: bool) -> None:
        self.trunk = loader.load_policy(prepare=freeze_language_head) if separate else None
        # From zero: on GPT-2's hidden states, a random head starts with values far larger than the rewards.
        self.head = nn.Parameter(torch.zeros(1, policy.hidden_size, device=policy.device))

    def values(self, groups: Sequence[Group], policy_hidden: Tensor | None) -> Tensor:
        """Return the [N] values of the states before the tokens. A shared critic reads `policy_hidden`."""
        hidden = self.trunk.predict(groups).hidden if self.trunk else policy_hidden
        assert hidden is not None
        return hidden.float() @ self.head[0]

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the head's weight, and those of a separate trunk, by name."""
        yield "critic.head", self.head
        if self.trunk:
            yield from self.trunk.named_parameters("critic.trunk.")

    def refresh(self) -> None:
        """Bring a separate trunk's compute copy up to date after its weights change."""
        if self.trunk:
            self.trunk.refresh()

    def state_dict(self) -> Mapping[str, Tensor]:
        trunk = self.trunk.state_dict() if self.trunk else {}
        return {"head": self.head.detach()} | {f"trunk.{name}": value for name, value in trunk.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.head.detach().copy_(state["head"])
        if self.trunk:
            trunk = {name.removeprefix("trunk."): value for name, value in state.items() if name != "head"}
            self.trunk.load_state_dict(trunk)
