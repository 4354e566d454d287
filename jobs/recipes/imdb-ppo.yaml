# PPO on IMDB with the settings of RL4LMs, for one GPU. Not yet run at this size.
# Put the data in imdb/ beside a copy of this file: one prompt a line, each the first half of a review's words.
# RL4LMs cuts the 25,000 training reviews 80/20 into train and val, and tests on 5,000 of the others.
method: ppo

model:
  name: lvwerra/gpt2-imdb

data:
  train: imdb/train.txt
  val: imdb/val.txt
  test: imdb/test.txt
  max_prompt_tokens: 64         # the last 64 are kept

rewards:
  - {type: classifier, model: lvwerra/distilbert-imdb, label: 1}

metrics:
  - kl
  - {type: perplexity, of: completions}   # not the paper's perplexity, which is of the reviews' second halves
  - diversity

sampling:
  max_new_tokens: 48
  min_new_tokens: 48

evaluation:
  top_k: 50

algorithm:
  kl_coef: 0.1
  kl_target: 0.1
  epochs: 5
  minibatches: 20               # of about 64 tokens

optimizer:
  lr: 1.0e-6

train:
  steps: 50
  batch_size: 27                # about 1,280 tokens
  eval_every: 10
