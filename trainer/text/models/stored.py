"""Load a model without holding it whole: first its structure, and then its weights, a block at a time.

The structure is built on the meta device. Until the weights are read it has stand-ins, which are views of one
random buffer. So it can be tried, adapted and sharded like any model, in the memory of its largest weight.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.pytorch_utils import Conv1D

from trainer.engine.distributed.sharding import local, local_shard
from trainer.errors import RlkError
from trainer.pretrained import PretrainedSource
from trainer.text.models.lora import merged_name
from trainer.text.models.parts import all_blocks

_MATRIX_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_BLOCK = re.compile(r"(.*?\.\d+)\.")


class MustLoadWholeError(Exception):
    """This model's files cannot be read a block at a time, for the reason given."""


class StoredWeights:
    """A language model's weights in their files, by the names that they have in the model.

    transformers does the renaming and the joining, such as of experts. A weight that needs neither is a view
    of its mapped file, so only the rows that are copied from it are ever read.
    """

    def __init__(self, source: PretrainedSource) -> None:
        """Read the files' headers, or raise `MustLoadWholeError`."""
        if source.random_weights:
            raise MustLoadWholeError("its weights are drawn at random")
        if len(source.lineage()) > 1:
            raise MustLoadWholeError("an adapter is merged into it")
        if getattr(source.config(), "quantization_config", None):
            raise MustLoadWholeError("its files are quantised")
        self._source, self._blocks, types = source, defaultdict[str, dict[str, Path]](dict), set()
        for path in _weight_files(source.folder()):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    self._blocks[block_of(key)][key] = path
                    if len(file.get_slice(key).get_shape()) > 1:
                        types.add(_MATRIX_TYPES.get(file.get_slice(key).get_dtype()))
        types.discard(None)
        self.dtype: Any = types.pop() if len(types) == 1 else torch.float32  # it holds every matrix exactly
        self._names_in: dict[str, set[str]] = {}
        self._weights: set[str] = set()

    def structure(self, device: torch.device, model: Any = None) -> Any:
        """Return the model on a device, with its buffers and with stand-ins for its weights.

        `model` is one on the meta device, if it is to be of another class than the source's language model.
        """
        model = model or self._source.language_model(torch.device("meta"))
        with init_empty_weights(include_buffers=False):  # which computes such buffers as rotary frequencies
            self._blank = blank = type(model)(model.config)
        blank.tie_weights()
        buffers = dict(blank.named_buffers(remove_duplicate=False))
        tied = defaultdict(list)
        for name, weight in blank.named_parameters(remove_duplicate=False):
            tied[weight].append(name)
            # Any other type than that of the files would have transformers read and convert all the rows.
            dtype = self.dtype if weight.ndim > 1 else torch.float32
            _set(blank, name, nn.Parameter(weight.to(dtype), requires_grad=False))
        self._conversions = get_model_conversion_mapping(blank)
        self._names_in = {block: set(self._read_block(block, "meta")) for block in self._blocks}
        stored = set().union(*self._names_in.values())
        for (weight, names), stand_in in zip(tied.items(), _stand_ins(tied, model, device), strict=True):
            self._weights.add(self._only_one([name for name in names if name in stored], names[0]))
            parameter = nn.Parameter(stand_in, model.get_parameter(names[0]).requires_grad)
            for name in names:
                _set(model, name, parameter)
            assert weight.shape == parameter.shape
        buffers |= {name: tensor.clone() for name, tensor in self._read(stored & buffers.keys())}
        for name, buffer in buffers.items():
            _set(model, name, buffer.to(device))
        return model

    def read(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each of a model's weights that is stored, with its value on the CPU.

        `weights` has a tied weight under each of its names, which may be those within peft's wrappers.
        """
        by_name = {merged_name(name): weight for name, weight in weights.items()}
        for name, value in self._read(self._weights & by_name.keys()):
            weight = by_name[name]
            if len(weight.shape) and len(weight) > len(value):  # embeddings that `grow_embeddings` has grown
                mean = value.float().mean(0)
                value = torch.cat([value.float(), mean.expand(len(weight) - len(value), *mean.shape)])
            yield weight, value

    @torch.no_grad()
    def fill(self, weights: Mapping[str, Tensor], but: Collection[Tensor] = ()) -> None:
        """Copy the stored values into all of a model's `weights`, or into this rank's shards of them."""
        if missing := self._weights - set(map(merged_name, weights)):
            raise AssertionError(f"{min(missing)} would keep its stand-in")
        for weight, value in self.read({name: each for name, each in weights.items() if each not in but}):
            local(weight).copy_(local_shard(weight, value))

    def holds(self, model: nn.Module) -> set[nn.Parameter]:
        """Return those of a model's weights that are stored, which leaves out its adapters."""
        named = model.named_parameters(remove_duplicate=False)
        return {weight for name, weight in named if merged_name(name) in self._weights}

    def unrounded(self, held: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        """Return the stored value of each frozen weight that has lost bits by being `held` in 16."""
        wanted = {name: each for name, each in held.items() if each.ndim < 2 or each.dtype != self.dtype}
        found = dict(self.read(wanted))
        if not all(torch.equal(value.to(each.dtype), each.cpu()) for each, value in found.items()):
            raise RlkError(f"the weights of {self._source.name} have changed since training started")
        return found

    def _only_one(self, stored: Sequence[str], name: str) -> str:
        """Return the name to read a weight by. Some files store a tied weight under each of its names."""
        if not stored:
            raise MustLoadWholeError(f"its files have no {name}")
        if len(stored) > 1:
            first, *others = (value for _, value in self._read(stored))
            if not all(torch.equal(first, other) for other in others):
                raise MustLoadWholeError(f"its configuration ties {name} to a weight that differs")
        return stored[0]

    def _read(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        for block, held in self._names_in.items():
            if wanted := sorted(held.intersection(names)):
                found = self._read_block(block, "cpu")
                yield from ((name, found.pop(name)) for name in wanted)

    def _read_block(self, block: str, device: str) -> dict[str, Tensor]:
        """Return a block's tensors. What is read of them counts as this process's memory while they live."""
        blank, before = self._blank, self._blank.state_dict(keep_vars=True)
        config = LoadStateDictConfig(device_map={"": device}, weight_mapping=self._conversions)
        with ExitStack() as stack:
            paths = self._blocks[block]
            files = {path: stack.enter_context(safe_open(path, "pt")) for path in set(paths.values())}
            slices = {key: files[path].get_slice(key) for key, path in paths.items()}
            report, _ = core_model_loading.convert_and_load_state_dict_in_model(blank, slices, config)
        if report.mismatched_keys or report.conversion_errors:
            raise MustLoadWholeError(f"the weights of {block} cannot be converted by themselves")
        after = blank.state_dict()
        found = {name: after[name] for name in before if name not in report.missing_keys}
        for name in found:
            _set(blank, name, before[name])
        return found


def block_of(name: str) -> str:
    """Return the name of the numbered block that a weight lies in, or else the weight's own."""
    return block[1] if (block := _BLOCK.match(name)) else name


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if not (index := folder / "model.safetensors.index.json").is_file():
        raise MustLoadWholeError("its weights are not in safetensors files")
    return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})


def _stand_ins(tied: Mapping[Tensor, Sequence[str]], model: Any, device: torch.device) -> Iterable[Tensor]:
    """Yield a stand-in for each weight, scaled so that every layer has a say in the logits."""
    spacing, width = 64, model.get_input_embeddings().weight.shape[1]
    size = max(map(torch.numel, tied)) + spacing * len(tied)
    generator = torch.Generator(device).manual_seed(0)
    buffer = torch.empty(size, device=device).normal_(0, width**-0.5, generator=generator)
    for number, (weight, names) in enumerate(tied.items()):
        view = buffer[number * spacing :][: weight.numel()].view(weight.shape)
        yield view + 1 if weight.ndim < 2 and not names[0].endswith("bias") else view


def _set(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, kind = name.rpartition(".")
    setattr(model.get_submodule(owner), kind, tensor)


class Nf4Weights:
    """The frozen linear layers of a model's blocks, in NF4. Embeddings, the head and experts are not.

    This is the frozen base of QLoRA (Dettmers et al., 2023), by bitsandbytes.
    """

    def __init__(self, master: Any, dtype: torch.dtype, stored: StoredWeights | None) -> None:
        """Quantise each weight as it is read, and take it out of `master`."""
        from bitsandbytes.functional import quantize_4bit

        within = {layer for block in all_blocks(master) for layer in block.modules()}
        self._layers = {
            name: layer
            for name, layer in master.named_modules()
            if layer in within and type(layer) in (nn.Linear, Conv1D) and ".lora_" not in name
        }
        names = {layer.weight: name for name, layer in self._layers.items()}
        weights = {f"{name}.weight": weight for weight, name in names.items()}
        values: Iterable[Any] = stored.read(weights) if stored else zip(names, names, strict=True)
        self._packed: dict[str, tuple[Tensor, Any]] = {}
        for weight, value in values:
            matrix = self._as_linear(names[weight], value.detach()).to(weight.device, dtype).contiguous()
            self._packed[names[weight]] = quantize_4bit(matrix, quant_type="nf4")
            # Code that reads the weight and does not call its layer then fails loudly.
            weight.data = matrix.new_full((), torch.nan).expand(weight.shape)
        self.weights = set(names)

    def attach(self, module: nn.Module) -> None:
        """Make a copy of the model multiply by the 4-bit weights."""
        for name, (packed, state) in self._packed.items():
            layer = module.get_submodule(name)
            layer.forward = partial(_forward, layer, packed, state)

    def dequantized(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield those of the named weights that are in NF4, with the values that training computes with."""
        from bitsandbytes.functional import dequantize_4bit

        for name, (packed, state) in self._packed.items():
            if f"{name}.weight" in names:
                yield f"{name}.weight", self._as_linear(name, dequantize_4bit(packed, state))

    def _as_linear(self, name: str, matrix: Tensor) -> Tensor:
        return matrix.T if isinstance(self._layers[name], Conv1D) else matrix


def _forward(layer: Any, packed: Tensor, state: Any, inputs: Tensor) -> Tensor:
    from bitsandbytes import matmul_4bit

    output: Tensor = matmul_4bit(inputs, packed, state, bias=layer.bias)
    return output
