"""How much better a sample did than its siblings."""

import torch
from torch import Tensor


def leave_one_out(returns: Tensor) -> Tensor:
    """[G groups, K samples]: each return less the mean of the others in its group.

    NaN marks a sample with no reward: it stays out of the baselines, and its advantage is 0.
    """
    scored = ~returns.isnan()
    count = scored.sum(1, keepdim=True)
    # Measured from the group's largest, so that equal returns give exactly 0 and not a rounding residue.
    largest = torch.where(scored, returns, -torch.inf).amax(1, keepdim=True)
    relative = torch.where(scored, returns - largest, 0)
    others = (relative.sum(1, keepdim=True) - relative) / (count - 1)
    return torch.where(scored & (count > 1), relative - others, 0)
