method: gec
model: {name: models/bert, dropout: 0}
data: {train: corrections.jsonl, val: corrections.jsonl}
algorithm: {actions: search, baseline: true}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1, best: null}
