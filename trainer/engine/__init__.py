"""The one training loop, with its ranks, randomness, optimiser and checkpoints. It knows no method."""
