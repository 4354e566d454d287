"""The figures that a step logs about its rollouts, and the warnings that they give of a wrong setting."""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import compress, repeat

import torch

from trainer.engine.method import Context
from trainer.errors import RlkError
from trainer.runs.reporting.tool_calls import checksums, without_checksums
from trainer.text import rewards
from trainer.text.config.job import TextJob
from trainer.text.data.packing import groups_of
from trainer.text.generation.generator import MAX_GAP
from trainer.text.types import Trajectory, by_source, has_equal_rewards
from trainer.usercode.rewards import mean

_STEPS = 5
_AGENT_FAILURES = {
    "limit": "gave up at a limit. See `error` in samples/train.jsonl for the setting to raise.",
    "crash": "crashed. Each error is in samples/train.jsonl, and the first traceback in logs/rank-N.log.",
    "timeout": "hung, which a rerun may not repeat. If it is only slow, raise agent.timeout_seconds.",
    "silent": "got no reply from the model. See `error` in samples/train.jsonl.",
}
_RUNAWAY_NATS = 1.5  # for a token; the templates end below 0.5


def rollout_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    """Return the mean rewards and lengths of some trajectories, and the share that was cut off."""
    return (
        rewards.summarise([each.scored for each in trajectories])
        | {
            "completion_length": mean(each.sampled_count for each in trajectories),
            "truncated": mean(each.finish_reason == "length" for each in trajectories),
        }
        | agent_metrics(trajectories)
        | tool_metrics([each for each in trajectories if each.messages and not each.agent])
    )


def step_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    """Return `rollout_metrics`, with each reward's standard deviation and the entropy of a token.

    The entropy is the mean of -log p over the tokens that were drawn, which costs no pass over the logits.
    """
    metrics = rollout_metrics(trajectories) | by_source(trajectories, _of_a_source)
    for name in dict.fromkeys(name for each in trajectories for name in each.scored.parts):
        scores = [score for each in trajectories if (score := each.scored.parts.get(name)) is not None]
        metrics[f"rewards/{name}/std"] = statistics.pstdev(scores) if scores else None
    sequences = [own for each in trajectories for own in each.sequences]
    drawn = (sum(compress(each.sampler_logprobs, each.action_mask or repeat(True))) for each in sequences)
    return metrics | {"entropy": -sum(drawn) / sum(each.action_count for each in sequences)}


def _of_a_source(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    groups = groups_of(trajectories)
    equal = {"equal_groups": mean(map(has_equal_rewards, groups))} if len(groups[0]) > 1 else {}
    return {**without_checksums(rollout_metrics(trajectories)), **equal, "rows": len(groups)}


def agent_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    """Return the requests and sequences of a rollout, and the shares of each way to end badly; or nothing."""
    if not (outcomes := [each.agent for each in trajectories if each.agent]):
        return {}
    shares = {
        f"agent/{status}_frequency": mean(each.status == status for each in outcomes)
        for status in ("limit", "crash", "timeout", "silent")
    }
    return shares | {
        "agent/requests": mean(each.requests for each in outcomes),
        "agent/refusals": mean(each.refusals for each in outcomes),
        "agent/branches": mean(len(each.sequences) for each in trajectories if each.agent),
    }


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


class HealthChecks:
    """This watches the metrics of the last few steps, and gives each of its warnings at most once."""

    def __init__(self, job: TextJob, context: Context) -> None:
        self._sampling, self._say, self._settled = job.sampling, context.say, context.settled
        self._recent: deque[Mapping[str, float | None]] = deque(maxlen=_STEPS)
        self._given: set[str] = set()

    def check_sampler_gap(self, gap: float) -> None:
        """Raise if the engine's samples are further from the policy than rounding explains."""
        limit = MAX_GAP[torch.bfloat16] / min(1.0, self._sampling.temperature)
        if self._settled.get("sampling.engine") == "paged" and not self._sampling.lag and gap > limit:
            raise RlkError(
                f"the paged engine's log-probabilities are {gap:.2g} a token away from the trainer's, so "
                "nothing was learned from its samples. Go on with --set sampling.engine=simple."
            )
        if self._settled.get("sampling.engine") == "vllm" and not self._sampling.lag and gap > limit:
            raise RlkError(
                f"vLLM's log-probabilities are {gap:.2g} a token away from the trainer's, so nothing was "
                "learned from its samples. Something else may have changed the server's weights."
            )

    def check(self, metrics: Mapping[str, float | None]) -> None:
        """Take a step's metrics, and warn of what they show to be going wrong."""
        self._recent.append(metrics)
        most, cut = self._sampling.max_new_tokens, metrics["truncated"] or 0
        if cut >= 0.9 and self._sampling.min_new_tokens < most:
            self._once(
                "cut",
                f"{cut:.0%} of the completions were cut off at {most} tokens. "
                "If they should end by themselves, raise sampling.max_new_tokens.",
            )
        if metrics.get("tools/timeout_frequency"):
            self._once(
                "timeouts",
                "a tool has timed out, which a rerun may not repeat. If the calls only slow each other down, "
                "lower tool_use.max_concurrent or raise tool_use.timeout_seconds.",
            )
        if (shortened := metrics.get("tools/truncation_frequency") or 0) > 0.5:
            self._once(
                "results",
                f"{shortened:.0%} of the tools' results were cut or dropped. If the model needs them whole, "
                f"raise sampling.max_new_tokens, whose {most} tokens hold all turns and results.",
            )
        self._check_the_agent(metrics)
        if len(self._recent) < _STEPS:
            return
        if "tools/call_frequency" in metrics and not self._mean("tools/call_frequency"):
            self._once(
                "calls",
                f"no rollout of the last {_STEPS} steps has called a tool, and RL can only reward what the "
                "model tries. Ask for calls in data.chat.system, or show it some with SFT under `first`.",
            )
        for name in (name.removesuffix("/std") for name in metrics if name.endswith("/std")):
            if {(each.get(name), each.get(f"{name}/std")) for each in self._recent} == {(0, 0)}:
                self._once(
                    name,
                    f"{name} has been 0 for every completion of the last {_STEPS} steps. Check it against "
                    "samples/train.jsonl. A completion lacks any <think> that its prompt ends with.",
                )
        if (equal := self._mean("equal_groups")) > 0.5:
            self._once(
                "equal",
                f"in {equal:.0%} of recent groups all rewards were equal, and such a group teaches nothing. "
                "Raise algorithm.k or sampling.temperature, set algorithm.refills, or give partial rewards.",
            )
        if (nats := self._mean("kl") / max(1.0, self._mean("completion_length"))) > _RUNAWAY_NATS:
            self._once(
                "kl",
                f"the model is {nats:.2g} nats a token away from where it started, so its text may be "
                "falling apart. Raise algorithm.kl_coef, or lower optimizer.lr.",
            )

    def _check_the_agent(self, metrics: Mapping[str, float | None]) -> None:
        shares = {status: metrics.get(f"agent/{status}_frequency") or 0 for status in _AGENT_FAILURES}
        for status, share in shares.items():
            if share > (0.5 if status == "limit" else 0):
                self._once(status, f"in {share:.0%} of a step's rollouts the agent {_AGENT_FAILURES[status]}")
        requests, branches = metrics.get("agent/requests") or 0, metrics.get("agent/branches") or 0
        if requests >= 3 and branches > 0.9 * requests:
            self._once(
                "branches",
                "nearly each request of the agent is a sequence of its own, so its history is computed again "
                "for each. That is so if it changes earlier messages, as by a time in its system prompt.",
            )

    def _mean(self, name: str) -> float:
        return statistics.fmean(metrics.get(name) or 0 for metrics in self._recent)

    def _once(self, kind: str, text: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            self._say(f"warning: {text}")
