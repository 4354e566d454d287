# A2C: one actor-critic update for each batch, on the film reviews
method: a2c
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
  kl_coef: 0.05                 # the price of a nat of distance from the starting model
  gamma: 1.0
  critic: shared                # a value head on the policy; `separate` trains a second copy of the model
  value_head_lr: 7.0e-4         # at the policy's rate, so short a run would teach it only the mean return
  normalize_advantages: true

optimizer:
  lr: 2.0e-5
  schedule: linear
  warmup_steps: 4               # RMSprop's first steps are ten times its rate
  max_grad_norm: null           # clipped along with the value head's, the policy's gradient falls below eps

train:
  steps: 40
  batch_size: 32                # prompts in a step, over all processes; each gets one completion
  eval_every: 10
