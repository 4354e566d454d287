# GRPO on GSM8K with adapters on a 7B model. Not yet run at this size.
# Every rank holds the whole model, whose frozen weights take 6 bytes each, about 43 GiB.
extends: gsm8k-grpo.yaml
model:
  name: Qwen/Qwen2.5-7B-Instruct
  lora: {r: 16, alpha: 32}
optimizer: {lr: 1.0e-5}
