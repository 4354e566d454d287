import pytest
import torch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file

from trainer.engine.checkpoint import state
from trainer.engine.checkpoint.state import Reader, Rows
from trainer.spec.inputs import hash_file


def test_safetensors_reads_the_file_and_its_hash_is_that_of_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_CHUNK_BYTES", 16)
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.randn(3, 5).bfloat16(),
        "transposed": torch.randn(4, 7).T,
        "scalar": torch.tensor(0.1, dtype=torch.float64),
        "empty": torch.zeros(0, 3),
        "zażółć": torch.arange(5, dtype=torch.int16),
    }
    file = tmp_path / "part.safetensors"
    assert state.write_tensors(tensors, file) == hash_file(file)
    torch.testing.assert_close(load_file(file), tensors, rtol=0, atol=0)
    stored = Reader([file])
    assert stored.shapes == {key: each.shape for key, each in tensors.items()}
    assert stored.dtypes == {key: each.dtype for key, each in tensors.items()}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 10), max_size=4, unique=True), st.integers(0, 11), st.integers(0, 11))
def test_any_rows_can_be_read_however_they_were_divided(tmp_path_factory, cuts, first, last):
    folder, whole, edges = tmp_path_factory.mktemp("rows"), torch.randn(11, 3), sorted([0, *cuts, 11])
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        state.write_tensors({"w": Rows(whole[start:end], start, 11)}, folder / str(start))
    stored, target = Reader(folder.iterdir()), torch.empty_like(whole[first:last])
    stored.read_into("w", target, first)
    assert stored.shapes == {"w": (11, 3)} and torch.equal(target, whole[first:last])


def test_rows_that_no_file_holds_are_an_error(tmp_path):
    state.write_tensors({"w": Rows(torch.ones(2), 0, 3)}, tmp_path / "first")
    with pytest.raises(KeyError, match="some rows of w are missing"):
        Reader([tmp_path / "first"]).read_into("w", torch.empty(3))
