"""The form of a loss that was computed without gradients, from the calls that made it."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from surestep._torch.nodes import as_constant
from surestep.loss.form import NONLINEAR, Constant, Divisors, Form, is_zero
from surestep.runtime.trees import tensors_in

_LINEAR = {
    "add",
    "sub",
    "rsub",
    "neg",
    "to",
    "float",
    "double",
    "clone",
    "detach",
    "reshape",
    "view",
    "squeeze",
    "stack",
}
_FROM_OUTSIDE = (torch.tensor, torch.as_tensor, torch.asarray, torch.zeros, torch.empty, torch.rand, torch.randn)
_SUMS = ("sum", "nansum")
_NONLINEAR = ("norm", "vector_norm", "std", "var", "nanmean")


class _Source(NamedTuple):
    """A reduction, and what has been done to its result since."""

    kind: str  # "entropy", "mean", "sum", "summed loss" or "curved"
    shape: Sequence[int]
    counted: tuple[Tensor, int] | None = None
    factors: tuple[Constant, ...] = ()
    divisors: Divisors = ()


class Reductions(TorchFunctionMode):
    """While active, follows each scalar back to its reductions. Those over `weight_shapes` are penalties."""

    def __init__(self, weight_shapes: Collection[Sequence[int]]) -> None:
        super().__init__()
        self._weight_shapes = weight_shapes
        self._of_weights = WeakIdKeyDictionary()  # Tensors that were made from weights and constants alone.
        self._sources: dict[int, tuple[Tensor, list[_Source]]] = {}

    def _is_of_weights(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._of_weights

    def _of(self, value: Any) -> list[_Source]:
        return [source for tensor in tensors_in(value) for source in self._sources.get(id(tensor), (None, ()))[1]]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if (
            isinstance(result, Tensor)
            and func not in _FROM_OUTSIDE
            and all(map(self._is_of_weights, tensors_in((args, kwargs))))
        ):
            self._of_weights[result] = True
            return result
        if isinstance(result, Tensor) and result.is_floating_point() and args:
            name = getattr(func, "__name__", "").strip("_").removeprefix("linalg_")
            if not result.dim() or name == "stack":
                found = self._derived(name, args) if self._of(args[:2]) else self._reduced(func, name, args, kwargs)
                if found:
                    self._sources[id(result)] = result, found
        return result

    def _reduced(self, func: Any, name: str, args: Any, kwargs: Any) -> list[_Source]:
        """Return the reduction that this call performs, if it is one."""
        shape = getattr(args[0], "shape", ())
        reduction = kwargs.get("reduction")
        if (
            func in (functional.cross_entropy, functional.nll_loss)
            and reduction == "mean"
            and not args[1].is_floating_point()
        ):
            kept = args[1] != kwargs.get("ignore_index", -100)
            weight = kwargs.get("weight")
            count = kept.sum() if weight is None else (weight[args[1].long() * kept] * kept).sum()
            return [_Source("entropy", shape, (count, kept.numel()))]
        if reduction == "sum" or (
            reduction and func in (functional.mse_loss, functional.l1_loss) and kwargs.get("weight") is not None
        ):
            return [_Source("summed loss", shape)]
        if reduction is None and (not shape or shape in self._weight_shapes):
            return []
        kind = (
            "mean"
            if name == "mean" or reduction
            else "sum"
            if name in _SUMS
            else "curved"
            if name in _NONLINEAR
            else None
        )
        return [] if kind is None else [_Source(kind, shape)]

    def _derived(self, name: str, args: Any) -> list[_Source]:
        """Return the reductions behind the result of arithmetic on scalars."""
        first = self._of(args[0])
        second = self._of(args[1:2])
        if name in _LINEAR or name in ("radd", "iadd", "sum", "mean"):
            return first + second
        if name in ("mul", "rmul", "imul") and not (first and second):
            factor = as_constant(args[1] if first else args[0])
            return [each._replace(factors=(*each.factors, factor)) for each in first + second if not is_zero(factor)]
        if name in ("div", "truediv", "idiv") and not second:
            return [each._replace(divisors=(*each.divisors, as_constant(args[1]))) for each in first]
        return [each._replace(kind="curved") for each in first + second]

    def fill(self, form: Form, loss: Tensor) -> None:
        """Fill `form` with the reductions that were seen behind `loss`."""
        for source in self._of(loss):
            divisors = functools.reduce(form.with_factor, source.factors, source.divisors)
            if source.counted is not None and source.kind == "entropy":
                form.cross_entropies.append(source.counted)
            elif source.kind == "mean":
                form.means.append(math.prod(source.shape))
            elif source.kind != "curved":
                form.add_sum(source.shape, divisors, is_loss=source.kind != "sum")
            elif form.has_rows(source.shape):
                form.problem = NONLINEAR
