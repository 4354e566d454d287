# Vision: SmolVLM is asked for any colour, and learns by GRPO to name that of the shape in its image
method: grpo
seed: 0

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  trainable_layers: 4
  processor:                    # 16 tokens for an image; by default this model takes 1,088
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

data:                           # paths are relative to this file
  train: shapes/train.jsonl     # each row has a `prompt`, and the path of its `image`
  val: shapes/val.jsonl
  image_folder: shapes/images

rewards:
  - {type: python, function: shapes/rewards.py:right_colour}

sampling:
  max_new_tokens: 3

evaluation:
  samples: 8

algorithm:
  k: 8
  kl_coef: 0

optimizer:
  lr: 1.0e-4

train:
  steps: 24
  batch_size: 4                 # prompts in a step, over all processes
