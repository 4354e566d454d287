import pytest
import torch

from tests.support.running import load, prepared
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.session import AutoSettings
from trainer.launch.prepare import Launch
from trainer.runs.lock import Lock


@pytest.mark.parametrize(("ranks_before", "kept"), [(1, 4), (8, None)])
def test_another_number_of_ranks_frees_the_memory_pins_of_later_stages_too(project, ranks_before, kept):
    job, ranks = load("rloo.yaml", "first=sft.yaml"), Ranks(torch.device("cpu"))
    lock = Lock.read(prepared(Launch(job), "run").run.lock)
    lock.ranks = ranks_before
    for prefix in ("first.", ""):
        lock.settle(f"{prefix}train.micro_batch_size", 4)
    for stage, prefix, results in zip(job.stages(), ("first.", ""), lock.stages, strict=True):
        assert AutoSettings(stage, lock, ranks, prefix, results).pinned.get("train.micro_batch_size") == kept
