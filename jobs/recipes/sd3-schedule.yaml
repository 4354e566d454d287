# A learned schedule for Stable Diffusion 3 Medium, with the settings of TPDM's authors, for 8 GPUs
# Aim: the quality of the pipeline's own 28 steps in about half as many (Ye et al., 2025).
# Cost: 1,000 steps of 64 images of 1024 x 1024 pixels.
# Status: never run at this size.
# The model is gated: accept its terms, and give the job an HF_TOKEN.
method: diffusion

model:
  name: stabilityai/stable-diffusion-3-medium-diffusers

data:                           # `rlk data` downloads these; the choice of captions is ours
  train: coco_captions/train.jsonl
  val: coco_captions/val.jsonl

rewards:
  - {type: image_reward}

metrics:                        # a judge that training never sees
  - {type: clip, name: pickscore, model: yuvalkirstain/PickScore_v1}

evaluation:
  fixed: {steps: 28, shift: 3}  # the pipeline's own schedule, to compare with

sampling:
  guidance: 7.0                 # 3.5 for Stable Diffusion 3.5
  height: 1024
  width: 1024

algorithm:
  init_alpha: 2.5
  init_beta: 1.0
  max_inference_steps: 28
  min_sigma: 0.01
  gamma: 0.97
  quality_shift: 3.1            # makes nearly every score positive; PickScore as the reward needs -16
  kl_coef: 0.0
  k: 2
  epochs: 4
  clip: 0.2

optimizer: {lr: 1.0e-6, schedule: constant, betas: [0.9, 0.99], eps: 1.0e-5, max_grad_norm: 1.0}

train:
  steps: 1000                   # our choice
  batch_size: 32                # with k = 2, that is 8 images on each GPU
  sharding: none                # fsdp spreads the transformer's weights over the GPUs
  eval_every: 50
  save_every: 100
