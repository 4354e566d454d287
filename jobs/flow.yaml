# Flow matching: train a small transformer to draw digits, or the classes of your own images
method: flow
seed: 0

model:
  size: 8                       # images are scaled and cut to this square
  channels: 1                   # 3 for colour
  patch: 2
  width: 64
  layers: 3
  heads: 4

data:
  train: null                   # a folder with a subfolder of images for each class; null is scikit-learn's digits
  val: null

optimizer:
  lr: 2.0e-3
  schedule: linear

train:
  steps: 2000
  batch_size: 128               # images in a step, over all processes
  precision: fp32
  eval_every: 500
