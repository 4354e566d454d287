# A learned schedule for Stable Diffusion 3 Medium with the settings of TPDM's authors, for 8 GPUs.
# Not yet run at this size. The model is gated: accept its terms, and give the job an HF_TOKEN.
# Put the data in prompts/ beside a copy of this file, as JSON Lines with a `prompt` field.
method: diffusion

model:
  name: stabilityai/stable-diffusion-3-medium-diffusers

data:
  train: prompts/train.jsonl
  val: prompts/val.jsonl

rewards:
  # The authors reward ImageReward plus 3.1; docs/methods/diffusion.md shows how to plug that in.
  # PickScore needs no further package. It lies near 20, so the weight brings it to about 1.
  - {type: clip, model: yuvalkirstain/PickScore_v1, weight: 0.05}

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
