"""Walks that no log gets right throughout.

Each node has two exits, and the right one leads to a node that pays.
Two walkers take turns in the log. One is mostly right in the first half of a walk and mostly wrong in the
second, and the other is the reverse. Only a walk's total is recorded.
"""

import random
from itertools import pairwise

NODES = "abcdefghijklmnopqrstu"
MOVES, RIGHT_WHEN_STRONG, RIGHT_WHEN_WEAK = 8, 0.85, 0.15
PAYING, OTHERS = NODES[:10], NODES[10:]
RIGHT = {node: PAYING[(3 * n + 1) % len(PAYING)] for n, node in enumerate(NODES)}
WRONG = {node: OTHERS[(4 * n + 2) % len(OTHERS)] for n, node in enumerate(NODES)}


def share_right(walk):
    """Return the share of moves that take the right exit. A move without an exit ends the walk."""
    right = 0
    for node, to in pairwise(walk[: MOVES + 1]):
        if to not in (RIGHT[node], WRONG[node]):
            break
        right += to == RIGHT[node]
    return right / MOVES


def optimality(prompts, completions, **_):
    return [share_right(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]


def logged_rows(count=20000):
    """Yield scored walks, of which none is right throughout."""
    generator = random.Random(0)
    for number in range(count):
        walk = generator.choice(NODES)
        for move in range(MOVES):
            is_strong = (move < MOVES // 2) == (number % 2 == 0)
            chance = RIGHT_WHEN_STRONG if is_strong else RIGHT_WHEN_WEAK
            walk += (RIGHT if generator.random() < chance else WRONG)[walk[-1]]
        if share_right(walk) < 1:
            yield {"prompt": walk[0], "completion": walk[1:], "reward": share_right(walk)}
