# SFT: show distilgpt2 how favourable film reviews go on; also a first stage for the RL templates
method: sft
seed: 0

model:
  name: distilbert/distilgpt2   # a hub id, a folder, or run:RUN; causal or encoder-decoder

data:                           # paths are relative to this file
  train: praise/train.jsonl     # rows of `prompt` and `completion` (or `references`), of `messages`, or of `text`
  val: praise/val.jsonl

metrics:                        # reported beside the loss; see docs/reference/rewards.md for more
  - perplexity
  - name: positive
    type: classifier
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE

sampling:                       # for evaluation, and the defaults of the export
  max_new_tokens: 32

optimizer:
  lr: 1.0e-4
  schedule: linear

train:
  epochs: 2                     # or steps
  batch_size: 12                # examples in a step, over all processes
  eval_every: 10
