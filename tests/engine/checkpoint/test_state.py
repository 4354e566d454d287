import torch

from trainer.engine.checkpoint.state import load_state, write_share


class Window:
    """A part that clears its buffer before it copies into it."""

    def __init__(self, values):
        self.buffer = torch.tensor(values)

    def state_dict(self):
        return {"buffer": self.buffer}

    def load_state_dict(self, state):
        self.buffer.zero_().add_(state["buffer"])


def test_a_module_is_read_in_place_and_any_other_part_gets_new_tensors(tmp_path):
    saved = {"module": torch.nn.Linear(2, 2), "window": Window([1.0, 2.0])}
    write_share({name: dict(part.state_dict()) for name, part in saved.items()}, tmp_path)
    parts, given = {"module": torch.nn.Linear(2, 2), "window": Window([0.0, 0.0])}, {}
    parts["module"].register_load_state_dict_pre_hook(lambda module, state, *_: given.update(state))
    load_state(parts, tmp_path)
    assert given["weight"].data_ptr() == parts["module"].weight.data_ptr()
    assert torch.equal(parts["module"].weight, saved["module"].weight)
    assert parts["window"].buffer.tolist() == [1.0, 2.0]
