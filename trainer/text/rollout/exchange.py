"""Bring every rank's trajectories to all ranks. Whatever grows with their tokens travels as flat tensors."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from trainer.data.rows import Row
from trainer.engine.distributed.ranks import Ranks
from trainer.text.config.agent import as_a_chat
from trainer.text.types import Example, Prompt, ToolCall, Trajectory


def gather_trajectories(
    ranks: Ranks, rollouts: Sequence[Trajectory], examples: Sequence[Example]
) -> list[Trajectory]:
    """Return all ranks' trajectories, in the order of the ranks.

    Prompts and rows are not sent, since every rank has the `examples`, which a trajectory's `group` indexes.
    Only a prompt that an agent has written, or an environment has added to, is.
    """
    if ranks.world_size == 1:
        return list(rollouts)
    trajectories = [own for each in rollouts for own in (*each.branches, each)]
    labels = [
        (
            {
                "group": each.group,
                "finish_reason": each.finish_reason,
                "scored": each.scored,
                "agent": each.agent,
            },
            None if each.masks is None else each.masks[:0].clone(),
            len(each.branches),
        )
        for each in trajectories
    ]
    columns = {
        "ids": _column([each.completion_ids for each in trajectories], np.int32),
        "logprobs": _column([each.sampler_logprobs for each in trajectories], np.float64),
        "text": _bytes_column([each.text.encode(errors="surrogatepass") for each in trajectories]),
        "masks": _bytes_column([_compressed(each.masks) for each in trajectories]),
        "actions": _bytes_column([bytes(each.action_mask or ()) for each in trajectories]),
        "turns": _bytes_column([_turns(each) for each in trajectories]),
        "prompt": _column(
            [each.prompt_ids if _has_its_own_prompt(each) else () for each in trajectories], np.int32
        ),
    }
    own = {f"{name}/{part}": each for name, column in columns.items() for part, each in column.items()}
    found: list[Trajectory] = []
    for theirs, message in zip(ranks.gather(labels), ranks.gather_tensors(own), strict=True):
        rows = zip(theirs, *(_rows(message, name) for name in columns), strict=True)
        for (fields, no_masks, branches), ids, logprobs, text, masks, actions, turns, prompt in rows:
            example = examples[fields["group"]]
            each = Trajectory(
                Prompt(prompt.tolist()) if len(prompt) else example.prompt,
                ids.tolist(),
                action_mask=actions.bool().tolist() or None,
                row=example.row,
                source=example.source,
                text=text.numpy().tobytes().decode(errors="surrogatepass"),
                sampler_logprobs=logprobs.tolist(),
                **fields,
            )
            if len(turns):
                _restore_turns(each, turns.numpy().tobytes())
            each.branches = [found.pop() for _ in range(branches)][::-1]  # they were sent just before it
            found.append(each if no_masks is None else replace(each, masks=_expanded(masks, no_masks)))
    return found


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


def _column(rows: Sequence[Sequence[float]], dtype: type) -> dict[str, Tensor]:
    values = torch.from_numpy(np.fromiter(chain.from_iterable(rows), dtype))
    return {"values": values, "lengths": _lengths(map(len, rows))}


def _bytes_column(rows: Sequence[bytes]) -> dict[str, Tensor]:
    values = torch.from_numpy(np.frombuffer(bytearray().join(rows), np.uint8))
    return {"values": values, "lengths": _lengths(map(len, rows))}


def _lengths(lengths: Iterable[int]) -> Tensor:
    return torch.tensor(list(lengths), dtype=torch.long)


def _rows(message: Mapping[str, Tensor], name: str) -> Sequence[Tensor]:
    lengths = message[f"{name}/lengths"].tolist()
    return message[f"{name}/values"].split_with_sizes(lengths) if lengths else ()


def _compressed(masks: Tensor | None) -> bytes:
    """Return NLPO's masks compressed. They have a bit for each token of the vocabulary, nearly all 0."""
    if masks is None:
        return b""
    return zlib.compress(masks.cpu().contiguous().flatten().view(torch.uint8).numpy().data, level=1)


def _expanded(content: Tensor, no_masks: Tensor) -> Tensor:
    raw = torch.from_numpy(np.frombuffer(bytearray(zlib.decompress(content.numpy().data)), np.uint8))
    return raw.view(no_masks.dtype).view(-1, *no_masks.shape[1:])
