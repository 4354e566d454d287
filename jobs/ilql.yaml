# ILQL: learn the shortest paths of a graph from scored random walks, with an untrained model
method: ilql
seed: 0

model:
  name: walks/model             # a configuration and a tokenizer
  weights: random

data:                           # paths are relative to this file
  train: walks/train.jsonl      # prompt, completion and reward; dialogues and chosen/rejected pairs also do
  val: walks/val.txt            # prompts to decode from

metrics:                        # for evaluation only; training reads its rewards from the data
  - {type: python, function: walks/walks.py:optimality}

sampling:
  max_new_tokens: 9

evaluation:
  beta: [0, 1, 100]             # how far the advantage steers decoding; 0 only imitates the data
  top_k: 10

algorithm:
  expectile: 0.8                # towards 1, a state is worth its best action in the data and not its average one
  target_rate: 0.1              # the target heads move this part of the way to the trained ones...
  target_every: 5               # ...once in so many steps

optimizer:
  lr: 4.0e-4
  schedule: linear

train:
  steps: 300
  batch_size: 100               # samples in a step, over all processes
  eval_every: 100
