# GRPO on MBPP with an 8B model, whose programs run in the sandbox, sharded over 8 GPUs of 80 GB
# Aim: a higher pass@1 on MBPP's 500 test problems than the starting model's. The settings are untuned.
# Cost: 120 steps of 256 completions, each of up to 512 tokens and about 0.1 CPU seconds of tests.
# Status: never run at this size.
method: grpo

model:
  name: Qwen/Qwen3-8B

data:                           # a prompt shows the first of its three tests, for the function's name
  train: mbpp/train.jsonl
  val: mbpp/val.jsonl
  test: mbpp/test.jsonl
  chat: {template_kwargs: {enable_thinking: false}}

rewards:
  - {type: code, tests: test_list, timeout_seconds: 10}

sampling: {max_new_tokens: 512}
evaluation: {temperature: 0}

algorithm: {k: 8}

optimizer: {lr: 1.0e-6, schedule: constant, warmup_steps: 10}

train: {steps: 120, batch_size: 32, eval_every: 20, save_every_minutes: 30}
