"""Score a model on logged windows, and by playing episodes side by side in Gymnasium."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from more_itertools import flatten, sliced
from torch import Tensor

from trainer.engine import randomness
from trainer.engine.method import Context, StepOutput
from trainer.errors import InputError, RlkError
from trainer.methods.trajectory import maths
from trainer.methods.trajectory.environment import GymEnvironment, within
from trainer.methods.trajectory.logs import UNKNOWN, Log, Windows, columns_of
from trainer.methods.trajectory.model import Model, encode_columns
from trainer.methods.trajectory.policy import Memory, PlanningPolicy
from trainer.methods.trajectory.settings import TrajectoryJob
from trainer.rl.dropout import KeyedDropout
from trainer.runs.records import Record

_TOKENS_IN_A_PASS = 65536


class TrajectoryTask:
    """Scores a trajectory model: its loss on logged windows, and its return in the environment."""

    def __init__(self, job: TrajectoryJob, context: Context, model: Model, *, evaluates: bool) -> None:
        self._job, self._context, self.model = job, context, model
        model.gpt.to(context.device).eval()
        shape, settings = model.gpt.shape, job.algorithm
        weights = [1.0] * shape.observations + [settings.action_weight] * shape.actions
        self._weights = torch.tensor([*weights, settings.reward_weight, settings.value_weight]).to(
            context.device
        )
        self._policy = PlanningPolicy(model, job.planning)
        self._held_out = self.windows(job.read_split("val")) if evaluates and job.data.val else None
        self._environment = None
        if evaluates and job.environment:
            self._environment = GymEnvironment.of(job.environment, model.source, model.keep_observations)
            if self._environment.borrows_scores:
                context.say(
                    "warning: normalised_score uses D4RL's returns, which are from another environment or "
                    "other data, so it does not compare with D4RL's results; set environment.reference_scores"
                )
            if (sizes := self._environment.sizes()) != (shape.observations, shape.actions):
                raise InputError(
                    f"{self._environment.id} has {sizes[0]} observation and {sizes[1]} action values a step, "
                    f"but the data has {shape.observations} and {shape.actions}"
                )

    def windows_per_pass(self) -> int:
        return max(1, _TOKENS_IN_A_PASS // self.model.gpt.shape.block)

    def windows(self, log: Log) -> Windows:
        model, shape = self.model, self.model.gpt.shape
        log.check_sizes(shape.observations, shape.actions, "the model")
        tokens = encode_columns(model.bins, columns_of(log, model.gamma, model.termination_penalty))
        return Windows(log, tokens, shape.window, model.stride, shape.bins)

    def losses(self, windows: np.ndarray, seeds: Sequence[int] | None = None) -> Iterator[Tensor]:
        """Yield the summed loss of this rank's share of [B, T] token windows, a micro-batch at a time.

        `seeds` has the seed of each window's dropout masks.
        """
        context = self._context
        for part in flatten(map(context.micro_batches, context.shares(range(len(windows))))):
            tokens = torch.from_numpy(windows[part]).to(context.device)
            own, lengths = [seeds[row] for row in part] if seeds else [], [tokens.shape[1]] * len(part)
            with context.autocast(), KeyedDropout(own, lengths, context.device) if own else nullcontext():
                logits = self.model.gpt(tokens[:, :-1].clamp(min=0))
            yield maths.weighted_losses(logits, tokens[:, 1:], self._weights).sum()

    def evaluate(self, split: str) -> StepOutput:
        self.model.gpt.eval()
        report = self._play(self._environment) if self._environment else StepOutput({})
        if self._held_out:
            report.metrics["loss"] = self._held_out_loss(self._held_out)
        return report

    def film(self, file: Path) -> None:
        if not self._environment:
            raise InputError("--gif needs an environment; add `--set environment.id=NAME`")
        save_gif(self._policy, self._environment, self._job.seed, file)

    def predict(self, rows: Sequence[Record]) -> Iterable[Record]:
        """Yield an action for each row, which is taken as the first observation of an episode of its own."""
        for number, observation in enumerate([self._observation(row) for row in rows]):
            (action,) = self._policy.act_together([Memory((self._job.seed, number))], [observation], [None])
            text = " ".join(f"{value:.6g}" for value in action)
            yield {"observation": observation.tolist(), "action": action.tolist(), "text": text}

    def _observation(self, row: Record) -> np.ndarray:
        given: Any = row.get("observation", row.get("prompt", ""))
        try:
            return self._policy.checked(
                re.findall(r"[^\s,\[\]]+", given) if isinstance(given, str) else given
            )
        except (ValueError, TypeError) as error:
            raise InputError(f"{getattr(row, 'where', 'the input')}: {error}") from None

    def _play(self, environment: GymEnvironment) -> StepOutput:
        job, context, size = self._job, self._context, self._job.planning.batch_size
        assert job.environment

        def should_continue(made: Any) -> bool:
            return not context.stop_requested()

        records = []
        for share in context.shares(range(job.environment.episodes), size):
            for part in sliced(share, size):
                records += play(self._policy, environment, job.seed, part, should_continue)
        context.stop_point()
        records = context.ranks.concatenate(records)
        metrics = {
            name: statistics.fmean(each[name] for each in records)
            for name in ("return", "steps", "terminated")
        }
        metrics["return_std"] = statistics.pstdev(each["return"] for each in records)
        if environment.reference_scores:
            metrics["normalised_score"] = environment.normalised(metrics["return"])
        return StepOutput(dict(metrics), records)

    @torch.no_grad()
    def _held_out_loss(self, windows: Windows) -> float:
        context, sums, count = self._context, list[float](), 0
        at_once = context.micro_batch_size * context.ranks.world_size
        for numbers in sliced(range(len(windows)), at_once):
            part = windows[numbers]
            sums += (loss.item() for loss in self.losses(part))
            count += int((part[:, 1:] != UNKNOWN).sum())
            context.stop_point()
        return context.total(sums) / count


def play(
    policy: PlanningPolicy,
    environment: GymEnvironment,
    seed: int,
    numbers: Sequence[int],
    should_continue: Callable[[Sequence[Any]], bool],
    **options: Any,
) -> list[Record]:
    """Play the numbered episodes side by side, and return their records.

    Episode n always has the same start and draws. `should_continue` sees the environments before each step.
    """
    with ExitStack() as stack:
        made = [stack.enter_context(environment.make(**options)) for _ in numbers]
        starts = (randomness.seed_for(seed, "episode", number) for number in numbers)
        observations = [each.reset(seed=start)[0] for each, start in zip(made, starts, strict=True)]
        rewards: list[float | None] = [None] * len(numbers)
        memories = [Memory((seed, number)) for number in numbers]
        records: list[Record] = [{"episode": number, "return": 0.0, "steps": 0} for number in numbers]
        while active := [n for n, record in enumerate(records) if "terminated" not in record]:
            if not should_continue(made):
                break
            actions = policy.act_together(
                [memories[n] for n in active], [observations[n] for n in active], [rewards[n] for n in active]
            )
            for n, action in zip(active, actions, strict=True):
                observations[n], reward, terminated, truncated, _ = made[n].step(
                    within(made[n].action_space, action)
                )
                rewards[n] = float(reward)
                records[n]["return"] += float(reward)
                records[n]["steps"] += 1
                if terminated or truncated:
                    records[n]["terminated"] = bool(terminated)
    return records


def save_gif(policy: PlanningPolicy, environment: GymEnvironment, seed: int, file: Path) -> None:
    """Save the first evaluation episode as a GIF."""
    from PIL import Image

    frames, rate = [], 30

    def keep_frame(made: Sequence[Any]) -> bool:
        nonlocal rate
        try:
            frame = Image.fromarray(made[0].render())
        except Exception as error:  # each graphics library has its own
            raise RlkError(
                f"{environment.id} cannot be drawn here: {error}. Without a display, try MUJOCO_GL=egl."
            ) from error
        frame.thumbnail((256, 256))
        frames.append(frame.quantize(64))
        rate = made[0].metadata.get("render_fps", rate)
        return True

    play(policy, environment, seed, [0], keep_frame, render_mode="rgb_array")
    try:
        # Viewers slow down a GIF whose frames are shorter than 20 ms.
        frames[0].save(
            file, "GIF", save_all=True, append_images=frames[1:], duration=max(20, 1000 / rate), loop=0
        )
    except OSError as error:
        raise InputError(f"--gif: cannot write {file}: {error.strerror}") from None
