"""Gradient norms per tensor or per parameter group, from the sums that the verdict has taken already."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from surestep.kernels import reference
from surestep.runtime.constants import constant
from surestep.training.measurement import Measurement


class LocalNorms:
    def __init__(self, by_group: bool, modules: Sequence[nn.Module], optimizer: torch.optim.Optimizer) -> None:
        self._by_group, self._modules, self._optimizer = by_group, modules, optimizer

    @classmethod
    def create(
        cls, option: bool | str, modules: Sequence[nn.Module], optimizer: torch.optim.Optimizer
    ) -> "LocalNorms | None":
        if not isinstance(option, bool) and option != "group":
            raise ValueError(f'local_norm must be False, True or "group", not {option!r}.')
        return cls(option == "group", modules, optimizer) if option else None

    def __call__(self, measured: Measurement) -> tuple[Tensor, Tensor]:
        rows, groups = measured.rows(), [group["params"] for group in self._optimizer.param_groups]
        if self._by_group:
            rows = torch.stack([block.sum(0) for block in rows.split([len(group) for group in groups])])
            sizes = tuple(sum(param.numel() for param in group if param.requires_grad) for group in groups)
        else:
            params = [param for group in groups for param in group]
            position = {id(param): index for index, param in enumerate(params) if param.requires_grad}
            # Parameters that the model doesn't own come last.
            in_model_order = [*(param for module in self._modules for param in module.parameters()), *params]
            order = tuple(dict.fromkeys(position[id(param)] for param in in_model_order if id(param) in position))
            rows, sizes = rows[constant(order, rows.device, torch.int64)], tuple(params[i].numel() for i in order)
        return reference.norms(rows, measured.divisor), constant(sizes, rows.device, torch.int64).clone()
