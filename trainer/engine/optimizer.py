"""One optimiser step over all ranks: sum the gradients, stop if they are not finite, clip, update."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engine.distributed.integer_sum import SMALLEST, IntegerSum, squared_norm_of_shards, underflow
from trainer.engine.distributed.ranks import Ranks, buckets_of
from trainer.engine.distributed.sharding import from_local, is_sharded, local, local_shard
from trainer.engine.method import Context
from trainer.errors import RlkError
from trainer.rl.tensors import dot
from trainer.spec.job import Job
from trainer.spec.sections import Extension, OptimizerSettings


class GradientBuckets:
    """The all-reduce of one flat gradient, in which each weight has the range given by `places`.

    The order of additions depends on how a tensor is cut into messages. DDP cuts differently after a
    process's first step, so a resumed run would round differently. These cuts never move, and every rank
    starts the buckets in one order: from the last to the first, as a backward pass fills them.
    """

    def __init__(self, ranks: Ranks, gradient: Tensor, places: Mapping[Tensor, range]) -> None:
        self._ranks, self._buckets = ranks, buckets_of(gradient)
        size = max(1, len(self._buckets[0]))
        self._of_weight = {
            weight: range(place.start // size, -(-place.stop // size)) for weight, place in places.items()
        }
        self._started: list[Any] = []

    @property
    def has_started(self) -> bool:
        """Whether a sum is under way or done, so that nothing more may be added to the gradient."""
        return bool(self._started)

    @contextmanager
    def overlapping(self, loss: Tensor) -> Iterator[None]:
        """Within this, the backward pass of `loss` starts each bucket as soon as it has filled it."""
        buckets = {leaf: self._of_weight.get(getattr(leaf, "master", leaf), ()) for leaf in _leaves(loss)}
        awaited = Counter(number for numbers in buckets.values() for number in numbers)

        def arrived(leaf: Tensor) -> None:
            awaited.subtract(buckets[leaf])
            self._start_while_ready(awaited)

        with ExitStack() as hooks:
            for leaf in buckets:  # these run after the hook that adds a bf16 gradient to its `master`
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(arrived))
            yield

    def start(self) -> None:
        """Start the buckets that are left. Every rank must, before its next collective call."""
        self._start_while_ready(Counter())

    def wait(self) -> None:
        """Wait for the buckets that were started. The gradient may then be changed again."""
        started, self._started = self._started, []
        self._ranks.wait_for(started)

    def _start_while_ready(self, awaited: Counter[int]) -> None:
        while (number := len(self._buckets) - 1 - len(self._started)) >= 0 and not awaited[number]:
            self._started.append(self._ranks.start_sum(self._buckets[number]))


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """Yield the weights that the backward pass of `loss` will reach."""
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            yield node.variable
        fresh = {earlier for earlier, _ in getattr(node, "next_functions", ())} - seen
        seen |= fresh
        waiting += fresh


def learning_rate(
    settings: OptimizerSettings,
    step: int,
    steps: int,
    earlier: Sequence[Extension] = (),
    peak: float | None = None,
) -> float:
    """Return the learning rate of a step (from 1) in a run of `steps`; `peak` replaces `settings.lr`."""
    warmup, peak = settings.warmup_steps, settings.lr if peak is None else peak
    if step <= warmup:
        return peak * step / warmup
    steps = next((extension.steps for extension in earlier if step <= extension.at), steps)
    done = (step - 1 - warmup) / (steps - warmup)
    factor = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * factor[settings.schedule]


class Optimizer:
    """Accumulates gradients over micro-batches, sums them over the ranks, and updates fp32 weights."""

    loads_in_place = True

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, nn.Parameter]],
        job: Job,
        context: Context,
        settings: OptimizerSettings | None = None,
        undecayed: Collection[str] = (),
        own_rates: Mapping[str, float] | None = None,
    ) -> None:
        """`own_rates` has the learning rate, before the schedule, of weights that do not take the job's."""
        self.parameters = {name: weight for name, weight in named_parameters if weight.requires_grad}
        self._settings = settings or job.optimizer
        self._job, self._context = job, context
        self._held = {name: local(weight) for name, weight in self.parameters.items()}
        # A CPU's fused AdamW rounds the last few entries of a tensor in another way, and shards move those.
        fused = not (context.exact and context.shards and context.device.type == "cpu")
        self._inner = _build(self._held, self._settings, undecayed, own_rates or {}, fused=fused)
        # The gradients are views of one buffer, so summing, clipping and clearing are one call each.
        # Those of sharded weights come last: FSDP has summed them already.
        names = sorted(self.parameters, key=lambda name: is_sharded(self.parameters[name]))
        sizes = [self._held[name].numel() for name in names]
        ordered = {name: self.parameters[name] for name in names}
        assert all(each.dtype == torch.float32 for each in ordered.values()), "steps of 1e-6 would round away"
        self._integers = IntegerSum(ordered, context.ranks, context.shards) if context.exact else None
        self.gradient = (
            self._integers.gradient if self._integers else torch.zeros(sum(sizes), device=context.device)
        )
        self._parts = dict(zip(names, self.gradient.split(sizes), strict=True))
        self._losses: list[Tensor] = []  # of an exact run's passes
        self._has_warned = False
        if not self._integers:
            self._attach_gradient()
        self._unsharded = sum(each.numel() for each in self.parameters.values() if not is_sharded(each))
        self._loss = torch.zeros((), dtype=torch.float64, device=context.device)
        # FSDP overlaps its own sums, and its collective calls may not be mixed with these.
        self._buckets: GradientBuckets | None = None
        if context.ranks.world_size > 1 and not (context.shards or context.exact):
            places = zip(names, sizes, accumulate(sizes), strict=True)
            ranges = {self.parameters[name]: range(end - size, end) for name, size, end in places}
            self._buckets = GradientBuckets(context.ranks, self.gradient, ranges)  # type: ignore[arg-type]

    def backward(self, loss: Tensor, *, last: bool = False) -> None:
        """Add the gradient of a micro-batch's scalar loss, which is already divided for the whole step.

        If this is the rank's `last` pass before `step`, the sum over the ranks starts during it. Then every
        rank must call `start_sum` before its next collective call.
        """
        assert not (self._buckets and self._buckets.has_started), "a pass has followed the last one"
        with self._buckets.overlapping(loss) if last and self._buckets else nullcontext():
            loss.backward()
        if self._integers:
            self._losses.append(loss.detach().double())
        else:
            self._loss += loss.detach()
        self._context.ranks.on_progress()

    def start_sum(self) -> None:
        """Start to sum what is left of the gradient over the ranks. No pass may follow before `step`."""
        if self._buckets:
            self._buckets.start()

    def step(self, step: int, rate_scale: float = 1.0) -> dict[str, float]:
        """Update at the rate of training step `step`. Every rank gets the same figures, or the same error."""
        loss, squares = self._sum_integers(self._integers, step) if self._integers else self._sum_floats()
        norm = math.sqrt(squares)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise RlkError(
                f"step {step}: the loss is {loss:g} and the gradient's norm is {norm:g}, so the weights were "
                "left as they are. Lower optimizer.lr, check the rewards, or set train.precision to fp32."
            )
        self._context.on_gradient(each.grad for each in self.parameters.values() if each.grad is not None)
        limit = self._settings.max_grad_norm
        if limit is not None and norm > limit:
            self.gradient.mul_(limit / norm)
        for group in self._inner.param_groups:
            group["lr"] = rate_scale * learning_rate(
                self._settings, step, self._context.steps, self._job.train.extended_from, group["peak_lr"]
            )
        self._inner.step()
        self.discard()
        return {"loss": loss, "grad_norm": norm, "lr": self._inner.param_groups[0]["lr"]}

    def discard(self) -> None:
        """Forget what was accumulated since the last step."""
        if self._buckets:
            self._buckets.wait()
        if self._integers:
            self._integers.clear()
            self._losses.clear()
            for weight in (*self.parameters.values(), *self._held.values()):
                weight.grad = None
        else:
            self.gradient.zero_()
            self._loss.zero_()

    def _attach_gradient(self) -> None:
        for name, part in self._parts.items():
            weight, held = self.parameters[name], self._held[name]
            held.grad = part.view_as(held)
            weight.grad = from_local(weight, held.grad)

    def _sum_floats(self) -> tuple[float, float]:
        """Sum the gradient over the ranks, and return the loss and the gradient's squared norm."""
        ranks, shards = self._context.ranks, self._context.shards
        whole, sharded = self.gradient[: self._unsharded], self.gradient[self._unsharded :]
        if self._buckets and self._buckets.has_started:
            self._buckets.wait()
        else:
            ranks.sum_(whole)
        loss, squares = ranks.sum_(self._loss).item(), _squared_norm(whole)
        if shards:
            if shards.replicas:
                ranks.sum_(sharded, shards.replicas)
            squares += sum(ranks.gather(_squared_norm(sharded))[: shards.size])
        return loss, squares

    def _sum_integers(self, integers: IntegerSum, step: int) -> tuple[float, float]:
        """Do as `_sum_floats` does, with the same bits on any number of ranks."""
        context = self._context
        if 0 < (largest := integers.finish(step)) < SMALLEST:
            self._name_underflow(largest, step)
        self._attach_gradient()
        context.note_tensors("gradient", (each.grad for each in self.parameters.values()))  # type: ignore[misc]
        squares = _squared_norm(self.gradient[: self._unsharded])
        if context.shards:
            squares += squared_norm_of_shards(self.gradient[self._unsharded :], context.shards)
        return context.total(torch.stack(self._losses).tolist() if self._losses else []), squares

    def _name_underflow(self, largest: float, step: int) -> None:
        """Fail if the lost gradient could have moved the weights. Far below `eps`, it could not."""
        problem = underflow(largest, step)
        if self._settings.name == "sgd" or self._settings.eps < 100 * SMALLEST:
            raise RlkError(
                f"{problem}, so the weights were left as they are. Scale the rewards or the loss up."
            )
        if not self._has_warned:
            self._has_warned = True
            self._context.say(
                f"warning: {problem}. So far below optimizer.eps it would hardly move the weights either: "
                "the loss has converged, or the rewards are too small"
            )

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{slot}": from_local(self.parameters[name], value) if value.ndim else value
            for name, held in self._held.items()
            for slot, value in self._inner.state.get(held, {}).items()
            if value is not None
        }

    def reserve(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Make room for the moments among these keys of a state, so that they can be read in place."""
        for key, shape in shapes.items():
            name, _, slot = key.rpartition("/")
            if shape and tuple(shape) != self.parameters[name].shape:
                raise KeyError(f"{key} has another shape")
            if shape and slot not in (slots := self._inner.state[self._held[name]]):
                slots[slot] = torch.empty_like(self._held[name])

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        ordered = (weight for group in self._inner.param_groups for weight in group["params"])
        numbers = {weight: number for number, weight in enumerate(ordered)}
        slots: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            name, _, slot = key.rpartition("/")
            own = local_shard(self.parameters[name], value) if value.ndim else value
            present = self._inner.state.get(self._held[name], {}).get(slot)
            is_in_place = present is not None and present.data_ptr() == own.data_ptr()
            slots.setdefault(numbers[self._held[name]], {})[slot] = present if is_in_place else own.clone()
        self._inner.load_state_dict(self._inner.state_dict() | {"state": slots})


def _squared_norm(vector: Tensor) -> float:
    # A GPU adds as a tree, and pays for each launch.
    return dot(vector, vector, 2**26) if vector.is_cuda else dot(vector, vector)


def _build(
    weights: Mapping[str, Tensor],
    settings: OptimizerSettings,
    undecayed: Collection[str],
    own_rates: Mapping[str, float],
    *,
    fused: bool,
) -> torch.optim.Optimizer:
    matrices = {name for name, weight in weights.items() if weight.ndim >= 2} - set(undecayed)

    def group(names: Iterable[str], *, decays: bool, rate: float = settings.lr) -> dict[str, Any]:
        decay = settings.weight_decay if decays else 0.0
        return {"params": [weights[name] for name in names], "weight_decay": decay, "peak_lr": rate}

    usual = [name for name in weights if name not in own_rates]
    groups = [
        group((name for name in usual if name in matrices), decays=True),
        group((name for name in usual if name not in matrices), decays=False),
        *(group([name], decays=name in matrices, rate=rate) for name, rate in own_rates.items()),
    ]
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=fused)
    if settings.name == "rmsprop":
        return torch.optim.RMSprop(groups, alpha=settings.betas[1], eps=settings.eps)
    return torch.optim.SGD(groups)
