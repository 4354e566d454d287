# PPO for answers about the stories of NarrativeQA, with the settings of RL4LMs, for one GPU
# Aim: a best ROUGE-L of 0.122 on the test set, from 0.117 (RL4LMs, table 28).
# Cost: 100 steps of 2,560 tokens with T5-base, and evaluations of 3,500 questions.
# Status: never run at this size.
method: ppo

model:
  name: google-t5/t5-base

data:                           # `rlk data` downloads these
  train: narrativeqa/train.jsonl
  val: narrativeqa/val.jsonl
  test: narrativeqa/test.jsonl
  max_prompt_tokens: 512
  truncation_side: right

rewards: [rougeL]               # against the better of two answers

metrics: [kl, rouge1, meteor, bleu, diversity]   # METEOR needs NLTK's WordNet

sampling: {max_new_tokens: 50, top_k: 50}
evaluation: {beams: 4}

algorithm:
  kl_coef: 0.001
  kl_target: 1.0
  value_head_lr: 1.0e-3         # the head starts at 0, and T5's last hidden states are small
  epochs: 5
  minibatches: 40

optimizer:
  lr: 2.0e-6

train:
  steps: 100
  batch_size: 51                # up to about 2,560 tokens
  eval_every: 10
