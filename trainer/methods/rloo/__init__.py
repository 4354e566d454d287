"""REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024), and the GRPO family as its settings."""

METHODS = {"rloo": ("settings:RlooJob", "method:Rloo")}
