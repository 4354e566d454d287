method: ppo
model: {name: models/t5}
data: {train: prompts.txt, val: val.txt}
rewards: [{type: python, function: "rewards.py:early_letters"}]
sampling: {max_new_tokens: 6, min_new_tokens: 2, temperature: 0.9}
algorithm: {epochs: 2, minibatches: 1, kl_target: 0.02, value_clip: 0.1, early_stop_kl: 0.01}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
