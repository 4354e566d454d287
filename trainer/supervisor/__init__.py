"""The supervisor starts torchrun, passes on stop requests, restarts a lost group, and picks the exit code."""
