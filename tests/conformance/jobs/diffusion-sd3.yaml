# On three ranks the backbone is sharded, and the ranks need different numbers of passes through it.
method: diffusion
model: {name: models/sd3}
data: {train: image-prompts.txt, val: image-prompts.txt}
rewards: [{type: closeness, steps: 2, tolerance: 1}]
evaluation: {strips: 0}
algorithm: {init_alpha: -1, init_beta: 1, min_sigma: 0.05, max_inference_steps: 4, channels: 8, epochs: 1}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 3, precision: fp32, threads: 1, sharding: fsdp}
