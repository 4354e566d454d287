# Grammar correction, supervised: teach an encoder to label each word with the edit that it needs
method: gec-sft
seed: 0

model:
  name: distilbert/distilroberta-base   # for real work, FacebookAI/roberta-base
  max_word_labels: 150          # the commonest appends and replacements of the training data
  freeze_embeddings: true

data:                           # each item is an M2 or JSONL file, a folder, {source, references}, or {clean}
  train:
    - {clean: sentences/train.txt, copies: 8}   # correct sentences, which rules give errors
  val:
    - {clean: sentences/val.txt, copies: 5}

evaluation:
  rounds: 3

algorithm:
  head_lr: 1.0e-3

optimizer:
  lr: 1.0e-4                    # the encoder's
  schedule: linear

train:
  epochs: 2
  batch_size: 16                # sentences in a step, over all processes
