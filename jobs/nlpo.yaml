# NLPO: PPO over the plausible tokens only, on the same film reviews
method: nlpo
seed: 0

model:
  name: distilbert/distilgpt2   # a hub id, a folder, or run:RUN; T5 and BART work too

data:                           # paths are relative to this file
  train: reviews/train.txt      # one prompt a line; .jsonl, .json, .csv and .tsv have a `prompt` column
  val: reviews/val.txt

rewards:                        # summed by weight; a function of yours is {type: python, function: rewards.py:name}
  - type: classifier
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE

metrics:                        # at each evaluation: distance from the starting model, and fluency as it judges it
  - kl
  - {type: perplexity, of: completions}

sampling:
  max_new_tokens: 24
  min_new_tokens: 24            # a base model rarely stops by itself, so every completion gets the same length

algorithm:
  kl_coef: 0.03                 # the price of a nat of distance from the starting model
  gamma: 0.99
  gae_lambda: 0.95
  critic: shared                # a value head on the policy; `separate` trains a second copy of the model
  value_head_lr: 1.0e-3         # at the policy's rate, so short a run would teach it only the mean return
  epochs: 2                     # passes over each step's completions
  minibatches: 2                # updates in a pass
  mask:
    top_p: 0.9                  # the share of the mask model's probability that may be drawn from
    refresh_every: 5            # steps between copies of the policy into the mask model

optimizer:
  lr: 6.0e-5
  schedule: linear

train:
  steps: 30
  batch_size: 32                # prompts in a step, over all processes; each gets one completion
  eval_every: 10
