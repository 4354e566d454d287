"""What the language-model methods share: prompts, sampling, scoring and rewards.

A comment such as `[G, T]` gives a tensor's shape: G groups (prompts), K siblings in a group, S sequences,
R rows of a padded batch, T positions, N completion tokens laid end to end, H hidden size, V vocabulary.
"""
