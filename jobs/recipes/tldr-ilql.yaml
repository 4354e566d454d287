# ILQL for summaries of Reddit posts, from preferences, with the settings of trlx, for GPUs of 80 GB
# Aim: ROUGE-1 near 0.33, which trlx gives for its supervised GPT-J. It publishes no figure for ILQL.
# Cost: 5,000 steps of 8 summaries with a 3B model.
# Status: never run at this size.
method: ilql

model:
  name: pvduy/flant5-xl_openai_tldr_sft

data:                           # `rlk data` downloads these
  train: tldr/pairs.jsonl       # the chosen summary has the reward 1, and the rejected one -1
  val: tldr/val.jsonl
  max_prompt_tokens: 500
  truncation_side: left

metrics: [rouge1, rouge2, rougeL, diversity]   # trlx's reward model is in no format that transformers loads

sampling: {max_new_tokens: 50}
evaluation: {beta: [0, 1, 2, 3], top_k: 50}

algorithm:
  expectile: 0.6
  target_rate: 0.001            # with trlx's 0.0001, the targets would end as 61% their initial weights
  target_every: 1

optimizer: {lr: 1.0e-6, schedule: constant, weight_decay: 1.0e-6}

train: {steps: 5000, batch_size: 8, eval_every: 1000}
