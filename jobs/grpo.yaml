# GRPO: the film reviews of the `rloo` template, with group-relative advantages and a KL term in the loss
method: rloo
seed: 0

model:
  name: distilbert/distilgpt2   # a hub id, a folder, or run:RUN for another run's export

data:                           # paths are relative to this file
  train: reviews/train.txt
  val: reviews/val.txt

rewards:
  - type: classifier
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE

sampling:
  max_new_tokens: 24
  min_new_tokens: 24

algorithm:
  variant: grpo                 # or dr_grpo, dapo, rloo; it sets the defaults of the other keys
  k: 4
  kl_coef: 0.1
  minibatches: 2                # updates from each rollout; the second is off-policy, and clipped

optimizer:
  lr: 5.0e-5
  schedule: linear

train:
  steps: 24
  batch_size: 8                 # prompts in a step, over all processes
