# PPO for translation from English to German on WMT16, with the settings of RL4LMs, for one GPU
# Aim: TER 0.534 and BLEU 0.350 on the test set, from 0.543 and 0.348 (RL4LMs, table 30).
# Cost: 50 steps of 5,120 tokens with T5-base, and evaluations of 2,000 sentences.
# Status: never run at this size.
method: ppo

model:
  name: google-t5/t5-base

data:                           # `rlk data` downloads these
  train: wmt16/train.jsonl
  val: wmt16/val.jsonl
  test: wmt16/test.jsonl
  max_prompt_tokens: 128
  truncation_side: right

rewards: [ter]                  # as a reward, it is 1 - TER

metrics: [kl, ter, bleu, chrf, rougeL]

sampling: {max_new_tokens: 128, top_k: 10}
evaluation: {beams: 4}

algorithm:
  kl_coef: 0.001
  kl_target: 0.2
  value_head_lr: 1.0e-3         # the head starts at 0, and T5's last hidden states are small
  epochs: 5
  minibatches: 40

optimizer:
  lr: 1.0e-6

train:
  steps: 50
  batch_size: 40                # up to about 5,120 tokens
  eval_every: 10
