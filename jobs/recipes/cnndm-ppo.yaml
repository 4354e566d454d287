# PPO for summaries of CNN/DailyMail, with the settings of RL4LMs, for one GPU
# Aim: ROUGE-1 0.410 on the test set, from 0.372 (RL4LMs, table 17).
# Cost: 100 steps of 5,120 tokens with T5-base, and evaluations of 13,000 articles.
# Status: never run at this size.
method: ppo

model:
  name: google-t5/t5-base

data:                           # `rlk data` downloads these
  train: cnn_dailymail/train.jsonl
  val: cnn_dailymail/val.jsonl
  test: cnn_dailymail/test.jsonl
  max_prompt_tokens: 512
  truncation_side: right

rewards: [rouge1]

metrics: [kl, rouge2, rougeL, meteor, bleu, diversity]   # METEOR needs NLTK's WordNet

sampling: {max_new_tokens: 100, min_new_tokens: 50, top_k: 50}
evaluation: {temperature: 0.7, top_k: 32128}   # all of T5's tokens

algorithm:
  kl_coef: 0.001
  kl_target: 0.2
  value_head_lr: 1.0e-3         # the head starts at 0, and T5's last hidden states are small
  epochs: 5
  minibatches: 51

optimizer:
  lr: 2.0e-6

train:
  steps: 100
  batch_size: 51                # up to about 5,120 tokens
  eval_every: 10
