# RLOO for diffusion: learn each image's noise schedule, and draw digits in less than half the steps
method: diffusion
first: flow                     # makes the frozen backbone; for Stable Diffusion 3, set this to null and name model.name
seed: 0

data:                           # paths are relative to this file
  train: digits/prompts.txt     # one prompt a line: here, the names of the backbone's classes
  val: digits/prompts.txt       # the same classes, from noise that training never sees

rewards:                        # an image's quality; also classifier, clip, and python
  - type: closeness             # exp(-MSE / tolerance) against a many-step solution from the same noise
    steps: 64
    tolerance: 0.0123

evaluation:
  images_per_prompt: 50

algorithm:
  relative: false               # subtract the action from the noise level; the paper's factor never reaches 0
  init_alpha: 1.5               # logarithms: the policy starts as Beta(1 + e^1.5, 1 + e^4.5), which takes 21 steps
  init_beta: 4.5
  gamma: 0.9                    # lower buys fewer steps with quality
  kl_coef: 0.0
  channels: 32
  k: 4                          # schedules tried on each prompt and noise; the others are each one's baseline
  epochs: 1

optimizer:
  lr: 2.0e-3
  schedule: linear

train:
  steps: 300
  batch_size: 16                # prompts in a step, over all processes
  precision: fp32
  eval_every: 100
