method: trajectory
model: {layers: 1, heads: 2, width: 16, dropout: 0}
data: {collect: {episodes: 2, controller: pendulum, noise: [1]}}
environment: {id: Pendulum-v1, episodes: 2, max_steps: 4}
algorithm: {window: 3, bins: 5, token_schedule: {warmup_epochs: 0.5, final_epochs: 2}}
planning: {horizon: 2, beam_width: 3}
optimizer: {lr: 3e-3}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
