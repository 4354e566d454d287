# Code: SmolLM2 learns by GRPO to write small Python functions that pass their tests, which run in a sandbox
method: grpo
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  trainable_layers: 8

data:                           # paths are relative to this file
  train: functions/train.jsonl
  val: functions/val.jsonl
  chat: {}                      # each prompt is a user's turn

rewards:
  - {type: code, tests: tests}  # 1 if the program passes all the assert statements in the column `tests`

sampling:
  max_new_tokens: 48
  stop: ["\n```\n"]             # the end of the program's block

algorithm:
  k: 8
  kl_coef: 0

optimizer:
  lr: 1.0e-4

train:
  steps: 8
  batch_size: 4                 # prompts in a step, over all processes
