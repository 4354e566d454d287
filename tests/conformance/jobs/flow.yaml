method: flow
model: {size: 4, channels: 3, width: 16, layers: 1, heads: 2}
data: {train: pictures, val: pictures}
algorithm: {label_dropout: 0.3}
sampling: {steps: 2}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
