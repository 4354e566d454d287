"""Degrees of parallelism that cannot work are refused, with the reason."""

import pytest

from tests.support.running import build, load
from trainer.errors import InputError
from trainer.text.config.parallel import parallel_obstacle
from trainer.text.memory.architecture import Architecture

DENSE = {"vocab_size": 8, "hidden_size": 80, "num_hidden_layers": 1, "num_attention_heads": 40}
DENSE |= {"num_key_value_heads": 8}
MIXTURE = DENSE | {"num_experts": 12}


@pytest.mark.parametrize(
    ("job", "config", "sizes", "reason"),
    [
        (["rloo"], DENSE, (20, 1, 40, 1), None),
        (["rloo"], DENSE, (16, 1, 16, 1), "the number of attention heads, 40; choose from auto, 1, 2, 4, 8"),
        (["rloo"], DENSE, (4, 1, 6, 1), "the number of ranks, 6; choose from auto, 1, 2"),
        (["rloo"], DENSE | {"linear_num_key_heads": 4}, (2, 1, 2, 1), "recurrent layers"),
        (["rloo"], DENSE | {"model_type": "bloom"}, (2, 1, 2, 1), "its attention cannot be replaced"),
        (["rloo", "sampling.share_prefix=false"], DENSE, (2, 1, 2, 1), "sampling.share_prefix"),
        (["trpo"], DENSE, (2, 1, 2, 1), "needs each pass on one rank"),
        (["rloo"], MIXTURE, (2, 4, 16, 8), None),
        (["rloo"], DENSE, (1, 2, 2, 2), "no mixture"),
        (["rloo"], MIXTURE, (1, 2, 2, 1), "train.sharding to be fsdp"),
        (["rloo"], MIXTURE, (1, 8, 8, 8), "the number of experts, 12; choose from auto, 1, 2, 4"),
        (["rloo"], MIXTURE, (1, 4, 4, 2), "the number of ranks that share a model, 2"),
        (["rloo", "train.exact=true"], MIXTURE, (1, 2, 2, 2), "train.exact"),
        (["rloo", "model.lora.r=2"], MIXTURE, (1, 2, 2, 2), "LoRA cannot adapt"),
        (["rloo", "model.lora.target_modules=[up_proj]"], MIXTURE, (1, 2, 2, 2), "LoRA cannot adapt"),
        (["rloo", "model.lora.target_modules=[q_proj]"], MIXTURE, (1, 2, 2, 2), None),
    ],
)
def test_each_obstacle_is_named(project, job, config, sizes, reason):
    found = parallel_obstacle(load(f"{job[0]}.yaml", *job[1:]), Architecture.of(config), *sizes)
    assert found is None if reason is None else reason in found


def test_a_run_refuses_a_degree_that_its_ranks_cannot_give(project):
    with pytest.raises(
        InputError, match=r"train\.context_parallel: 2 does not divide the number of ranks, 1"
    ):
        build("rloo.yaml", "train.context_parallel=2")
