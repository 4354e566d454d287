"""A pod's command: `python -m trainer.supervisor`."""

import os
import sys

from trainer.supervisor.signals import Signals

# Time to write the result and leave, before the kubelet kills the pod.
_MARGIN_SECONDS = 5

signals = Signals(float(os.environ["RLK_POD_GRACE_SECONDS"]) - _MARGIN_SECONDS)
# Listen before the slow imports: a first process drops the signals that it has no handler for.
with signals.listening():
    from trainer.supervisor.pod import supervise

    sys.exit(supervise(signals))
