method: nlpo
model: {name: models/gpt2}
data: {train: prompts.txt, val: val.txt}
rewards: [{type: python, function: "rewards.py:early_letters"}]
metrics: [kl, {type: perplexity, of: completions}]
sampling: {max_new_tokens: 6, min_new_tokens: 2, temperature: 0.9}
algorithm: {epochs: 2, minibatches: 1, kl_target: 0.02, mask: {top_p: 0.7, min_tokens: 2, refresh_every: 3}}
optimizer: {lr: 3e-3, warmup_steps: 1}
train: {steps: 6, batch_size: 2, eval_every: 2, precision: fp32, threads: 1}
