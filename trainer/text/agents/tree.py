"""The requests of one rollout as a tree, in which sampled tokens are kept and never encoded again.

A request whose messages begin with an earlier request and its reply goes on from that turn's tokens, and only
the messages after the reply are encoded. Any other request, such as a sub-agent's or one with a rewritten
history, is encoded whole and is a root. The path to each leaf is a sequence to train on.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainer.data.rows import Row
from trainer.engine import randomness
from trainer.errors import InputError
from trainer.spec.masking import masked
from trainer.text.agents.chat import Chat, LimitError, NoRoomError, RefusalError, Reply
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import Message, is_prefill, reasoning_of, template_variables, text_of
from trainer.text.data.dataset import PromptDataset
from trainer.text.data.reasoning import CUE_TOKENS, split_reasoning
from trainer.text.generation.generator import Request, StopStrings
from trainer.text.types import Completion, Prompt, Trajectory, further_routes

_MOST_CHARACTERS_IN_A_TOKEN = 32  # on average, in text that means anything


@dataclass(eq=False)
class Turn:
    """One request with its reply. It holds only what it adds to its parent, so a tree grows linearly."""

    parent: "Turn | None"
    chat: Chat  # with the messages after the parent's reply
    ids: list[int]  # of those messages, and of the cue to answer
    repeat: int = 0  # how many requests of the rollout had the same prompt before
    seed: int = 0
    common_length: int = 0  # of a root: the tokens of its system prompt and its tools' schemas
    completion: Completion | None = None
    reply: Reply | None = None
    routes: Sequence[np.ndarray] = ()  # at most one piece: for the positions that it adds to its path

    @property
    def path(self) -> list["Turn"]:
        """The turns from its root to itself."""
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]

    @property
    def drawn(self) -> list[int]:
        """The ids that were sampled in it."""
        return self.completion.ids if self.completion else []

    def messages(self) -> list[Message]:
        """Return the whole chat up to and with its reply."""
        turns = ([*each.chat.messages, each.reply.message] for each in self.path if each.reply)
        return [message for own in turns for message in own]


class Tree:
    """This turns a rollout's chats into requests to a generator, and its turns into trajectories."""

    def __init__(self, job: TextJob, dataset: PromptDataset, row: Row, first: Request) -> None:
        """`first` has the rollout's seed, and the most tokens that may follow a root's prompt."""
        assert dataset.tool_template is not None
        self._job, self._row, self._first = job, row, first
        self._renderer, self._template = dataset.renderer, dataset.tool_template
        self.turns: list[Turn] = []  # in the order of their arrival
        self._repeats = Counter[str]()
        self._by_history: dict[str, list[Turn]] = {}  # by the hash of a chat that ends with their reply

    def locate(self, chat: Chat) -> tuple[Turn | None, Chat, str]:
        """Return the latest turn that a chat goes on from, the rest of the chat, and a hash of all of it."""
        if not chat.messages:
            raise RefusalError("the request has no messages")
        digest, parent, matched = _hash([chat.tools, chat.template_kwargs]), None, 0
        for count, message in enumerate(chat.messages, 1):
            digest = _then(digest, message)
            if count < len(chat.messages) and (equal := self._by_history.get(digest)):
                # Equal requests can have equal replies, of which the calls' ids may tell which is meant.
                sent, matched = [each["id"] for each in message.get("tool_calls", ())], count
                parent = min(equal, key=lambda each: (_call_ids(each) != sent, each.repeat, each.seed))
        rest = replace(
            chat, messages=chat.messages[matched:], tools=parent.chat.tools if parent else chat.tools
        )
        return parent, rest, digest

    def add(self, parent: Turn | None, chat: Chat, repeat: int | None = None) -> tuple[Turn, Request]:
        """Add a turn with the messages that follow its parent, and return it with its request."""
        job, most = self._job, self._first.params.max_new_tokens
        if job.agent and len(self.turns) >= job.agent.max_requests:
            raise LimitError(f"the rollout has made its {len(self.turns)} requests (agent.max_requests)")
        if parent and len(parent.path) >= job.sampling.max_turns:
            raise LimitError(f"the chat has had its {job.sampling.max_turns} turns (sampling.max_turns)")
        with _refusing():
            turn = (parent and self._child(parent, chat)) or self._root(parent, chat)
        ids, lengths = list[int](), list[int]()
        for each in turn.path:
            ids += each.ids
            lengths.append(len(ids))
            ids += each.drawn
        if (limit := job.data.max_prompt_tokens) and lengths[0] > limit:
            raise NoRoomError(
                f"the request starts a chat or a branch with {lengths[0]} tokens, and the maximum context "
                f"length for that is {limit} (data.max_prompt_tokens)"
            )
        if (room := lengths[0] + most - len(ids)) < 1:
            raise NoRoomError(
                f"the replies and the messages after the first request have {len(ids) - lengths[0]} tokens, "
                f"which exceeds the maximum context length of {most} (sampling.max_new_tokens)"
            )
        if (positions := self._renderer.positions) and (room := min(room, positions - len(ids))) < 1:
            raise NoRoomError(
                f"the prompt has {len(ids)} tokens, and the maximum context length is {positions}"
            )
        params, prompt = self._first.params, Prompt(ids)
        stops = [*(params.stop.strings if params.stop else ()), *chat.stop]
        stop = StopStrings(stops, self._renderer) if chat.stop else params.stop
        turn.repeat = self._repeats[prompt.digest()] if repeat is None else repeat
        self._repeats[prompt.digest()] += 1
        request = self._first.for_turn(prompt, replace(params, max_new_tokens=room, stop=stop), turn.repeat)
        turn.seed = request.seed
        self.turns.append(turn)
        return turn, replace(request, prompt_lengths=tuple(lengths), common_length=turn.path[0].common_length)

    def finish(self, turn: Turn, request: Request, completion: Completion, digest: str = "") -> Reply:
        """Give a turn what was sampled for it, and return its reply. `digest` is the hash of its chat."""
        chat, stop = turn.chat, request.params.stop
        continues = turn.parent is None and is_prefill(chat.messages) and bool(chat.messages[-1]["content"])
        text = self._renderer.decode(completion.ids, continues=continues)
        schemas = chat.tools if chat.tools and chat.may_call else None
        message = self._template.parse(completion.ids, text, request.prompt.ids[-CUE_TOKENS:], schemas)
        calls = [
            # Mistral's templates take only nine letters and digits.
            {"id": f"{randomness.seed_for(turn.seed, 'call', number) % 16**9:09x}"} | each
            for number, each in enumerate(message.get("tool_calls", ()))
        ]
        turn.routes = further_routes([own for each in turn.path[:-1] for own in each.routes], completion)
        turn.completion = replace(completion, routes=None)
        turn.reply = Reply(
            f"{turn.seed:016x}",
            stop.before(message["content"]) if stop and not calls else message["content"],
            reasoning_of(message),
            calls,
            "tool_calls" if calls else "stop" if completion.stopped else "length",
            None
            if calls
            else min((each for each in chat.stop if each in text), key=text.index, default=None),
            len(request.prompt.ids),
            len(completion.ids),
        )
        self._by_history.setdefault(_then(digest, masked(turn.reply.message)), []).append(turn)
        return turn.reply

    def count_tokens(self, chat: Chat) -> int:
        """Return the number of tokens of a chat that is encoded whole."""
        with _refusing():
            return len(self._root(None, chat).ids)

    def trajectories(self, turns: Sequence[Turn], last: Turn) -> list[Trajectory]:
        """Return a trajectory for each leaf among some finished turns, that of `last` at the end.

        A turn that lies on several paths is an action in the first of them, and only read in the others.
        """
        leaves = sorted(set(turns) - {each.parent for each in turns}, key=lambda each: each.seed)
        trained, found = set[Turn](), []
        for leaf in sorted(leaves, key=lambda each: each is not last):
            root, mask = leaf.path[0], list[bool]()
            own = Trajectory(Prompt(root.ids), [], action_mask=mask, prompt_messages=root.chat.messages)
            for turn in leaf.path:
                assert turn.completion and turn.reply
                read, is_action = [] if turn is root else turn.ids, turn not in trained
                own.completion_ids += read + turn.drawn
                own.sampler_logprobs += [0.0] * len(read) + turn.completion.log_probs
                mask += [False] * len(read) + [is_action] * len(turn.drawn)
                own.text = turn.reply.content
                own.finish_reason = "stop" if turn.completion.stopped else "length"
            if routes := [piece for turn in leaf.path for piece in turn.routes]:
                own.routes = np.concatenate(routes)
            own.messages = leaf.messages()[len(root.chat.messages) :]
            trained.update(leaf.path)
            found.append(own)
        return [*found[1:], found[0]]

    def _child(self, parent: Turn, chat: Chat) -> Turn | None:
        """Return the turn that goes on from a parent's tokens, or None if the template does not allow it."""
        assert parent.reply is not None
        most = self._first.params.max_new_tokens
        if sum(len(text_of(each)) for each in chat.messages) > _MOST_CHARACTERS_IN_A_TOKEN * max(most, 2**10):
            raise NoRoomError(f"the new messages exceed the maximum context length of {most} new tokens")
        if is_prefill([parent.reply.message, *chat.messages]):
            return None
        following = _with_ordered_results([parent.reply.message, *chat.messages])[1:]
        with suppress(ValueError):
            row = self._row_for(chat)
            return Turn(
                parent, chat, self._template.suffix(row, parent.reply.calls, following, parent.drawn[-1])
            )
        return None

    def _root(self, parent: Turn | None, chat: Chat) -> Turn:
        chat = replace(chat, messages=[*(parent.messages() if parent else ()), *chat.messages])
        if chat.tools:
            self._template.require_calls()
        row = Row(self._row_for(chat) | {"prompt": _with_ordered_results(chat.messages)}, self._row.where)
        try:
            self._renderer.refuse_if_far_too_long(row)
        except InputError:
            raise NoRoomError("the prompt far exceeds the model's maximum context length") from None
        ids = self._template.encode(row)
        return Turn(None, chat, ids, common_length=self._template.common_length(row, ids))

    def _row_for(self, chat: Chat) -> Row:
        """Return the columns that a chat template reads. The request's variables override the row's."""
        own = Row({"chat_template_kwargs": self._row.get("chat_template_kwargs")}, self._row.where)
        variables = template_variables(own) | chat.template_kwargs
        return Row({"tools": chat.tools, "chat_template_kwargs": variables}, self._row.where)


@contextmanager
def _refusing() -> Iterator[None]:
    """Turn what a chat template cannot write into a refusal of the request."""
    try:
        yield
    except (InputError, RecursionError) as error:
        raise RefusalError(str(error)) from None


def _with_ordered_results(messages: Sequence[Message]) -> list[Message]:
    """Give each result its tool's name and its call's place, since many templates write no ids."""
    placed, calls, run = [], dict[Any, tuple[int, str]](), 0
    for message in messages:
        if message["role"] == "tool":
            place, name = calls.get(message.get("tool_call_id"), (len(calls), "unknown"))
            placed.append(((run, place), {"name": name} | message))
            continue
        placed.append(((run := run + 1, -1), message))
        if message["role"] == "assistant":
            given = enumerate(message.get("tool_calls", ()))
            calls = {
                each["id"]: (n, each["function"]["name"]) for n, each in given if isinstance(each["id"], str)
            }
    return [message for _, message in sorted(placed, key=lambda each: each[0])]


def _call_ids(turn: Turn) -> list[str]:
    return [each["id"] for each in turn.reply.calls] if turn.reply else []


def _then(digest: str, message: Message) -> str:
    """Return the hash of a chat with one more message, leaving out what agents change as they send it back.

    They drop reasoning, strip white space, make up ids, and write arguments in another order or format.
    """
    content = message["content"]
    if message["role"] != "assistant":
        return _hash([digest, message["role"], message.get("name"), content])
    functions = json.dumps([each["function"] for each in message.get("tool_calls", ())])
    calls = json.loads(functions, parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return _hash([digest, split_reasoning(content).rest.strip(), calls])


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
