"""Which errors of a collective call restart the group, and that each keeps its text.

There is no NCCL without a GPU, so its errors are written here in the form that torch gives them.
"""

import pytest
import torch
import torch.distributed as dist

from trainer.__main__ import report
from trainer.engine.distributed.ranks import PeerLostError, detecting_lost_peers
from trainer.engine.micro_batch import MicroBatchTooLargeError
from trainer.runs.control.attempt import Attempt
from trainer.runs.directory import RunDirectory


def from_nccl(kind, cause):
    return dist.DistBackendError(
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, NCCL version 2.29.7\n"
        f"{kind}: {'An explanation. ' * 30}\nLast error:\n{cause}\nException raised from\nframe #0"
    )


def reported(error, folder):
    attempt = Attempt(RunDirectory(folder), "a")
    attempt.folder.mkdir(parents=True)
    with pytest.raises((RuntimeError, PeerLostError)) as raised, detecting_lost_peers():
        raise error
    report(raised.value, "", attempt, 3)
    return attempt.first_failure(), attempt.first_loss()


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (
            from_nccl("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'"),
            "Cuda failure 2 'out of memory'",
        ),
        (from_nccl("ncclInvalidUsage", "Duplicate GPU detected"), "Duplicate GPU detected"),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error"), "uncorrectable ECC error"),
        (RuntimeError("CUDA error: misaligned address, in NCCL's stream"), "misaligned address"),
        (RuntimeError("Tensors must be contiguous"), "Tensors must be contiguous"),
    ],
)
def test_a_ranks_own_error_in_a_collective_call_fails_the_run_with_its_text(tmp_path, error, text):
    failure, loss = reported(error, tmp_path)
    assert loss is None and text in failure.message and "\n" not in failure.message


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (from_nccl("ncclRemoteError", "Connection reset by peer"), "Connection reset by peer"),
        (from_nccl("ncclInternalError", "no socket interface found"), "no socket interface found"),
        (dist.DistNetworkError("failed to recv, got 0 bytes"), "got 0 bytes"),
        (RuntimeError("Socket Timeout"), "Socket Timeout"),
    ],
)
def test_an_error_of_the_network_restarts_the_group_and_keeps_its_text(tmp_path, error, text):
    failure, loss = reported(error, tmp_path)
    assert failure is None and loss.message.endswith(text)


def test_a_step_that_is_to_be_repeated_is_not_told_as_a_lost_peer(tmp_path):
    assert reported(MicroBatchTooLargeError("step 3 ran out of memory"), tmp_path) == (None, None)
    assert str(Attempt(RunDirectory(tmp_path), "a").first_crash()) == "rank 3: step 3 ran out of memory"
