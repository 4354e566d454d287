"""The run directory: what it holds, who may write it, and how two runs compare."""
