"""Keep other libraries' Triton kernels from being chosen by a timing, on which their bits would depend."""

from collections.abc import Callable
from typing import Any


def stop_autotuning() -> None:
    """Have every autotuned kernel of this process take the first of its configurations that can run.

    Triton takes the first of the fastest, and gives an endless time to one that does not fit the GPU.
    """
    from triton.runtime.autotuner import Autotuner

    def takes_no_time(launch: Callable[[], Any], quantiles: tuple[float, ...]) -> list[float]:
        launch()
        return [0.0] * len(quantiles)

    def ignores_earlier_timings(self: Any, key: Any, configs: Any, choose: Callable[[], None]) -> bool:
        choose()
        return False

    Autotuner.do_bench, Autotuner.check_disk_cache = staticmethod(takes_no_time), ignores_earlier_timings
