"""What follows from how agents have fared: their rewards, and the end of a run whose agent is broken."""

from collections.abc import Collection, Sequence

from trainer.data.rows import Row
from trainer.engine.method import Context, ToolError
from trainer.text.types import AgentOutcome, Trajectory

_PATIENCE_STEPS = 3


def add_agents_rewards(rollouts: Sequence[Trajectory], others: Collection[str]) -> None:
    """Add what each agent has returned to its rollout's `others` rewards, with the weight 1.

    A model can make its agent crash, hang or run out of room, and must not gain by that. Such a rollout gets
    0, or the lowest reward of all the `rollouts` if that is lower. One without a token is no work of the
    model's, and has no reward at all.
    """
    outcomes, name = (
        [each.agent for each in rollouts if each.agent],
        "agent_returned" if "agent" in others else "agent",
    )
    returned = [each.reward for each in outcomes if each.reward is not None]
    lowest = min([0.0, *returned]) if returned or not others else None
    for each, outcome in zip(rollouts, outcomes, strict=True):
        each.scored.add(name, 1.0, outcome.reward if outcome.status == "ok" else lowest)
        if not each.sequences:
            each.scored.reward, each.scored.parts = None, dict.fromkeys(each.scored.parts)


class BrokenAgentCheck:
    """This stops a run whose agent only ever fails, or gives no reward where nothing else does."""

    def __init__(self, context: Context, *, needs_a_reward: bool) -> None:
        self._context, self._needs_a_reward, self._has_worked = context, needs_a_reward, False
        self._failing_steps = set[int]()

    def check(self, rollouts: Sequence[Trajectory], *, is_training: bool) -> None:
        """Take all ranks' rollouts of a batch, and raise once the agent has had its chances."""
        context, outcomes = self._context, [each.agent for each in rollouts if each.agent]
        failed = [(each.row, each.agent) for each in rollouts if each.agent and each.agent.status != "ok"]
        self._needs_a_reward &= all(each.reward is None for each in outcomes)
        has_tokens = any(each.sequences for each in rollouts)
        if has_tokens and not all(each.has_failed for each in outcomes):
            self._has_worked = True
            self._failing_steps.clear()
        elif is_training or not (has_tokens or self._has_worked):
            self._failing_steps.add(context.steps_done)
            is_last = is_training and not self._has_worked and context.steps_done + 1 == context.steps
            if not has_tokens or is_last or len(self._failing_steps) >= _PATIENCE_STEPS:
                raise ToolError(
                    f"the agent has failed in all {len(rollouts)} rollouts of a batch, and in "
                    f"{len(self._failing_steps)} steps in a row. {_describe(*failed[0])}"
                )
        if is_training and self._needs_a_reward and any(each.status == "ok" for each in outcomes):
            raise ToolError("rewards: there are none, and the agent has returned no reward")


def _describe(row: Row, outcome: AgentOutcome) -> str:
    return f"For {row.where} its status was {outcome.status}: {outcome.error}"
