"""A trajectory model: the bins that turn numbers into tokens, a GPT over those, and their files."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.methods.trajectory.settings import PlanningSettings
from trainer.runs import files

_FORMAT = 1


@dataclass(frozen=True)
class GptConfig:
    """The sizes of a trajectory GPT and of the transitions that it reads."""

    observations: int
    actions: int
    bins: int  # the stop token is this number
    window: int
    layers: int
    heads: int
    width: int

    @property
    def columns(self) -> int:
        return self.observations + self.actions + 2

    @property
    def block(self) -> int:
        return self.window * self.columns - 1


# One rate for everything, or those of the embeddings, the attention weights and the residual stream.
Dropout = float | tuple[float, float, float]


class _Block(nn.Module):
    def __init__(self, shape: GptConfig, attention_dropout: float, dropout: float) -> None:
        super().__init__()
        self._attention_dropout = attention_dropout
        self._heads, width = shape.heads, shape.width
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor, visible: Tensor, cache: Tensor | None) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = qkv.unbind()
        if cache is not None:
            new, end = visible.shape
            cache[:, :, :, end - new : end] = qkv[1:]
            key, value = cache[:, :, :, :end].unbind()
        attended = nn.functional.scaled_dot_product_attention(
            query, key, value, visible, self._attention_dropout if self.training else 0.0
        )
        hidden = hidden + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return hidden + self.dropout(self.feed(self.feed_norm(hidden)))


class Gpt(nn.Module):
    """A GPT over transitions of D tokens, with a vocabulary and a head for each of the D columns."""

    UNDECAYED = ("tokens.weight", "positions")

    def __init__(self, shape: GptConfig, dropout: Dropout = 0.0) -> None:
        super().__init__()
        embedding, attention, residual = dropout if isinstance(dropout, tuple) else [dropout] * 3
        self.shape = shape
        self.tokens = nn.Embedding(shape.columns * shape.bins + 1, shape.width)
        self.positions = nn.Parameter(torch.zeros(shape.block, shape.width))
        self.dropout = nn.Dropout(embedding)
        self.blocks = nn.ModuleList(_Block(shape, attention, residual) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        self.heads = nn.Parameter(0.02 * torch.randn(shape.columns, shape.bins + 1, shape.width))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return [B, T, bins + 1] logits. Position i predicts token i + 1, with head i mod D."""
        length, columns = tokens.shape[1], self.shape.columns
        hidden = nn.functional.pad(self._hidden(tokens, 0, None), (0, 0, 0, -length % columns))
        logits = torch.einsum("bldw,dnw->bldn", hidden.unflatten(1, (-1, columns)), self.heads)
        return logits.flatten(1, 2)[:, :length]

    def next_logits(self, tokens: Tensor, start: int = 0, cache: Tensor | None = None) -> Tensor:
        """Return the logits after tokens that begin at position `start`. The cache holds those before."""
        last = start + tokens.shape[1] - 1
        return self._hidden(tokens, start, cache)[:, -1] @ self.heads[last % self.shape.columns].T

    def empty_cache(self, rows: int, length: int) -> Tensor:
        shape = self.shape
        return self.positions.new_empty(
            shape.layers, 2, rows, shape.heads, length, shape.width // shape.heads
        )

    def embedding_rows(self, tokens: Tensor, start: int = 0) -> Tensor:
        bins, columns = self.shape.bins, self.shape.columns
        column = torch.arange(start, start + tokens.shape[1], device=tokens.device) % columns
        # V is unknown when acting, so not even its own position may see it.
        tokens = tokens.masked_fill(column == columns - 1, 0)
        return torch.where(tokens == bins, columns * bins, column * bins + tokens)

    def _hidden(self, tokens: Tensor, start: int, cache: Tensor | None) -> Tensor:
        end, columns = start + tokens.shape[1], self.shape.columns
        keys = torch.arange(end, device=tokens.device)
        visible = (keys <= keys[start:, None]) & (keys % columns != columns - 1)
        hidden = self.dropout(self.tokens(self.embedding_rows(tokens, start)) + self.positions[start:end])
        for number, block in enumerate(self.blocks):
            hidden = block(hidden, visible, None if cache is None else cache[number])
        return self.norm(hidden)


@dataclass(frozen=True)
class Bins:
    """The bins that turn a column's numbers into tokens. Tied values may leave fewer than were asked for."""

    cuts: np.ndarray  # [bins - 1]: the least value of each bin but the first
    values: np.ndarray  # [bins]: what each token stands for

    def encode(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts, numbers, side="right")


def fit_bins(numbers: np.ndarray, count: int, binning: str, outlier: float | None = None) -> Bins:
    """Return `count` bins for a column. An `outlier` below all other values gets a bin to itself."""
    ordered = np.sort(numbers).astype(np.float64)
    if outlier is not None and ordered[0] == np.float32(outlier) < ordered[-1]:
        others = ordered[ordered > ordered[0]]
        rest = fit_bins(others, count - 1, binning)
        return Bins(np.insert(rest.cuts, 0, (outlier + others[0]) / 2), np.insert(rest.values, 0, outlier))
    if binning == "uniform" and ordered[0] < ordered[-1]:
        edges = np.linspace(ordered[0], ordered[-1], count + 1)
        return Bins(edges[1:-1], (edges[:-1] + edges[1:]) / 2)
    quantiles, times = np.unique(ordered[np.arange(count) * len(ordered) // count], return_counts=True)
    # A value that spans several quantiles has its bin to itself: the next one starts right above it.
    firsts = np.union1d(ordered.searchsorted(quantiles), ordered.searchsorted(quantiles[times > 1], "right"))
    firsts = firsts[firsts < len(ordered)]
    lows, highs = ordered[firsts], ordered[np.append(firsts[1:], len(ordered)) - 1]
    return Bins((highs[:-1] + lows[1:]) / 2, (lows + highs) / 2)


def encode_columns(bins: Sequence[Bins], columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the [rows, columns] tokens of some columns of numbers, each by its own bins."""
    tokens = np.empty((len(columns[0]), len(columns)), np.int16)
    for place, (own, column) in enumerate(zip(bins, columns, strict=True)):
        tokens[:, place] = own.encode(column)
    return tokens


@dataclass
class Model:
    """A GPT together with all that is needed to read its tokens and to plan with it."""

    gpt: Gpt
    bins: list[Bins]
    gamma: float
    termination_penalty: float | None
    stride: int
    keep_observations: int | None
    source: dict[str, Any]  # what the data said of its environment
    planning: PlanningSettings

    def save(self, folder: Path) -> None:
        config = vars(self) | {
            "gpt": asdict(self.gpt.shape),
            "bins": [{"cuts": each.cuts.tolist(), "values": each.values.tolist()} for each in self.bins],
            "planning": self.planning.model_dump(),
        }
        files.write_json(folder / "config.json", {"format": _FORMAT} | config)
        save_file(self.gpt.state_dict(), folder / "model.safetensors")

    @classmethod
    def load(cls, folder: Path, dropout: Dropout = 0.0) -> "Model":
        config = files.read_json(folder / "config.json")
        files.check_format(config, _FORMAT, folder / "config.json")
        try:
            del config["format"]
            gpt = Gpt(GptConfig(**config.pop("gpt")), dropout)
            gpt.load_state_dict(load_file(folder / "model.safetensors"))
            bins = [Bins(np.array(each["cuts"]), np.array(each["values"])) for each in config.pop("bins")]
            return cls(gpt, bins, planning=PlanningSettings(**config.pop("planning")), **config)
        except (KeyError, TypeError, OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{folder} is not a whole export of a `trajectory` job: {error!r}") from error
