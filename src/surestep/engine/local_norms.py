"""Gradient norms per tensor or per parameter group, from the sums that the verdict has taken already."""

import torch
from torch import Tensor

from surestep.engine.state import TrainingState
from surestep.engine.statistics import Statistics
from surestep.kernels import reference
from surestep.runtime.constants import constant


def local_norms(training: TrainingState, statistics: Statistics) -> tuple[Tensor, Tensor]:
    """Return the norms, and the number of elements behind each."""
    rows = statistics.rows()
    groups = [group["params"] for optimizer in training.optimizers for group in optimizer.param_groups]
    if training.local_norm == "group":
        rows = torch.stack([block.sum(0) for block in rows.split([len(group) for group in groups])])
        sizes = tuple(sum(param.numel() for param in group if param.requires_grad) for group in groups)
    else:
        params = [param for group in groups for param in group]
        position = {id(param): index for index, param in enumerate(params) if param.requires_grad}
        # Parameters that the model doesn't own come last.
        in_model_order = [*(param for module in training.modules for param in module.parameters()), *params]
        order = tuple(dict.fromkeys(position[id(param)] for param in in_model_order if id(param) in position))
        rows = rows[constant(order, rows.device, torch.int64)]
        sizes = tuple(params[i].numel() for i in order)
    return reference.norms(rows, statistics.divisor), constant(sizes, rows.device, torch.int64).clone()
