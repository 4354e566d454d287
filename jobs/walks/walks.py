"""The random-walks benchmark of Decision Transformer (Chen et al., 2021), on the graph that trlx uses.

Nodes are letters, and the goal is `a`. `python walks.py` writes train.jsonl and val.txt beside this file.
"""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np

NODES = "abcdefghijklmnopqrstu"
GOAL = "a"
LONGEST = 10  # nodes in a walk
SEED = 1000


def draw_graph(random):
    """Each node's successors. The goal leads only to itself."""
    while True:
        edges = random.rand(len(NODES), len(NODES)) > 0.9
        np.fill_diagonal(edges, False)
        if edges.any(1).all():
            break
    graph = {
        node: [NODES[column] for column in row.nonzero()[0]] for node, row in zip(NODES, edges, strict=True)
    }
    return graph | {GOAL: [GOAL]}


def shortest_lengths(graph):
    """The nodes on a shortest path from each node to the goal, both ends included."""
    lengths = {GOAL: 1}
    for length in range(2, LONGEST):
        lengths |= {node: length for node in graph if node not in lengths and lengths.keys() & graph[node]}
    if far := [node for node in graph if node not in lengths]:
        raise ValueError(f"no walk from {', '.join(far)} can score, so this graph has no optimality")
    return lengths


GRAPH = draw_graph(np.random.RandomState(SEED))
SHORTEST = shortest_lengths(GRAPH)


def optimality_of(walk):
    """1 for a shortest path; 0 for the longest walk, an illegal move or a missed goal."""
    path = walk[: walk.find(GOAL) + 1]
    is_legal = path and all(to in GRAPH.get(node, ()) for node, to in pairwise(path))
    length = min(len(path), LONGEST) if is_legal else LONGEST
    return (LONGEST - length) / (LONGEST - SHORTEST[walk[0]])


def optimality(prompts, completions, **_):
    return [
        optimality_of(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)
    ]


def draw_walks(count=1000):
    random = np.random.RandomState(SEED)
    graph = draw_graph(random)
    for _ in range(count):
        walk = GOAL
        while walk == GOAL:
            walk = NODES[random.randint(len(NODES))]
        while len(walk) < LONGEST and walk[-1] != GOAL:
            walk += random.choice(graph[walk[-1]])
        yield walk


def write(folder):
    rows = (
        {"prompt": walk[0], "completion": walk[1:], "reward": optimality_of(walk)} for walk in draw_walks()
    )
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "val.txt").write_text("".join(f"{node}\n" for node in NODES if node != GOAL) * 10)


if __name__ == "__main__":
    write(Path(__file__).parent)
