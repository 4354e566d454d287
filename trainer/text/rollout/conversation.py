"""One rollout of several turns, as it grows: by the tokens that are sampled, and by the tools' results."""

import hashlib
import math
from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.data.images import images_in
from trainer.data.rows import Row
from trainer.text.config.images import as_parts
from trainer.text.config.job import TextJob
from trainer.text.config.prompts import Message, is_image_part, text_of
from trainer.text.data.dataset import PromptDataset
from trainer.text.generation.generator import Request
from trainer.text.tools.parsing import Call
from trainer.text.types import Completion, ToolCall, Trajectory, further_routes

# No token has more characters on average in text that means anything, so no more are ever tokenised.
_MOST_CHARACTERS_IN_A_TOKEN = 32
_LEAST_CHARACTERS = 8  # a result that would keep fewer is dropped


class Conversation:
    """This builds one `trajectory`. The sampled ids are kept as they are, and decoded only to find calls."""

    def __init__(
        self,
        job: TextJob,
        dataset: PromptDataset,
        row: Row,
        group: int,
        first: Request,
    ) -> None:
        """`first` is the request for the first turn, whose length is that of the whole rollout."""
        assert dataset.toolbox is not None and dataset.tool_template is not None
        self._renderer, self._template = dataset.renderer, dataset.tool_template
        self._job, self._params, self._schemas = job, first.params, dataset.toolbox.schemas(row)
        self._first, self.turns = first, 0
        self._mask, self._messages = list[bool](), list[Message]()
        self.trajectory = Trajectory(first.prompt, [], group, self._mask, row, messages=self._messages)

    def next_request(self) -> Request:
        """Return the request for the next turn."""
        prompt = self._first.prompt.then(self.trajectory.completion_ids)
        return self._first.for_turn(prompt, replace(self._params, max_new_tokens=self._room))

    def add_turn(self, completion: Completion) -> list[Call]:
        """Add what the model wrote, and return the calls to run: none in the last turn that is allowed."""
        own, ids, before = self.trajectory, completion.ids, self.next_request().prompt.ids
        continues = not self.turns and self._renderer.is_continued(own.row)
        # A stop string may be the very marker that closes a call, so calls are read from all of the text.
        message = self._template.parse(
            ids, self._renderer.decode(ids, continues=continues), before, self._schemas
        )
        if self._params.stop and "tool_calls" not in message:
            message["content"] = self._params.stop.before(message["content"])
        self._extend(ids, completion.log_probs, sampled=True)
        self._messages.append(message)
        known = [] if own.routes is None else [own.routes]
        if further := further_routes(known, completion):
            own.routes = np.concatenate([*known, *further])
        self.turns += 1
        own.text, own.finish_reason = message["content"], "stop" if completion.stopped else "length"
        return message.get("tool_calls", []) if self.turns < self._job.sampling.max_turns else []

    def add_results(self, calls: list[Call], whole: list[ToolCall]) -> bool:
        """Add a turn's results, and say whether the rollout goes on.

        Results that do not fit are cut so that half of the room is left to the model. Where not even that is
        possible they are dropped, as in TRL, and the rollout ends. An image is kept whole, or left out.
        """
        kept = list(map(self._within_the_limit, whole))
        capped = list(map(self._capped, kept))

        def cut(characters: int) -> list[ToolCall]:
            return [_cut(each, min(characters, most)) for each, most in zip(kept, capped, strict=True)]

        def suffix(records: list[ToolCall]) -> list[int]:
            own = self.trajectory
            return self._template.suffix(own.row, calls, list(map(_message, records)), own.completion_ids[-1])

        for number in reversed(range(len(kept))):
            while any(images_in(kept[number].result)) and len(suffix(cut(_LEAST_CHARACTERS))) >= self._room:
                kept[number] = _without_its_last_image(kept[number])
                capped[number] = self._capped(kept[number])
        ids = suffix(shown := cut(max(capped)))
        if len(ids) >= self._room:
            most = (self._room + len(suffix(cut(0)))) // 2
            too_many = bisect_left(range(max(capped)), True, key=lambda n: len(suffix(cut(n))) > most)
            ids = suffix(shown := cut(max(_LEAST_CHARACTERS, too_many - 1)))
        fits = len(ids) < self._room
        for full, own in zip(whole, shown, strict=True):
            self.record(full, replace(own, shown=own.shown if fits else "none"))
        if fits:
            self._extend(ids, [0.0] * len(ids), sampled=False)
            self._messages += map(_message, shown)
        return fits

    def record(self, whole: ToolCall, kept: ToolCall | None = None) -> None:
        """Note a call, with as much of its result as was `kept`, and the hash of all of it."""
        digest = hashlib.sha256(
            "".join([_text(whole), *images_in(whole.result)]).encode(errors="replace")
        ).hexdigest()[:16]
        self.trajectory.tool_calls.append(replace(kept or whole, sha256=digest))

    @property
    def _room(self) -> int:
        return self._params.max_new_tokens - len(self.trajectory.completion_ids)

    def _image_tokens(self, call: ToolCall) -> int:
        images = self._renderer.images
        return sum(map(images.count, images_in(call.result))) if images else 0

    def _within_the_limit(self, call: ToolCall) -> ToolCall:
        """Leave out those images of a result that exceed `tool_use.max_result_tokens` by themselves."""
        while self._image_tokens(call) > (self._job.tool_use.max_result_tokens or math.inf):
            call = _without_its_last_image(call)
        return call

    def _capped(self, call: ToolCall) -> int:
        """Return how many characters of a result are within `tool_use.max_result_tokens`, or worth a look."""
        limit = self._job.tool_use.max_result_tokens
        text = _text(call)[: _MOST_CHARACTERS_IN_A_TOKEN * (limit or self._params.max_new_tokens)]

        def is_too_long(characters: int) -> bool:
            room = None if limit is None else limit - self._image_tokens(call)
            return room is not None and len(self._renderer.encode_after("", text[:characters])) > room

        return (
            bisect_left(range(len(text)), True, key=is_too_long) - 1 if is_too_long(len(text)) else len(text)
        )

    def _extend(self, ids: list[int], logprobs: list[float], *, sampled: bool) -> None:
        self.trajectory.completion_ids += ids
        self.trajectory.sampler_logprobs += logprobs
        self._mask += [sampled] * len(ids)


def _text(call: ToolCall) -> str:
    return text_of({"content": call.result})


def _cut(call: ToolCall, characters: int) -> ToolCall:
    text = _text(call)
    if len(text) <= characters:
        return call
    kept, images = f"{text[:characters]}[truncated]", list(filter(is_image_part, as_parts(call.result)))
    result: Any = images + as_parts(kept) if images else kept
    return replace(call, result=result, shown="part")


def _without_its_last_image(call: ToolCall) -> ToolCall:
    parts = list(as_parts(call.result))
    last = max(number for number, each in enumerate(parts) if is_image_part(each))
    parts[last] = {"type": "text", "text": "[image left out]"}
    return replace(call, result=parts, shown="part")


def _message(call: ToolCall) -> Message:
    return {"role": "tool", "name": call.name, "content": call.result}
