# GRPO on GSM8K with all of a 7B model, sharded over 8 GPUs of 80 GB. Not yet run at this size.
# Each rank loads the model into CPU memory before it is sharded, so the node needs about 240 GiB there.
# A checkpoint takes 85 GiB, and the volume must hold three.
extends: gsm8k-grpo.yaml
model: {name: Qwen/Qwen2.5-7B-Instruct}
train: {sharding: fsdp, save_every_minutes: 30}
cluster:
  memory: 320Gi
  volume: {size: 400Gi}
  grace_seconds: 600
