method: ilql
model: {name: models/t5, lora: {r: 2}}
data: {train: ilql-pairs.jsonl, val: val.txt}
rewards: [{type: python, function: "rewards.py:early_letters"}]
sampling: {max_new_tokens: 6}
evaluation: {beta: 200}
algorithm: {q_heads: 1, target_rate: 0.5, target_every: 3}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
