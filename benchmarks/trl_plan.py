"""What the benchmark asks of TRL. Both sides import this, so it imports neither rlk nor TRL."""

from dataclasses import dataclass

# transformers' `generate`, its continuous batching, and `generate` with a preallocated cache.
SAMPLERS = ("generate", "continuous", "static")


@dataclass(frozen=True)
class Plan:
    method: str  # `rloo`, `grpo`, `sft`, `dpo` or `reward-model`
    model: str
    batches: list[list[dict]]  # the rows of each step
    dtype: str  # torch's name for the type to compute in
    learning_rate: float
    fp32_weights: bool = False
    lora_rank: int | None = None
    k: int | None = None  # None is supervised
    kl_coef: float = 0.0
    new_tokens: int = 0
    fixed_length: bool = False
    classifier: str | None = None
    reward: str = "variety"  # a function of cheap_reward.py, where there is no classifier
    sampler: str = "generate"  # one of SAMPLERS, or `vllm`
    micro_batches: int = 1
    seed: int = 42
    # After every `eval_every` steps, the classifier scores a completion of each `held_out` prompt.
    held_out: tuple[str, ...] = ()
    eval_every: int = 0
