method: rloo
model: {name: models/t5}
data: {train: prompts.txt, val: val.txt}
rewards: [{type: python, function: "rewards.py:early_letters"}]
sampling: {max_new_tokens: 6, temperature: 0.9}
algorithm: {k: 3, kl_coef: 0.05}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
