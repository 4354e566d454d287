extends: rloo.yaml
model: {name: models/llama, lora: {r: 4}, gradient_checkpointing: true}
algorithm: {variant: dapo, epochs: 2, minibatches: 2, overlong_tokens: 2}
