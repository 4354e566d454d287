"""Rounds: a step's rollouts begin up to `sampling.lag` steps early, and grow in every step.

In the round of step n, the rollouts of step n draw all that they still need, and those of the following steps
at most `sampling.round_tokens` each. So the tail of a long rollout decodes beside the start of newer ones.
Step n still trains on the prompts that it would have had without rounds, with their noise, whatever their
lengths are. No group is dropped, none waits for a clock, and a mixture keeps its shares.
"""

import asyncio
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from more_itertools import map_reduce, run_length
from torch import Tensor

from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.text.generation.generator import Generator
from trainer.text.loader import ModelLoader
from trainer.text.rollout.partial import TOKEN, Begun, PartialRollouts
from trainer.text.rollout.player import Start
from trainer.text.rollout.rollout import Rollout, UnscoredRollouts
from trainer.text.types import Trajectory
from trainer.usercode import runner


class _Playing(NamedTuple):
    """Some rollouts of one step that are under way on this rank."""

    step: int
    batch: Hashable  # those with the same one decode together
    starts: list[Start]
    partial: PartialRollouts
    task: "asyncio.Task[list[Trajectory]]"


class Rounds:
    """This keeps a rank's unfinished rollouts alive between steps. It is also a part of a checkpoint.

    That holds the tokens which all ranks have drawn ahead. A step's own are kept until the next, and each
    token names its round. So a step that is cut short and repeated goes on from the same tokens.
    """

    def __init__(self, loader: ModelLoader, context: Context, rollout: Rollout) -> None:
        self._loader, self._context, self._rollout = loader, context, rollout
        self._settings, self._begun = loader.job.sampling, dict[int, Begun]()
        if not loader.engine:
            raise InputError("sampling.round_tokens: needs the paged engine, which this job lacks, or vLLM")
        if loader.job.has_turns and (cause := loader.engine.rounds_because):
            raise InputError(f"sampling.round_tokens: with {cause}, a rollout of several turns cannot wait")
        self._loop: runner.LastingLoop | None = None
        self._playing: list[_Playing] = []
        self._round = self._last_begun = 0  # the steps of the last round, and of the newest rollouts
        self._drawn_here: dict[int, Begun] = {}

    def draw(self, generator: Generator, step: int, group_size: int) -> UnscoredRollouts:
        """Play this rank's share of a step's round, or until told to stop, as `Rollout.generate` does."""
        if step != self._round + 1:
            self.close()
        self._loop = self._loop or runner.LastingLoop()
        found = self._rollout.nothing_yet(generator, self._loader.dataset.batch(step), ("sample", step))
        try:
            played = self._loop.run(self._play_a_round(found, step, group_size), self._context.stop_requested)
        finally:
            if self._round != step:
                self.close()
            generator.release()
        return played or found

    def keep(self) -> None:
        """Take what all ranks have drawn ahead, as of the last round. Every rank calls this."""
        gathered = self._context.ranks.gather(self._drawn_here)
        self._begun = {key: each for own in gathered for key, each in own.items()}

    def close(self) -> None:
        """End the rollouts that are under way, with their agents and their environments."""
        if self._loop:
            self._loop.close()
        self._rollout.give_back([start for each in self._playing for start in each.starts])
        self._loop, self._playing, self._round, self._last_begun = None, [], 0, 0

    def state_dict(self) -> Mapping[str, Tensor]:
        keys = sorted(self._begun)
        begun = [self._begun[key] for key in keys]
        rows = [
            (key, each.step, len(each.tokens), each.stopped) for key, each in zip(keys, begun, strict=True)
        ]
        tokens = np.concatenate([np.zeros(0, TOKEN), *(each.tokens for each in begun)])
        columns = {name: torch.from_numpy(tokens[name].copy()) for name in TOKEN.names or ()}
        return {"completions": torch.tensor(rows, dtype=torch.long).view(-1, 4), **columns}

    def can_go_on_from(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Say whether another run's checkpoint has rounds. If not, no completion has been begun."""
        return bool(shapes)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.close()
        tokens, end = np.zeros(len(state["ids"]), TOKEN), 0
        for name in TOKEN.names or ():
            tokens[name] = state[name].cpu().numpy()
        self._begun = {}
        for key, step, length, stopped in state["completions"].tolist():
            self._begun[key] = Begun(step, tokens[end : (end := end + length)], bool(stopped))

    async def _play_a_round(self, found: UnscoredRollouts, step: int, group_size: int) -> UnscoredRollouts:
        """Return `found` with the rollouts of a step, and bring those of the later steps forward."""
        self._begin(found.generator, step, group_size)
        # Each has made its request before any is decoded, so a batch is the same after a resume.
        await asyncio.gather(*(each.partial.until_quiet(each.task) for each in self._playing))
        batches = map_reduce(self._playing, lambda each: each.batch)
        for together in batches.values():
            for each in together:
                offset = (each.step - step) * len(found.examples) * group_size
                each.partial.begin_round(found.generator, step, self._settings.round_tokens or 0, offset)
            await asyncio.gather(*(each.partial.until_quiet(each.task) for each in together))
        self._drawn_here = {key: own for each in self._playing for key, own in each.partial.begun.items()}
        for each in (each for each in self._playing if each.step == step):
            for start, trajectory in zip(each.starts, each.task.result(), strict=True):
                ahead = sorted(each.partial.tokens_ahead(start.request.number).elements())
                rounds = [*ahead, *[step] * trajectory.sampled_count][: trajectory.sampled_count]
                versions = (max(0, own - 1 - self._settings.overlaps) for own in rounds)
                trajectory.policy_versions = list(run_length.encode(versions))
            found.starts += each.starts
            found.rollouts += each.task.result()
        self._playing, self._round = [each for each in self._playing if each.step > step], step
        return found

    def _begin(self, generator: Generator, step: int, group_size: int) -> None:
        """Start the rollouts that have come within reach of a step: after a resume, those of several."""
        context, rollout, journal = self._context, self._rollout, self._context.journal
        # A rerun of an extended run must not look further ahead than the run could.
        lengths = (each.steps for each in self._loader.job.train.extended_from if step <= each.at)
        last = min(step + self._settings.rounds_ahead, next(lengths, context.steps))
        stored = {key: own for key, each in self._begun.items() if len((own := each.before(step)).tokens)}
        for own_step in range(max(step, self._last_begun + 1), max(step, last) + 1):
            examples, key = self._loader.dataset.batch(own_step), ("sample", own_step)
            for share in rollout.starts(generator, self._loader.sampling, examples, group_size, key):
                # Where a sequence's rounding depends on its batch, an exact run's must not follow the ranks.
                apart = context.exact and not generator.is_batch_invariant and (own_step, share[0].group)
                for player, starts in rollout.batches(share).items():
                    if player and own_step > step and journal.lacks("train", own_step):
                        continue  # the run that is replayed has not come so far
                    partial = PartialRollouts(own_step, (each.request for each in starts), stored, journal)
                    with journal.of_step(own_step):
                        task = asyncio.create_task(rollout.play(partial, starts, key))
                    self._playing.append(_Playing(own_step, (player, apart), starts, partial, task))
            self._last_begun = own_step
