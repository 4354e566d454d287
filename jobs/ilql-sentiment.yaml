# ILQL: steer distilgpt2 towards positive film reviews, from sentences scored 1 or 0
method: ilql
seed: 0

model:
  name: distilbert/distilgpt2   # a hub id, a folder, or run:RUN for another run's export
  lora: {r: 8}                  # train adapters only; null trains the weights themselves, at a far lower rate
  trainable_layers: 2           # in the top blocks only; null is all of them

data:                           # paths are relative to this file
  train: scored-reviews/train.jsonl
  val: reviews/val.txt

rewards:                        # these only judge evaluations; training reads its rewards from the data
  - type: classifier
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE

sampling:
  max_new_tokens: 16

evaluation:
  beta: [0, 4, 16]              # how far the advantage steers decoding; 0 only imitates the data
  top_k: 20

algorithm:
  head_width: 64                # the default, twice the hidden size, makes each Q head as large as this model
  cql_coef: 0.01
  target_rate: 0.5              # a short run needs targets that keep up
  target_every: 1

optimizer:
  lr: 1.0e-3
  eps: 1.0e-5                   # keeps Adam from magnifying the tiny gradients of tokens that are not in the batch

train:
  steps: 100
  batch_size: 16                # samples in a step, over all processes
