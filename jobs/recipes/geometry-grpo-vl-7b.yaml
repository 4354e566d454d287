# GRPO on Geometry3K's diagrams with Qwen2.5-VL-7B, sharded over 8 GPUs of 80 GB
# Aim: a higher accuracy on `val` than the starting model's. The settings are untuned.
# Cost: 200 steps of 512 completions, each of up to 2,048 tokens. The tower stays frozen.
# Status: never run at this size, or on the real data set.
method: rloo

model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  processor: {max_pixels: 802816}   # at most 1,024 tokens for an image

data:                           # each `problem` has <image> where its entry of `images` goes
  train: {dataset: hiyouga/geometry3k, split: train}
  val: {dataset: hiyouga/geometry3k, split: validation}
  columns: {prompt: problem, references: answer}
  chat: {system: "Think step by step, and put your final answer in \\boxed{}."}

rewards: [math_answer]

sampling: {max_new_tokens: 2048}
evaluation: {temperature: 0}

algorithm: {variant: grpo, k: 8}

optimizer: {lr: 1.0e-6, schedule: constant, warmup_steps: 10}

train: {steps: 200, batch_size: 64, eval_every: 50, save_every_minutes: 30}
