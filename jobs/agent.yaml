# An agent: a program for OpenAI's client offers SmolLM2 a calculator, and GRPO teaches the model to use it
method: grpo
seed: 0
requirements: [openai]

first:                          # this model has never seen a tool call, so a few chats show it the syntax
  method: sft
  model: {trainable_layers: 8}
  data:
    train: products/transcripts.jsonl
    chat: {template: products/chat.jinja}
  tools: [products/calculator.py:multiply]
  optimizer: {lr: 3.0e-4}
  train: {steps: 16, batch_size: 8}

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  trainable_layers: 8

data:                           # paths are relative to this file
  train: products/train.jsonl   # the agent gets each row as it is
  val: products/val.jsonl
  max_prompt_tokens: 64         # the longest request that starts a chat, by which memory is planned

agent: products/agent.py:run    # it returns the reward

sampling:
  max_new_tokens: 48            # for all replies and results of a chat together
  max_turns: 2

algorithm:
  k: 8
  kl_coef: 0

optimizer:
  lr: 1.0e-4

train:
  steps: 14
  batch_size: 2                 # rows in a step, over all processes
