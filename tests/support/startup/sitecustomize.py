"""Python runs this at the start of every process that a test starts; see tests/conftest.py.

Importing torch and transformers makes a million objects that live to the end. Looking for garbage among them,
again and again while they are made and then at the exit, is a quarter of a short process's time.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(200_000)
atexit.register(gc.freeze)

# The ranks that `pretend_cuda.rlk` starts get their GPUs here.
if "PRETEND_CUDA_LOG" in os.environ and "trainer" in sys.orig_argv and "RANK" in os.environ:
    from tests.support.pretend_cuda import log, runtime

    runtime.install()
    atexit.register(log.write_counts)
