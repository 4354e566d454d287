# The same with a 7B model. Not yet run at this size.
# Every rank holds the whole model, so it trains adapters: the weights take 6 bytes each, about 43 GiB.
extends: gsm8k-grpo.yaml
model:
  name: Qwen/Qwen2.5-7B-Instruct
  lora: {r: 16, alpha: 32}
optimizer: {lr: 1.0e-5}
