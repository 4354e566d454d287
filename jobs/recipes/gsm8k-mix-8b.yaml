# GRPO on a mixture of GSM8K and generated puzzles with an 8B model, sharded over 8 GPUs of 80 GB
# Aim: a starting point for a mixture of your own, whose sources you add under `data.mix`. The settings are untuned.
# Cost: 300 steps of 512 completions, each of up to 4,096 tokens.
# Status: never run at this size.
method: grpo

model:
  name: Qwen/Qwen3-8B

data:
  chat: {}                      # each question is a user's turn
  mix:
    maths:
      train: {dataset: openai/gsm8k, config: main, split: train, revision: e53f048856ff4f594e959d75785d2c2d37b678ee}
      val: {dataset: openai/gsm8k, config: main, split: test, revision: e53f048856ff4f594e959d75785d2c2d37b678ee}
      columns: {prompt: question, references: answer}
      rewards: [numeric_answer]
      share: 3
    puzzles:                    # a generator of reasoning-gym brings its own reward
      train: {reasoning_gym: chain_sum}
      val: 0.01
      share: 1

sampling: {max_new_tokens: 4096}

algorithm: {k: 8}

optimizer: {lr: 1.0e-6, schedule: constant, warmup_steps: 10}

train: {steps: 300, batch_size: 64, eval_every: 50}
