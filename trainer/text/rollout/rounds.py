"""Partial rollouts: a step's completions begin up to `sampling.lag` steps early, and grow in every step.

In the round of step n, the completions of step n draw all that they still need, and those of the following
steps at most `sampling.round_tokens` each. So the tail of a long completion decodes beside the start of newer
ones. Step n still trains on the prompts that it would have had without rounds, with their noise, whatever
their lengths are. No group is dropped, none waits for a clock, and a mixture keeps its shares.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from more_itertools import flatten, run_length
from torch import Tensor

from trainer.engine import randomness
from trainer.engine.method import Context
from trainer.text.generation.generator import Generator, Request
from trainer.text.loader import ModelLoader
from trainer.text.rollout.rollout import Rollout
from trainer.text.types import Completion, Prompt, Trajectory

_TOKEN = np.dtype([("ids", np.int32), ("logprobs", np.float32), ("rounds", np.int32)])


class Begun(NamedTuple):
    """Some tokens of a completion that `step` trains on. `stopped` says whether the last of them ends it."""

    step: int
    tokens: np.ndarray  # of `_TOKEN`
    stopped: bool

    def before(self, step: int) -> "Begun":
        """Return what the rounds before a step have drawn."""
        tokens = self.tokens[self.tokens["rounds"] < step]
        return Begun(self.step, tokens, self.stopped and len(tokens) == len(self.tokens))


class Round(NamedTuple):
    """What one rank has drawn in a round."""

    due: dict[int, Completion]  # the step's own completions, whole, by their seeds
    ahead: dict[int, Begun]  # the new tokens of later steps' completions, by their keys


class Rounds:
    """This holds the completions that have been begun, on every rank alike. It is a part of a checkpoint.

    A step's own tokens are kept until the next, and each token names its round. So a step that is cut short
    and repeated goes on from the same tokens.
    """

    def __init__(self, loader: ModelLoader, context: Context, rollout: Rollout) -> None:
        self._loader, self._context, self._rollout = loader, context, rollout
        self._settings, self._begun = loader.job.sampling, dict[int, Begun]()

    def draw(self, generator: Generator, step: int, group_size: int) -> Round:
        """Draw this rank's share of a step's round, or until told to stop. This makes no collective call."""
        found, batches, wanted = Round({}, {}), list[list[Request]](), dict[Request, tuple[int, int]]()
        # A rerun of an extended run must not look further ahead than the run could.
        lengths = (each.steps for each in self._loader.job.train.extended_from if step <= each.at)
        for own_step in range(
            step, min(step + self._settings.rounds_ahead, next(lengths, self._context.steps)) + 1
        ):
            examples, key = self._loader.dataset.batch(own_step), ("sample", own_step)
            for starts in self._rollout.starts(generator, self._loader.sampling, examples, group_size, key):
                batches.append([])
                for start in filter(self._rollout.has_one_turn, starts):
                    request, own_key = start.request, _key(start.request.seed, start.request.prompt)
                    begun, most = self._so_far(own_key, step), request.params.max_new_tokens
                    if begun.stopped or len(begun.ids) == most:
                        found.due.update({request.seed: begun} if own_step == step else {})
                        continue
                    if own_step > step:
                        most = min(most, len(begun.ids) + (self._settings.round_tokens or most))
                    number = request.number + (own_step - step) * len(examples) * group_size
                    params = replace(request.params, max_new_tokens=most)
                    batches[-1].append(replace(request, params=params, number=number, begun=begun))
                    wanted[batches[-1][-1]] = own_step, own_key
        # Where a sequence's rounding depends on its batch, an exact run's batches must not follow the ranks.
        is_apart = self._context.exact and not generator.is_batch_invariant
        for batch in batches if is_apart else [list(flatten(batches))]:
            drawn = generator.generate_all(batch, self._context.stop_requested)
            for request, whole in zip(batch, drawn, strict=False):
                own_step, own_key = wanted[request]
                if own_step == step:
                    found.due[request.seed] = whole
                else:
                    known = len(request.begun.ids)
                    new = zip(whole.ids[known:], whole.log_probs[known:], strict=True)
                    tokens = np.array([(*each, step) for each in new], _TOKEN)
                    found.ahead[own_key] = Begun(own_step, tokens, whole.stopped)
        return found

    def keep(self, step: int, own: Round) -> None:
        """Add what all ranks have drawn for later steps, and forget the earlier steps."""
        kept = {key: each.before(step) for key, each in self._begun.items() if each.step >= step}
        for key, new in flatten(each.items() for each in self._context.ranks.gather(own.ahead)):
            kept[key] = (
                new._replace(tokens=np.concatenate([kept[key].tokens, new.tokens])) if key in kept else new
            )
        self._begun = {key: each for key, each in kept.items() if len(each.tokens)}

    def add_versions(self, step: int, drawn: Sequence[Trajectory], group_size: int, first: int) -> None:
        """Tell a draw's trajectories which weights drew their tokens. Its prompts count from `first`."""
        for number, each in enumerate(drawn, first * group_size):
            seed = self._rollout.seed(("sample", step), *divmod(number, group_size))
            begun = self._begun.get(_key(seed, each.prompt))
            rounds = begun.tokens["rounds"].tolist()[: each.sampled_count] if begun else []
            rounds += [step] * (each.sampled_count - len(rounds))
            versions = (max(0, own - 1 - self._settings.overlaps) for own in rounds)
            each.policy_versions = list(run_length.encode(versions))

    def state_dict(self) -> Mapping[str, Tensor]:
        keys = sorted(self._begun)
        begun = [self._begun[key] for key in keys]
        rows = [
            (key, each.step, len(each.tokens), each.stopped) for key, each in zip(keys, begun, strict=True)
        ]
        tokens = np.concatenate([np.zeros(0, _TOKEN), *(each.tokens for each in begun)])
        columns = {name: torch.from_numpy(tokens[name].copy()) for name in _TOKEN.names or ()}
        return {"completions": torch.tensor(rows, dtype=torch.long).view(-1, 4), **columns}

    def can_go_on_from(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Say whether another run's checkpoint has rounds. If not, no completion has been begun."""
        return bool(shapes)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        tokens, end = np.zeros(len(state["ids"]), _TOKEN), 0
        for name in _TOKEN.names or ():
            tokens[name] = state[name].cpu().numpy()
        self._begun = {}
        for key, step, length, stopped in state["completions"].tolist():
            self._begun[key] = Begun(step, tokens[end : (end := end + length)], bool(stopped))

    def _so_far(self, key: int, step: int) -> Completion:
        if key not in self._begun:
            return Completion([], [], False)
        _, tokens, stopped = self._begun[key].before(step)
        kept = tokens[: self._settings.max_new_tokens]  # which a branch may have lowered
        found = Completion(
            kept["ids"].tolist(), kept["logprobs"].tolist(), stopped and len(kept) == len(tokens)
        )
        return stop.cut(found) if (stop := self._loader.sampling.stop) else found  # or have added


def _key(seed: int, prompt: Prompt) -> int:
    """Return what a completion is kept under. In a branch with other data or another seed, none is found."""
    return randomness.seed_for(seed, prompt.digest())
