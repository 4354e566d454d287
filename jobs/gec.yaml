# Grammar correction: a supervised edit tagger, then search-guided REINFORCE
method: gec
first: gec-sft                  # it takes the data that you name here; null starts from the bare encoder
seed: 0

model:
  name: distilbert/distilroberta-base   # for real work, FacebookAI/roberta-base
  max_word_labels: 150
  freeze_embeddings: true

data:                           # each item is an M2 or JSONL file, a folder, {source, references}, or {clean}
  train:
    - {clean: sentences/train.txt, copies: 8}   # correct sentences, which rules give errors
  val:
    - {clean: sentences/val.txt, copies: 5}

evaluation:
  rounds: 3

algorithm:
  actions: closest              # the policy chooses among the edits that help most; `sample` lets it try anything
  gamma: 0.95

optimizer:
  lr: 2.0e-5
  schedule: linear

train:
  steps: 60
  batch_size: 16                # episodes in a step, over all processes
  eval_every: 20                # the step with the best `gleu` is exported, and the start competes
