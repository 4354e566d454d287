"""The records that pass between data, generators, models and the learner."""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from more_itertools import flatten, map_reduce
from torch import Tensor

from trainer.data.rows import Row
from trainer.runs.records import Record
from trainer.text.config.prompts import Message, image_places
from trainer.usercode.rewards import Scored


@dataclass(frozen=True)
class Prompt:
    """What a model reads before it writes. Each `ImageToken` among its ids stands for a part of an image."""

    ids: Sequence[int]

    def then(self, ids: Sequence[int]) -> "Prompt":
        """Return the prompt with further tokens at its end."""
        return replace(self, ids=[*self.ids, *ids]) if ids else self

    def digest(self) -> str:
        """Return a hash of its tokens and its images."""
        names = "".join(token.image for token, _ in image_places(self.ids))
        return hashlib.sha256(array("i", self.ids).tobytes() + names.encode()).hexdigest()


@dataclass(frozen=True)
class Example:
    """A row of the data, with its prompt."""

    row: Row
    prompt: Prompt
    is_truncated: bool = False
    source: str | None = None  # its name in a mixture
    number: int | None = None  # among its source's training rows, once a step has drawn it

    @property
    def ids(self) -> Sequence[int]:
        """The tokens of its prompt."""
        return self.prompt.ids


@dataclass(frozen=True)
class Completion:
    """What a generator drew after a prompt."""

    ids: list[int]  # with the stop token, if one was drawn
    log_probs: list[float]  # as the sampler saw them
    stopped: bool
    masks: Tensor | None = field(default=None, compare=False)  # [T, ...] from a logits hook
    # The experts that a mixture chose, as [P + T - 1, blocks, top_k]: for the prompt, and all but the last.
    routes: np.ndarray | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Elsewhere:
    """What stands for the tokens of a completion that another rank holds. It has only their number."""

    length: int
    actions: int

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class Group:
    """A prompt and its completions, as a model reads them. Masks come from lengths, never from token ids."""

    prompt: Prompt
    completions: Sequence[Sequence[int]]
    # For each completion, which tokens are predicted; a dialogue's later prompts are only read. None is all.
    scored: Sequence[Sequence[bool]] | None = None
    # For each completion, the experts that its sampler chose, if they are known. Only the policy takes them.
    routes: Sequence[np.ndarray | None] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, members: Sequence["Trajectory"]) -> "Group":
        """Return the group of some trajectories that have one prompt."""
        masks = None
        if any(each.action_mask for each in members):
            masks = [each.action_mask or [True] * len(each.completion_ids) for each in members]
        # A method may have cut a trajectory or given it another prompt, to which its routes do not belong.
        routes = [
            each.routes if len(() if each.routes is None else each.routes) == each.length - 1 else None
            for each in members
        ]
        return cls(members[0].prompt, [each.completion_ids for each in members], masks, routes)

    @property
    def size(self) -> int:
        """The number of its tokens, with a copy of the prompt for each completion."""
        return sum(len(self.prompt.ids) + len(completion) for completion in self.completions)

    @property
    def predicted(self) -> int:
        """The number of its tokens that are predicted."""
        return sum(map(sum, self.flags()))

    def flags(self) -> Sequence[Sequence[bool]]:
        """Return, for each token of each completion, whether it is predicted."""
        return self.scored or [[True] * len(completion) for completion in self.completions]


class LogProbs(NamedTuple):
    """Some tokens' log-probabilities under a model. The two differ only by top-k, top-p or min-p."""

    sampled: Tensor  # in the distribution that tokens are drawn from
    full: Tensor  # in the softmax over the whole vocabulary
    entropy: Tensor | None = None  # of that softmax at each token's place, if it was asked for


@dataclass(frozen=True)
class ToolCall:
    """A call that was run, and what came of it. An environment's `reset` counts as one in turn 0."""

    turn: int
    name: str
    arguments: Any
    result: str | list[dict[str, Any]]  # a message's content
    status: Literal["ok", "error", "timeout", "unknown"] = "ok"  # `unknown` if no tool has the name
    shown: Literal["all", "part", "none"] = "all"  # how much of the result the model had room for
    sha256: str = ""  # the start of the hash of the whole result


@dataclass(frozen=True)
class AgentOutcome:
    """How a user's agent fared in one rollout."""

    # `limit` if it gave up after a request for which there was no room, and `silent` if it made none.
    status: Literal["ok", "limit", "crash", "timeout", "silent"]
    requests: int = 0  # that were answered
    refusals: int = 0
    error: str = ""
    reward: float | None = None  # that it returned

    @property
    def has_failed(self) -> bool:
        """Whether it ended in a way that no limit of the job's explains."""
        return self.status not in ("ok", "limit")


@dataclass(eq=False)
class Trajectory:
    """A prompt and one completion of it, with all that is known of them.

    A rollout is one trajectory. If an agent has rewritten its history or run sub-agents, that one holds the
    rollout's answer, and its `branches` hold the rest. Each sampled token is an action in just one of them.
    """

    prompt: Prompt  # which the trajectories of a group share
    completion_ids: list[int]  # with the stop token, if one was drawn
    group: int = 0  # the prompt's place in its step
    action_mask: Sequence[bool] | None = None  # which completion tokens are trained on; None is all

    # A rollout adds these.
    row: Row = field(default_factory=lambda: Row({}, ""))
    source: str | None = None  # of its row, in a mixture
    text: str = ""
    sampler_logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "stop"
    scored: Scored = field(default_factory=Scored)
    masks: Tensor | None = None  # [completion tokens, ...], if a logits hook kept a record of each token
    # With tools: the assistant's and the tools' messages. `text` is then the content of the last answer.
    messages: list[Message] | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    # With an agent: the messages that its `prompt` was rendered from, and the rollout's other sequences.
    prompt_messages: list[Message] | None = None
    branches: list["Trajectory"] = field(default_factory=list)
    agent: AgentOutcome | None = None
    # With rounds, for each run of its tokens: the steps that its weights had trained for, and its length.
    policy_versions: list[tuple[int, int]] = field(default_factory=list)
    routes: np.ndarray | None = None  # as in `Completion`
    # The ranks that have its tokens and its routes, from the one that drew it on. Empty is all.
    held_by: tuple[int, ...] = ()

    # Training adds these. The tensors are [completion tokens], on the CPU.
    old_logprobs: LogProbs | None = None  # under the weights that drew it
    reference_logprobs: Tensor | None = None
    advantage: float | None = None
    loss_weight: float = 1.0

    @property
    def prompt_ids(self) -> Sequence[int]:
        """The tokens of its prompt."""
        return self.prompt.ids

    @property
    def sequences(self) -> list["Trajectory"]:
        """All of its rollout that is trained on: its branches and itself, or nothing if nothing was drawn."""
        return [*self.branches, self] if self.completion_ids else []

    @property
    def sampled_count(self) -> int:
        """The number of tokens that were drawn in its rollout, over all branches."""
        return sum(each.action_count for each in self.sequences)

    @property
    def length(self) -> int:
        """The number of its tokens, with the prompt's."""
        return len(self.prompt_ids) + len(self.completion_ids)

    @property
    def action_count(self) -> int:
        """The number of its tokens that are trained on, which leaves out the tools' results."""
        if isinstance(self.completion_ids, Elsewhere):
            return self.completion_ids.actions
        return sum(self.action_mask) if self.action_mask else len(self.completion_ids)

    def at_actions(self, values: Tensor) -> Tensor:
        """Return those of the [completion tokens] values whose tokens are trained on."""
        return values[torch.tensor(self.action_mask, dtype=torch.bool)] if self.action_mask else values

    @property
    def completion(self) -> Completion:
        """Its completion, as the generator returned it."""
        return Completion(
            self.completion_ids, self.sampler_logprobs, self.finish_reason == "stop", self.masks
        )

    @property
    def reward(self) -> float | None:
        """The weighted sum of its rewards, or None if none of them would score it."""
        return self.scored.reward

    def record(self) -> Record:
        """Return its line of the run's samples."""
        own = {"prompt": self.row["prompt"], "completion": self.text} | self._tokens_and_messages()
        if self.agent:
            own["branches"] = [each._tokens_and_messages() for each in self.branches]
            own |= {"status": self.agent.status} | ({"error": self.agent.error} if self.agent.error else {})
        elif self.messages is not None:
            own["tool_calls"] = list(map(vars, self.tool_calls))
        rewarded = {"reward": self.reward, "rewards": self.scored.parts} if self.scored.parts else {}
        own |= {"policy_versions": self.policy_versions} if self.policy_versions else {}
        own |= rewarded | {"row": place_of(self.row), "source": self.source}
        taken = {*own, "reward", "step", "group", "advantage", "dropped"}
        return own | {"custom/" * (name in taken) + name: each for name, each in self.scored.extra.items()}

    def _tokens_and_messages(self) -> Record:
        if self.messages is None:
            return {"completion_ids": self.completion_ids}
        before = self.row["prompt"] if self.prompt_messages is None else self.prompt_messages
        return {
            "completion_ids": self.completion_ids,
            "action_mask": list(map(int, self.action_mask or ())),
            "messages": [*before, *self.messages],
        }


def further_routes(known: Sequence[np.ndarray], completion: Completion) -> list[np.ndarray]:
    """Return a turn's routes for the positions after the earlier turns', or nothing if it has none."""
    return [] if completion.routes is None else [completion.routes[sum(map(len, known)) :].copy()]


def place_of(row: Row) -> str:
    """Return a row's file and line, without the folder, which differs between a run and its rerun."""
    return re.sub(r"^/.*/", "", row.where)


def sequences_of(rollouts: Iterable[Trajectory]) -> list[Trajectory]:
    """Return what the learner takes of some rollouts. Each branch gets its rollout's group and rewards."""
    found = []
    for rollout in rollouts:
        for each in rollout.branches:
            each.group, each.scored = rollout.group, rollout.scored
        found += rollout.sequences
    if not any(each.branches for each in found):
        return found
    # Neighbours with one prompt share its computation.
    return list(flatten(map_reduce(found, lambda each: (each.group, each.prompt.digest())).values()))


def has_equal_rewards(group: Sequence[Trajectory]) -> bool:
    """Say whether a group's rewards are all equal, so that it teaches nothing."""
    return len({each.reward for each in group} - {None}) <= 1


def by_source(
    trajectories: Sequence[Trajectory], measure: Callable[[list[Trajectory]], Mapping[str, float | None]]
) -> dict[str, float | None]:
    """Return some figures of each source's trajectories, as `sources/NAME/FIGURE`. A plain job has none."""
    sources = map_reduce((each for each in trajectories if each.source), lambda each: each.source)
    figures = ((name, *each) for name in sorted(map(str, sources)) for each in measure(sources[name]).items())
    return {f"sources/{name}/{figure}": value for name, figure, value in figures}


def sampler_gap(trajectories: Sequence[Trajectory]) -> float:
    """Return the mean of |log p - log q| over the tokens that both trainer and sampler have scored."""
    return sampler_log_ratios(trajectories).abs().mean().item()


def sampler_log_ratios(trajectories: Sequence[Trajectory]) -> Tensor:
    """Return log p - log q, the trainer's less the sampler's, for the [N] tokens that both have scored."""
    gaps = [
        each.at_actions(each.old_logprobs.sampled - torch.tensor(each.sampler_logprobs))
        for each in trajectories
        if each.old_logprobs
    ]
    return torch.cat(gaps)


def trajectories_of(groups: Sequence[Group]) -> list[Trajectory]:
    """Return given completions, such as a data set's, as the learner takes them."""
    return [
        Trajectory(group.prompt, list(completion), number, group.scored[place] if group.scored else None)
        for number, group in enumerate(groups)
        for place, completion in enumerate(group.completions)
    ]
