"""One closed batch of prompts to text. `generation.Generator` does the same for any number of requests."""

from collections.abc import Callable, Sequence

import numpy as np

from trainer.text.config.evaluation import EvaluationSettings
from trainer.text.config.sampling import SamplingSettings
from trainer.text.data.rendering import Renderer
from trainer.text.generation.generator import SamplingParams
from trainer.text.generation.simple import decode_batch
from trainer.text.models.distribution import Distribution
from trainer.text.models.language_model import Policy
from trainer.text.types import Completion


class Writer:
    """This generates the completions of one closed batch of prompts. `Generator` is its successor."""

    def __init__(self, codec: Renderer, sampling: SamplingSettings, changes: EvaluationSettings) -> None:
        self._renderer, self._batch_size = codec, sampling.max_sequences
        self._params = SamplingParams.of(codec, sampling, changes)
        self.new_tokens = self._params.max_new_tokens
        self.distribution = Distribution.of(self._params.processor).untruncated()

    def prompts_at_once(self, siblings: int) -> int:
        """Return how many prompts fit in a batch, with `siblings` completions of each."""
        return max(1, self._batch_size // (siblings * self._params.beams))

    def write(
        self,
        policy: Policy,
        prompts: Sequence[Sequence[int]],
        width: int,
        generators: Sequence[np.random.Generator],
        give_up: Callable[[], bool],
    ) -> list[tuple[Completion, str]]:
        """Return a completion and its text for each generator. Each prompt has the same number of them."""
        found = decode_batch(policy, prompts, width, generators, self._params, give_up)
        return [(each, self._params.text_of(self._renderer, each.ids)) for each in found]
