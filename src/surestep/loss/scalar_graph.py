"""An autograd graph of a loss's scalars alone, which shows its form without gradients, and without their memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from surestep.loss.form import Form, form_of
from surestep.runtime.trees import map_tensors, tensors_in

_FROM_OUTSIDE = (torch.tensor, torch.as_tensor, torch.asarray, torch.zeros, torch.empty, torch.rand, torch.randn)
_COPYING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_MOST_STACKED = 16


class ScalarGraph(TorchFunctionMode):
    """While active, repeats each call that gives a scalar on twins that require gradients.

    Unlike the real graph, it also has the numbers that no gradient flows through, such as a mask's sum.
    """

    def __init__(self) -> None:
        super().__init__()
        self._of_weights = WeakIdKeyDictionary()  # Tensors that were made from weights and constants alone.
        self._twins = WeakIdKeyDictionary()

    def form_of(self, loss: Tensor, rows: int) -> Form:
        return form_of(self._twins.get(loss, loss), rows)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if type(result) is not Tensor or func in _FROM_OUTSIDE:
            return result
        inputs = list(tensors_in((args, kwargs)))
        others = [each for each in inputs if not (isinstance(each, nn.Parameter) or each in self._of_weights)]
        has_twin = any(each in self._twins for each in inputs)
        is_reduction = not result.dim() and result.dtype != torch.bool and any(each.dim() for each in others)
        meets_data = result.dim() and any(each.numel() > 1 and each not in self._twins for each in others)
        if not others:
            self._of_weights[result] = True
        elif is_reduction or (has_twin and result.numel() <= _MOST_STACKED and not meets_data):
            self._add_twin(result, func, args, kwargs)
        return result

    def _twin_of(self, tensor: Tensor, is_first: bool) -> Tensor:
        if tensor in self._twins:
            return self._twins[tensor].clone()  # The call may write to it.
        is_trained = is_first and tensor.dim() > 0 and tensor.is_floating_point()
        return tensor.detach().requires_grad_(is_trained) if tensor.dim() else tensor.detach().clone()

    def _add_twin(self, result: Tensor, func: Any, args: Any, kwargs: Any) -> None:
        first = next(tensors_in((args, kwargs)))
        with torch.enable_grad():
            twin_args, twin_kwargs = map_tensors(lambda each: self._twin_of(each, each is first), (args, kwargs))
            try:
                twin = twin_args[0] if func in _COPYING else func(*twin_args, **twin_kwargs)
            except RuntimeError:  # It takes no gradients.
                return
            if not (twin.requires_grad or twin.dim()):  # A count, which is no plain mean.
                twin = torch.ones(2, device=result.device, requires_grad=True).norm()
        self._twins[result] = twin
