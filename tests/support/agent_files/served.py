"""A tool, an environment and rewards whose answers all come from the server at SERVICE_URL."""

import os
import random
import urllib.request

import numpy as np
import torch


def ask(path):
    with urllib.request.urlopen(f"{os.environ['SERVICE_URL']}/{path}", timeout=30) as reply:
        return float(reply.read())


def roll(sides: int) -> int:
    """Roll a die.

    Args:
        sides: How many it has.
    """
    return int(ask("roll") * sides)


class Game:
    def __init__(self):
        ask("connect")

    def reset(self, **row):
        self.total = int(ask("reset") * 5)
        return f" {self.total}"

    async def add(self, k: int) -> int:
        """Add to the total.

        Args:
            k: The number to add.
        """
        self.total += int(ask("add") * 2)
        if k < 0:
            raise ValueError("negative")
        return self.total

    def get_reward(self):
        return self.total / 10 + ask("get_reward")


class Judge:
    def __init__(self):
        ask("connect")

    async def __call__(self, completion_ids, log_metric, log_extra):
        score = ask("judge")
        log_metric("score", score)
        log_extra("reason", [{"score": np.float32(score)}] * len(completion_ids))
        return [len(ids) * score % 1 for ids in completion_ids]


def totals(environments):
    return [each.total * ask("totals") for each in environments]


def noisy(completions):
    ask("noisy")
    return [random.gauss(0, 1) + np.random.rand() + torch.rand(()).item() for _ in completions]


async def noisy_too(completions):
    return noisy(completions)


def overall(completions):
    return {"figure": ask("metric")}


class Novelty:
    def __init__(self):
        self.seen = 0

    def __call__(self, completions, environments=None):
        self.seen += sum(each.total for each in environments) if environments else len(completions)
        return [self.seen * random.random() % 1 for _ in completions]

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]
