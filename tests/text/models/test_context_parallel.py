"""What a rank takes of a packed row."""

from types import SimpleNamespace

import torch

from trainer.engine.distributed.context_parallel import ContextGroup
from trainer.text.models.parallel import own_inputs


def test_a_rank_gets_the_routes_of_its_own_tokens_and_padding_chooses_its_own_experts():
    mesh = SimpleNamespace(get_group=lambda name: None)
    third = ContextGroup(SimpleNamespace(rank=5, device_mesh=lambda **sizes: mesh), 3)
    row = torch.arange(7)[None]
    inputs = {"input_ids": row + 10, "position_ids": row, "routes": row[..., None, None], "attention": None}
    own = own_inputs(inputs, third)
    found = [own[name].flatten().tolist() for name in ("input_ids", "position_ids", "routes")]
    assert found == [[16, 0, 0], [6, 0, 0], [6, -1, -1]]
