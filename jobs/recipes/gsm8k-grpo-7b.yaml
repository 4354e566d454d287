# GRPO on GSM8K with all of a 7B model, sharded over 8 GPUs of 80 GB
# Aim: a higher accuracy than the starting model's, which Qwen's report gives as 0.916. The settings are untuned.
# Cost: 300 steps of 512 completions. A checkpoint takes 85 GiB.
# Status: never run at this size.
extends: gsm8k-grpo
model: {name: Qwen/Qwen2.5-7B-Instruct}
train: {save_every_minutes: 30}
