# GRPO with all of Qwen3-32B, thinking for up to 16,384 tokens, on 32 GPUs of 80 GB
# Aim: a starting point for a large dense model. GSM8K is easy for it, so set `data` to harder problems. The settings are untuned.
# Cost: 200 steps of 1,024 completions. A checkpoint takes 366 GiB.
# Status: never run at this size.
extends: gsm8k-grpo
model: {name: Qwen/Qwen3-32B}
sampling: {max_new_tokens: 16384}
evaluation: {temperature: 0.6}  # a model that thinks repeats itself if it decodes greedily
train: {steps: 200, batch_size: 128, save_every_minutes: 60}
