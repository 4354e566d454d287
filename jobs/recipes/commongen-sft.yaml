# Supervised T5-base on CommonGen with the settings of RL4LMs, for one GPU. Not yet run at this size.
# Put the data in commongen/ beside a copy of this file, a concept set a line:
# {"prompt": "generate a sentence with: dog ball catch.", "references": ["A dog catches a ball.", "..."]}
method: sft

model:
  name: google-t5/t5-base

data:
  train: commongen/train.jsonl
  val: commongen/val.jsonl
  max_prompt_tokens: 20
  truncation_side: right

metrics: [meteor, rougeL, bleu, diversity]   # METEOR needs NLTK's WordNet

sampling:
  max_new_tokens: 20
  min_new_tokens: 5

evaluation:
  beams: 5

optimizer:
  lr: 1.0e-5
  schedule: cosine
  weight_decay: 0.01

train:
  epochs: 4
  batch_size: 8
  eval_every: 5000
