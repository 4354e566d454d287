"""Send trajectories between the ranks. Whatever grows with their tokens travels as flat tensors.

An image travels as its hash. Only a rank that needs its pixels gets them, by `bring_images`.
"""

import json
import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from trainer.data.images import Image
from trainer.data.rows import Row
from trainer.engine.distributed.ranks import Ranks
from trainer.text.config.agent import as_a_chat
from trainer.text.config.prompts import ImageToken, image_places
from trainer.text.types import Elsewhere, Example, Prompt, ToolCall, Trajectory

_Column = Callable[[Trajectory], bytes]
_TOKENS: dict[str, _Column] = {
    "ids": lambda each: np.array(each.completion_ids, np.int32).tobytes(),
    "logprobs": lambda each: np.array(each.sampler_logprobs, np.float64).tobytes(),
    "actions": lambda each: bytes(each.action_mask or ()),
    "images": lambda each: _images_of(each.completion_ids) if each.action_mask else b"",
    "masks": lambda each: _compressed(each.masks),
}
_TEXTS: dict[str, _Column] = {
    "text": lambda each: each.text.encode(errors="surrogatepass"),
    "turns": lambda each: _turns(each),
}
_ROUTES: dict[str, _Column] = {
    "routes": lambda each: b"" if each.routes is None else safetensors.numpy.save({"routes": each.routes})
}


def gather_trajectories(
    ranks: Ranks, rollouts: Sequence[Trajectory], examples: Sequence[Example], *, whole: bool = True
) -> list[Trajectory]:
    """Return all ranks' trajectories, in the order of the ranks.

    Prompts and rows are not sent, since every rank has the `examples`, which a trajectory's `group` indexes.
    Only a prompt that an agent has written, or an environment has added to, is. Routes stay where they are.
    Unless they are to be `whole`, so do tokens, texts and messages, but for rank 0, which records them.
    """
    if ranks.world_size == 1:
        return list(rollouts)
    own = [each for rollout in rollouts for each in (*rollout.branches, rollout)]
    for each in own:
        each.held_by = () if whole and each.routes is None else (ranks.rank,)
    outlines, content = ranks.gather(list(map(_outline, own))), _serialised(own, _TOKENS | _TEXTS)
    messages = ranks.all_to_all(
        [content if rank != ranks.rank and (whole or not rank) else b"" for rank in range(ranks.world_size)]
    )
    found: list[Trajectory] = []
    for rank, (theirs, message) in enumerate(zip(outlines, messages, strict=True)):
        if rank == ranks.rank:
            found += rollouts
            continue
        received = []
        for fields, prompt, lengths, branches in theirs:
            example = examples[fields["group"]]
            own_prompt = example.prompt if prompt is None else Prompt(_with_images(*prompt))
            ids = cast(list[int], Elsewhere(*lengths))
            each = Trajectory(own_prompt, ids, row=example.row, source=example.source, **fields)
            each.branches = [found.pop() for _ in range(branches)][::-1]  # they were sent just before it
            found.append(each)
            received.append(each)
        _fill(received, message)
    return found


def bring_tokens(ranks: Ranks, needed: Sequence[Iterable[Trajectory]]) -> None:
    """Give each rank the tokens and the routes of the trajectories that it needs. Every rank calls this."""
    missing = [
        [each for each in dict.fromkeys(own) if each.held_by and rank not in each.held_by]
        for rank, own in enumerate(needed)
    ]
    if not any(missing):
        return
    sent = ([each for each in own if each.held_by[0] == ranks.rank] for own in missing)
    messages = ranks.all_to_all([_serialised(own, _TOKENS | _ROUTES) for own in sent])
    for rank, message in enumerate(messages):
        _fill([each for each in missing[ranks.rank] if each.held_by[0] == rank], message)
    for rank, own in enumerate(missing):
        for each in own:
            each.held_by += (rank,)


def bring_images(ranks: Ranks, needed: Iterable[Sequence[int]]) -> None:
    """Give this rank the pixels of the images among some sequences of ids. Every rank calls this.

    Each rank reads a row's images itself, so only those of tools and agents are ever sent.
    """
    images = {token.image for ids in needed for token, _ in image_places(ids)}
    missing = ranks.gather(sorted(str(each) for each in images if not each.has_pixels))
    if not any(missing):
        return
    found = filter(None, map(Image.by_name, set().union(*missing)))
    own = {str(each): each for each in found if each.has_pixels}
    holders = {name: rank for rank, names in enumerate(ranks.gather(list(own))) for name in names}
    sent = ([own[name].content() for name in names if holders[name] == ranks.rank] for names in missing)
    for message in ranks.all_to_all(list(map(pickle.dumps, sent))):
        for content in pickle.loads(message):
            Image.of(content)


def _images_of(ids: Sequence[int]) -> bytes:
    return pickle.dumps(places) if (places := image_places(ids)) else b""


def _with_images(numbers: bytes, images: bytes) -> list[int]:
    """Return the ids of an array of int32, with the image tokens that `_images_of` has found among them."""
    ids: list[int] = np.frombuffer(numbers, np.int32).tolist()
    found: list[tuple[ImageToken, list[int]]] = pickle.loads(images) if images else []
    for token, places in found:
        for place in places:
            ids[place] = token
    return ids


def _outline(each: Trajectory) -> tuple[dict[str, Any], tuple[bytes, bytes] | None, tuple[int, int], int]:
    """Return what every rank must know of a trajectory, to work out advantages and to plan the passes."""
    names = ("group", "finish_reason", "scored", "agent", "policy_versions", "held_by")
    fields = {name: getattr(each, name) for name in names}
    fields["masks"] = None if each.masks is None else each.masks[:0].cpu().clone()  # for their shape
    prompt = None
    if _has_its_own_prompt(each):
        prompt = np.array(each.prompt_ids, np.int32).tobytes(), _images_of(each.prompt_ids)
    return fields, prompt, (len(each.completion_ids), each.action_count), len(each.branches)


def _serialised(trajectories: Sequence[Trajectory], columns: Mapping[str, _Column]) -> bytes:
    if not trajectories:
        return b""
    rows = {name: [column(each) for each in trajectories] for name, column in columns.items()}
    values = {name: np.frombuffer(b"".join(own), np.uint8) for name, own in rows.items()}
    lengths = {f"{name}/lengths": np.array(list(map(len, own))) for name, own in rows.items()}
    return safetensors.numpy.save(values | lengths)


def _fill(trajectories: Sequence[Trajectory], message: bytes) -> None:
    """Give some trajectories what `_serialised` has made of them on another rank, if it has sent anything."""
    if not message:
        return
    sent = safetensors.numpy.load(message)
    names = [name for name in sent if "/" not in name]
    columns = (np.split(sent[name], sent[f"{name}/lengths"].cumsum()[:-1]) for name in names)
    for each, *values in zip(trajectories, *columns, strict=True):
        row = {name: value.tobytes() for name, value in zip(names, values, strict=True)}
        each.completion_ids = _with_images(row["ids"], row["images"])
        each.sampler_logprobs = np.frombuffer(row["logprobs"], np.float64).tolist()
        each.action_mask = list(map(bool, row["actions"])) or None
        each.masks = None if each.masks is None else _expanded(row["masks"], each.masks)
        if "text" in row:
            each.text = row["text"].decode(errors="surrogatepass")
        if row.get("turns"):
            _restore_turns(each, row["turns"])
        if row.get("routes"):
            each.routes = safetensors.numpy.load(row["routes"])["routes"]


def _has_its_own_prompt(trajectory: Trajectory) -> bool:
    return trajectory.prompt_messages is not None or _was_reset(trajectory)


def _was_reset(trajectory: Trajectory) -> bool:
    return any(call.turn == 0 for call in trajectory.tool_calls)


def _turns(trajectory: Trajectory) -> bytes:
    """Return what a rollout of several turns has besides its tokens, as JSON."""
    if trajectory.messages is None:
        return b""
    last_content = trajectory.row["prompt"][-1].get("content")  # which `reset` may have added to
    calls = list(map(vars, trajectory.tool_calls))
    return json.dumps([last_content, trajectory.prompt_messages, trajectory.messages, calls]).encode()


def _restore_turns(trajectory: Trajectory, sent: bytes) -> None:
    last_content, trajectory.prompt_messages, trajectory.messages, calls = json.loads(sent)
    trajectory.tool_calls, row = [ToolCall(**call) for call in calls], trajectory.row
    if trajectory.prompt_messages is not None:
        trajectory.row = as_a_chat(row)
    if _was_reset(trajectory):
        *earlier, last = row["prompt"]
        trajectory.row = Row(row | {"prompt": [*earlier, last | {"content": last_content}]}, row.where)


def _compressed(masks: Tensor | None) -> bytes:
    """Return NLPO's masks compressed. They have a bit for each token of the vocabulary, nearly all 0."""
    if masks is None:
        return b""
    return zlib.compress(masks.cpu().contiguous().flatten().view(torch.uint8).numpy().data, level=1)


def _expanded(content: bytes, like: Tensor) -> Tensor:
    raw = torch.from_numpy(np.frombuffer(bytearray(zlib.decompress(content)), np.uint8))
    return raw.view(like.dtype).view(-1, *like.shape[1:])
