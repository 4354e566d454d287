method: sft
model: {name: models/bart}
data: {train: pairs.jsonl, val: pairs-val.jsonl, max_prompt_tokens: 3}
metrics: [chrf]
sampling: {max_new_tokens: 6}
evaluation: {beams: 2}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 3, precision: fp32, threads: 1}
