"""REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024)."""

METHODS = {"rloo": ("settings:RlooJob", "method:Rloo")}
