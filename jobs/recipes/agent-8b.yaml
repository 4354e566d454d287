# GRPO on the agent of the template `agent` with all of an 8B model, sharded over 8 GPUs of 80 GB
# Aim: a starting point for your own agent and rows, which you set with `agent` and `data`. The settings are untuned.
# Cost: 200 steps of 256 rollouts. A checkpoint takes 92 GiB.
# Status: never run at this size.
method: grpo
requirements: [openai]
model: {name: Qwen/Qwen3-8B}
data:
  train: ../products/train.jsonl
  val: ../products/val.jsonl
  max_prompt_tokens: 8192
agent: ../products/agent.py:run
sampling: {max_new_tokens: 8192, max_turns: 32}
algorithm: {k: 8, kl_coef: 0}
optimizer: {lr: 1.0e-6, schedule: constant, warmup_steps: 10}
train: {steps: 200, batch_size: 32, save_every_minutes: 30}
