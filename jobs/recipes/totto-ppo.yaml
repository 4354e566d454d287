# Supervised training and then PPO on ToTTo, with the settings of RL4LMs, for one GPU
# Aim: to match totto-nlpo, whose entry on ToTTo's leaderboard has BLEU 0.474 on the hidden test set.
# Cost: that of totto-sft, and then 100 steps of 2,560 tokens with T5-base.
# Status: never run at this size.
method: ppo
first: totto-sft                # names the model

data:                           # `rlk data` downloads these
  train: totto/train.jsonl
  val: totto/val.jsonl
  max_prompt_tokens: 512
  truncation_side: right

rewards: [meteor]

metrics: [kl, rougeL, bleu, diversity]

sampling: {max_new_tokens: 50, min_new_tokens: 10, top_k: 50}
evaluation: {beams: 5}

algorithm:
  kl_coef: 0.01
  kl_target: 0.2
  value_head_lr: 1.0e-3         # the head starts at 0, and T5's last hidden states are small
  epochs: 5
  minibatches: 40

optimizer:
  lr: 5.0e-7

train:
  steps: 100
  batch_size: 51                # up to about 2,560 tokens
  eval_every: 20
