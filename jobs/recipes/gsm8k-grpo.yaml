# GRPO on GSM8K with a 1.5B chat model, for 8 GPUs of 80 GB
# Aim: a higher accuracy than the starting model's, which Qwen's report gives as 0.732. The settings are untuned.
# Cost: 300 steps of 512 completions, each of up to 512 tokens.
# Status: never run at this size.
method: rloo

model:
  name: Qwen/Qwen2.5-1.5B-Instruct

data:                           # nothing is chosen on `val`, so it can be GSM8K's test set
  train: {dataset: openai/gsm8k, config: main, split: train, revision: e53f048856ff4f594e959d75785d2c2d37b678ee}
  val: {dataset: openai/gsm8k, config: main, split: test, revision: e53f048856ff4f594e959d75785d2c2d37b678ee}
  columns: {prompt: question, references: answer}
  chat: {}                      # each question is a user's turn

rewards: [numeric_answer]

sampling: {max_new_tokens: 512}
evaluation: {temperature: 0}

algorithm: {variant: grpo, k: 8}

optimizer: {lr: 1.0e-6, schedule: constant, warmup_steps: 10}

train: {steps: 300, batch_size: 64, eval_every: 50}
