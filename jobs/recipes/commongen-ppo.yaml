# Supervised training, then PPO, on CommonGen with the settings of RL4LMs, for one GPU. Not yet run at this size.
method: ppo
first: commongen-sft.yaml       # names the model and describes the data; without it, the policy echoes its prompt

data:
  train: commongen/train.jsonl
  val: commongen/val.jsonl
  max_prompt_tokens: 20
  truncation_side: right

rewards: [meteor]

metrics: [kl, rougeL, bleu, diversity]

sampling:
  max_new_tokens: 20
  min_new_tokens: 5

evaluation:
  beams: 5

algorithm:
  kl_coef: 0.001
  kl_target: 2.0
  entropy_coef: 0.01
  epochs: 5
  minibatches: 40               # of up to about 64 tokens

optimizer:
  lr: 2.0e-6

train:
  steps: 200
  batch_size: 128               # up to 2,560 tokens
  eval_every: 10
