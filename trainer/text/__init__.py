"""What the language-model methods share. docs/internals/architecture.md follows one step through it.

    rows -> Rollout (Generator, rewards) -> Trajectory -> Learner -> new weights

A comment such as `[S, T]` gives a tensor's shape: G groups (prompts), K completions in a group, S sequences,
B rows of a batch, T positions, N tokens laid end to end, H hidden size, D head size, V vocabulary.
"""
