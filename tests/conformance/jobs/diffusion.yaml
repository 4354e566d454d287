method: diffusion
model: {name: models/flow}
data: {train: image-prompts.txt, val: image-prompts.txt}
rewards: [{type: closeness, steps: 8, tolerance: 0.01}]
evaluation: {strips: 0}
algorithm: {init_alpha: 0, init_beta: 0.5, channels: 8, k: 3, epochs: 2, minibatches: 2}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
