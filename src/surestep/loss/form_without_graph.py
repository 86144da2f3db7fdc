"""The form of a loss that was computed without gradients, from the calls that made it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from surestep.loss.form import SUMMED, Form

_MEANS, _SUMS = (torch.mean, Tensor.mean), (torch.sum, Tensor.sum)


class Reductions(TorchFunctionMode):
    """While active, notes the cross-entropies, and the means and sums that give a scalar."""

    def __init__(self) -> None:
        super().__init__()
        self._entropies: list[tuple[Tensor, tuple[Tensor, int]]] = []
        self._others: list[tuple[Tensor, bool, int]] = []  # The result, whether it is a sum, and of how many elements.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        reduction = "mean" if func in _MEANS else "sum" if func in _SUMS else kwargs.get("reduction")
        if reduction in ("mean", "sum") and args and isinstance(result, Tensor) and not result.dim():
            if (
                func in (functional.cross_entropy, functional.nll_loss)
                and reduction == "mean"
                and not args[1].is_floating_point()
            ):
                kept, weight = args[1] != kwargs.get("ignore_index", -100), kwargs.get("weight")
                count = kept.sum() if weight is None else weight[args[1][kept].long()].sum()
                self._entropies.append((result, (count, kept.numel())))
            elif result.is_floating_point():
                self._others.append((result, reduction == "sum", args[0].numel()))
        return result

    def form_of(self, loss: Tensor) -> Form:
        for result, counted in self._entropies:
            if result is loss:
                return Form(entropies=[counted])
        for result, is_sum, size in self._others:
            if result is loss:
                return Form(problem=SUMMED) if is_sum else Form(means=[size])
        # What went into the loss is unknown, so all of it may have.
        means = [size for _, is_sum, size in self._others if not is_sum]
        return Form([counted for _, counted in self._entropies], means)
