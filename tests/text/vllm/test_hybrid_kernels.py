"""Under `train.deterministic`, no timing chooses among the configurations of a hybrid's kernels."""

import pytest

from trainer.text.kernels.autotuning import stop_autotuning


def test_an_autotuned_kernel_takes_the_first_configuration_that_fits(monkeypatch):
    triton = pytest.importorskip("triton")
    tuner, launched = triton.runtime.autotuner.Autotuner, []
    for name in ("do_bench", "check_disk_cache"):  # so that they are put back
        monkeypatch.setattr(tuner, name, vars(tuner)[name])

    class Kernel:
        arg_names, fn = ("size", "block"), staticmethod(lambda: None)

        def run(self, size, block, **_):
            if block > 64:
                raise triton.runtime.errors.OutOfResources(block, 64, "shared memory")
            launched.append(block)

    configs = [triton.Config({"block": each}) for each in (128, 64, 32)]
    stop_autotuning()
    triton.autotune(configs, ["size"], cache_results=True)(Kernel()).run(5)
    assert launched == [64, 32, 64]
