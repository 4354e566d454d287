# GRPO with all of the mixture Qwen3-30B-A3B, thinking for up to 32,768 tokens, on 16 GPUs of 80 GB
# Aim: a starting point for a mixture of experts. GSM8K is easy for it, so set `data` to harder problems. The settings are untuned.
# Cost: 200 steps of 512 completions. A checkpoint takes 341 GiB.
# Status: never run at this size.
extends: gsm8k-grpo
model: {name: Qwen/Qwen3-30B-A3B}
sampling: {max_new_tokens: 32768}
evaluation: {temperature: 0.6}  # a model that thinks repeats itself if it decodes greedily
train: {steps: 200, save_every_minutes: 60}
