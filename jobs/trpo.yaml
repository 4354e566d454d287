# TRPO: natural-gradient steps within a trust region, on the film reviews
method: trpo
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
  gae_lambda: 1.0
  max_kl: 0.05                  # how far a step may move the policy, in nats a token
  cg_steps: 4                   # each costs about two gradients
  epochs: 3                     # the critic's passes over each step's completions
  minibatches: 4

optimizer:
  lr: 3.0e-4                    # the critic's; the policy's step is set by max_kl

train:
  steps: 12
  batch_size: 32                # prompts in a step, over all processes; each gets one completion
  eval_every: 4
