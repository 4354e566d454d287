"""The simple engine's decode loop reads from the device only when finished sequences leave."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import tiny
from trainer.engine import randomness
from trainer.text.generation.simple import sample
from trainer.text.models.decoders import DecoderOutput
from trainer.text.models.head import Distribution
from trainer.text.models.language_model import Execution, LanguageModel

PROMPTS = [[1, 6, 7, 8], [1], [1, 9, 9]]
SELDOM = Distribution([tiny.EOS], temperature=1.5)


def drawn(model, group_size, new_tokens=50, distribution=SELDOM, **options):
    seeds = [randomness.seed_for(0, n) for n in range(len(PROMPTS) * group_size)]
    decoder = model.decoder(PROMPTS, group_size, 4, new_tokens)
    return [each.ids for each in sample(decoder, distribution, seeds, new_tokens, **options)]


def plain():
    return LanguageModel(tiny.model("llama"), Execution())


@pytest.mark.parametrize("group_size", [1, 5, 17])
def test_the_same_is_drawn_however_often_the_finished_leave(group_size):
    expected = drawn(plain(), group_size)
    assert len(set(map(len, expected))) > 2
    assert drawn(plain(), group_size, sync_interval=7) == expected


class Reads(TorchDispatchMode):
    """Counts the operations for which a host would wait for its device."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        waits = ("_local_scalar_dense", "nonzero", "unique", "equal", "masked_select", "is_nonzero")
        masks = "index" in str(operation) and any(
            getattr(index, "dtype", None) == torch.bool
            for each in arguments[1:2]
            if isinstance(each, list)
            for index in each
        )
        self.count += masks or any(name in str(operation) for name in waits)
        return operation(*arguments, **options or {})


class Copies(TorchFunctionMode):
    """On CPU tensors these dispatch no operation, so `Reads` cannot see them."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.count += function in (torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.numpy)
        return function(*arguments, **options or {})


class Even:
    """A model and its decoder, for which all tokens are alike. transformers itself reads its mask back."""

    def decoder(self, prompts, group_size, *_):
        self._output = DecoderOutput(torch.zeros(len(prompts) * group_size, 16), None)
        return self

    def prefill(self, *_):
        return self._output

    decode = prefill


def test_the_host_reads_nothing_back_between_two_looks():
    model, counts = Even(), []
    for new_tokens in (3, 16, 18):
        with Reads() as reads, Copies() as copies:
            drawn(model, 2, new_tokens, Distribution([tiny.EOS], min_new_tokens=18), sync_interval=16)
        counts.append((reads.count, copies.count))
    assert counts[0] == counts[1] < counts[2]
