method: sft
model: {name: models/gpt2}
data: {train: pairs.jsonl, val: pairs-val.jsonl}
metrics: [kl, perplexity, chrf, diversity, {type: python, function: "rewards.py:early_letters"}]
sampling: {max_new_tokens: 6}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
