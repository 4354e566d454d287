# GRPO on GSM8K with a 1.5B chat model, for 8 GPUs of 80 GB. Not yet run at this size; the settings are untuned.
# Put the data in gsm8k/ beside a copy of this file, as JSON Lines with `prompt` and `answer`.
# Write each prompt as [{"role": "user", "content": QUESTION}], so that it goes through the chat template.
method: rloo

model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  gradient_checkpointing: true

data:
  train: gsm8k/train.jsonl
  val: gsm8k/val.jsonl
  columns: {references: answer}

rewards: [numeric_answer]

sampling: {max_new_tokens: 512}
evaluation: {temperature: 0}

algorithm: {variant: grpo, k: 8}

optimizer: {lr: 1.0e-6, schedule: constant, warmup_steps: 10}

train: {steps: 300, batch_size: 64, eval_every: 50}
