"""Importing this installs the pretended GPUs and loads rlk. The fork server does so once for all tests."""

import gc
import importlib

from tests.support.pretend_cuda import runtime

runtime.install()

from trainer import methods  # noqa: E402

for name in methods.built_in():
    methods.method_named(name)
# rlk and transformers import these only when they need them, which would be once in every fork.
for module in (
    *("trainer.engine.session", "trainer.testing.running", "trainer.text.kernels.fused"),
    *("nltk", "peft", "torch.distributed.fsdp"),
):
    importlib.import_module(module)
gc.freeze()
