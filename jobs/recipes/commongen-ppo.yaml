# Supervised training and then PPO on CommonGen, with the settings of RL4LMs, for one GPU
# Aim: ROUGE-L 0.450 on the hidden test set, from 0.438 after supervised training (RL4LMs, table 12).
# Cost: that of commongen-sft, and then 100 steps of 1,280 tokens with T5-base.
# Status: never run at this size.
method: ppo
first: commongen-sft            # names the model; without this stage, add the reward repetition_penalty

data:                           # `rlk data` downloads these
  train: commongen/train.jsonl
  val: commongen/val.jsonl
  max_prompt_tokens: 20
  truncation_side: right

rewards: [meteor]

metrics: [kl, rougeL, bleu, cider, diversity]

sampling: {max_new_tokens: 20, min_new_tokens: 5, top_k: 50}
evaluation: {beams: 5}

algorithm:
  kl_coef: 0.01
  kl_target: 1.0
  entropy_coef: 0.01
  value_head_lr: 1.0e-3         # the head starts at 0, and T5's last hidden states are small
  epochs: 5
  minibatches: 20

optimizer:
  lr: 2.0e-6

train:
  steps: 100
  batch_size: 64                # up to about 1,280 tokens
  eval_every: 10
