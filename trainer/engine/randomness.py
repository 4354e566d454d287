"""Every random draw comes from a key, such as (seed, "sample", step, row, sibling).

Nothing depends on what was drawn before, or on which rank draws. So a checkpoint holds no generator
state, and a sample's noise is the same whatever its neighbours in the batch.
"""

import functools
import hashlib
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch


def seed_for(*key: int | str) -> int:
    """Return the 63-bit seed that a key stands for."""
    text = "/".join(map(str, key))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def generator(*key: int | str) -> np.random.Generator:
    """Return a new numpy generator whose draws depend on the key alone."""
    return np.random.Generator(np.random.PCG64(seed_for(*key)))


def reseed(*key: int | str) -> None:
    """Key the global generators, which dropout, weight initialisers and users' code draw from."""
    seed = seed_for(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # `torch.manual_seed` takes milliseconds, as it records a stack for each kind of device that is absent.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)


def global_states() -> dict[str, bytes]:
    """Return the state of each global generator."""
    _, words, gauss = random.getstate()
    twister: Any = np.random.get_state()
    states = {
        "random": np.array(words, np.uint32).tobytes()
        + np.float64(math.nan if gauss is None else gauss).tobytes(),
        "numpy": np.array([*twister[2:4]], np.uint32).tobytes()
        + twister[1].tobytes()
        + np.float64(twister[4]).tobytes(),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
    return states


def set_global_states(states: Mapping[str, bytes]) -> None:
    """Give some of the global generators the states that `global_states` has returned."""
    for name, state in states.items():
        if name in ("random", "numpy"):
            # Both keep the second of a pair of normal draws after their words.
            words, gauss = np.frombuffer(state[:-8], np.uint32), np.frombuffer(state[-8:]).item()
            if name == "random":
                random.setstate((3, tuple(words.tolist()), None if math.isnan(gauss) else gauss))
            else:
                np.random.set_state(("MT19937", words[2:], int(words[0]), int(words[1]), gauss))
        elif name == "torch" or torch.cuda.is_initialized():
            module = torch if name == "torch" else torch.cuda
            module.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def batch_rows(seed: int, step: int, batch_size: int, rows: int) -> list[int]:
    """Return the row numbers of a step (from 1): the next `batch_size` of endless shuffled epochs."""
    positions = range((step - 1) * batch_size, step * batch_size)
    return [int(_shuffled(seed, position // rows, rows)[position % rows]) for position in positions]


def minibatches(items: int, epochs: int, parts: int, *key: int | str) -> Iterator[list[int]]:
    """Yield the items' numbers in `parts` shuffled minibatches for each epoch, alike on every rank."""
    for epoch in range(epochs):
        order = generator(*key, epoch).permutation(items)
        yield from (piece.tolist() for piece in np.array_split(order, min(parts, items)))


@functools.lru_cache(maxsize=32)  # the present epoch of each source of a mixture
def _shuffled(seed: int, epoch: int, rows: int) -> np.ndarray:
    return generator(seed, "order", epoch).permutation(rows)
