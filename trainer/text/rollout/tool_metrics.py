"""What a step's rollouts did with their tools, under TRL's names where it has some."""

from collections.abc import Sequence

from trainer.runs.reporting.tool_calls import checksums
from trainer.text.types import Trajectory
from trainer.usercode.rewards import mean


def tool_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    """Return the calls for each rollout, the shares of them that went wrong, and the turns; or nothing."""
    if not any(each.messages for each in trajectories):
        return {}
    calls = [call for each in trajectories for call in each.tool_calls if call.turn]
    turns = [sum(message["role"] == "assistant" for message in each.messages or ()) for each in trajectories]
    return {
        "tools/call_frequency": len(calls) / len(trajectories),
        "tools/failure_frequency": mean(call.status != "ok" for call in calls) or 0.0,
        "tools/timeout_frequency": mean(call.status == "timeout" for call in calls) or 0.0,
        "tools/truncation_frequency": mean(call.shown != "all" for call in calls) or 0.0,
        "tools/loop_exhausted_frac": mean(map(_is_exhausted, trajectories, turns)),
        "rollout/turns_mean": mean(turns),
        "rollout/turns_max": max(turns),
    } | tool_checksums(trajectories)


def tool_checksums(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    """Return the metrics by which a rerun finds a tool that answers differently."""
    return {**checksums([list(map(vars, each.tool_calls)) for each in trajectories])}


def _is_exhausted(trajectory: Trajectory, turns: int) -> bool:
    """Say whether the last turn has calls that `sampling.max_turns` kept from running."""
    has_calls = trajectory.messages and "tool_calls" in trajectory.messages[-1]
    return bool(has_calls) and all(call.turn < turns for call in trajectory.tool_calls)
