"""rlk: reinforcement learning for transformers, from a laptop to a Kubernetes cluster."""

__version__ = "0.1.0"
