"""The state of users' rewards, which joins the checkpoints of any method.

It differs from a method's parts in three ways: each rank has its own, it holds more than tensors, and it
changes early in a step that a stop may still drop. So it is copied after each step, and that copy is saved.
"""

import base64
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trainer.engine.checkpoint.state import State, read_part
from trainer.engine.method import Context
from trainer.errors import InputError

_PART = "reward_state"
# A torch module has a `state_dict` without asking for one. Above this size it is taken for a frozen judge.
_LARGEST_MODULE = 10_000_000
_collected: ContextVar[dict[str, Any]] = ContextVar("rewards with a state")
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}


def has_state(reward: Any) -> bool:
    """Return whether a user's reward has a state to save and restore."""
    if getattr(type(reward), "state_dict", None) is torch.nn.Module.state_dict:
        return 0 < sum(each.numel() for each in (*reward.parameters(), *reward.buffers())) <= _LARGEST_MODULE
    return callable(getattr(reward, "state_dict", None))


def register(name: str, reward: Any) -> None:
    """Add a reward's state to the checkpoints of the method that is being built, if one is."""
    found = _collected.get({})
    found[f"{name}_{len(found) + 1}" if name in found else name] = reward


@contextmanager
def collecting() -> Iterator[dict[str, Any]]:
    """Yield a mapping that receives, by name, the rewards that are registered inside the block."""
    token = _collected.set({})
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)


class RewardStates:
    """This rank's rewards that have a state, and the state that they had after the last whole step."""

    def __init__(self, rewards: dict[str, Any], context: Context) -> None:
        self._context = context
        self._rewards = {name: each for name, each in rewards.items() if hasattr(each, "load_state_dict")}
        for name in sorted(rewards.keys() - self._rewards.keys()):
            context.say(f"warning: the reward '{name}' has no load_state_dict, so a resume starts it afresh")
        self._kept: dict[str, str] = {}
        self.keep()

    def keep(self) -> None:
        """Copy the present state, which is what `snapshot` and `rewind` use from now on."""
        for name, reward in self._rewards.items():
            state = reward.state_dict()
            try:
                self._kept[name] = dumps(state)
            except TypeError as error:
                raise InputError(
                    f"the state_dict of the reward '{name}' holds {error}; a checkpoint takes numbers, "
                    "strings, arrays and tensors, and Python's own containers of them"
                ) from None

    def rewind(self) -> None:
        """Give each reward the state that was last kept."""
        for name, reward in self._rewards.items():
            reward.load_state_dict(loads(self._kept[name]))

    def snapshot(self) -> State:
        """Return all ranks' kept states as a part for rank 0 to write. Every rank must call this."""
        if not self._rewards:
            return {}
        content = bytearray(json.dumps(self._context.ranks.gather(self._kept)).encode())
        whole = torch.frombuffer(content, dtype=torch.uint8)
        return {_PART: {"json": whole}} if self._context.ranks.is_main else {}

    def load(self, folder: Path) -> None:
        """Restore the rewards from a checkpoint. One without a state there keeps its own, with a warning."""
        if not self._rewards:
            return
        ranks, say, by_rank = self._context.ranks, self._context.say, [dict[str, str]()]
        with suppress(FileNotFoundError):
            by_rank = json.loads(read_part(folder, _PART)["json"].numpy().tobytes())
        own = by_rank[ranks.rank % len(by_rank)]
        for name in self._rewards:
            if name not in own:
                say(f"warning: {folder.name} has no state of the reward '{name}', which starts afresh")
            elif len(by_rank) != ranks.world_size:
                say(
                    f"warning: the reward '{name}' has states of {len(by_rank)} ranks, and now "
                    f"{ranks.world_size}"
                )
        self._kept |= own
        self.rewind()


def dumps(value: Any) -> str:
    """Return a value as JSON that keeps its types, or raise `TypeError` for one that cannot be kept.

    The form is JSON, since a pickle can run code.
    """
    return json.dumps(_tagged(value))


def loads(text: str) -> Any:
    """Return a new copy of the value that `dumps` was given."""
    return _untagged(json.loads(text))


def _tagged(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [_tagged(item) for item in value]]
    if kind in _MAPPINGS.values():
        return [kind.__name__, [[_tagged(key), _tagged(item)] for key, item in value.items()]]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", _tagged(dict(value)), value.default_factory.__name__]
    if kind is defaultdict:
        return _tagged(dict(value))
    if kind is deque:
        return ["deque", _tagged(list(value)), value.maxlen]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        shape = value.shape if isinstance(value, np.ndarray) else None
        return ["numpy", value.tolist(), value.dtype.str, shape]
    if isinstance(value, torch.Tensor):
        content = safetensors.torch.save({"": value.detach().cpu().contiguous()})
        return ["tensor", _tagged(content), value.is_cuda]
    raise TypeError(f"a value of the type {kind.__name__}")


def _untagged(value: Any) -> Any:
    match value:
        case ["defaultdict", items, factory]:
            return defaultdict(_FACTORIES[factory], _untagged(items))
        case ["deque", items, most]:
            return deque(_untagged(items), most)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["numpy", items, dtype, shape]:
            return np.array(items, dtype)[()] if shape is None else np.array(items, dtype).reshape(shape)
        case ["tensor", content, is_cuda]:
            tensor = safetensors.torch.load(_untagged(content))[""]
            return tensor.cuda() if is_cuda and torch.cuda.is_available() else tensor
        case [kind, pairs] if kind in _MAPPINGS:
            return _MAPPINGS[kind]({_untagged(key): _untagged(item) for key, item in pairs})
        case [kind, items]:
            return _COLLECTIONS[kind](map(_untagged, items))
    return value
