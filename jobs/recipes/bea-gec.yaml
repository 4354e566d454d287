# Search-guided REINFORCE for grammar correction on W&I+LOCNESS, after DRL-GEC, for one GPU
# Aim: M2 F0.5 0.612 on CoNLL-2014. DRL-GEC first trains on 2M synthetic sentences, so expect less here.
# Cost: that of bea-gec-sft, and then a million episodes, for which DRL-GEC's author allows 25 hours.
# Status: never run at this size.
method: gec
first: bea-gec-sft

model:
  name: FacebookAI/roberta-base

data:                           # `rlk data` downloads these; their licences rule out commercial use
  train: bea2019/train.m2       # W&I+LOCNESS
  val: bea2019/dev.m2
  test: conll2014/test.m2
  filter: {min_words: 5, max_words: 50, min_similarity: 0.8, solvable: true}

algorithm:
  gamma: 0.95
  actions: search
  search_keep: true             # without it, this search learns to delete the words that it should mend

optimizer: {lr: 1.0e-5, schedule: constant, max_grad_norm: null}

train: {steps: 5000, batch_size: 200, eval_every: 50}
