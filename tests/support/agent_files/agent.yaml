method: grpo
model: {name: models/random}
data: {train: letters.txt, chat: {template: chat.jinja}}
agent: clients.py:completions
rewards: [{type: python, function: "dice.py:letters"}]
sampling: {max_new_tokens: 80, max_turns: 4}
algorithm: {k: 3}
optimizer: {lr: 1e-3}
train: {steps: 2, batch_size: 2, precision: fp32, threads: 1}
