method: ilql
model: {name: models/gpt2}
data: {train: ilql-dialogues.jsonl, val: val.txt, max_length: 10}
rewards: [{type: python, function: "rewards.py:early_letters"}]
sampling: {max_new_tokens: 6}
evaluation: {beta: [0, 200], top_k: 10}
algorithm: {awac_beta: 0.5, target_rate: 0.5, target_every: 3}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
