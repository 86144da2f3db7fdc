"""Modes that take randomness and batch statistics out of a forward, but leave the model in training mode."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from surestep._torch.dispatch import DispatchMode
from surestep._torch.tensors import is_dtensor
from surestep.runtime.trees import tensors_in

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class NoBatchStatistics(TorchFunctionMode):
    """Also turns off the dropout that fused kernels draw themselves."""

    def _backward(self, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
        """A mode is off inside a call that it handles, where checkpoints repeat forward. Edges are not handled."""
        roots = list(tensors_in(tensors))
        given = list(grad_tensors) if isinstance(grad_tensors, tuple | list) else [grad_tensors] * len(roots)
        seeds = [torch.ones_like(root) if seed is None else seed for root, seed in zip(roots, given, strict=True)]
        edges = list(map(torch.autograd.graph.get_gradient_edge, roots))
        with self:
            torch.autograd.backward(edges, seeds, **options)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.backward and not kwargs.get("inputs"):
            return self._backward(*args, **kwargs)
        if func is functional.batch_norm:
            values, mean, variance = args[:3]
            if mean is None:
                mean = values.new_zeros(values.size(1))
                variance = values.new_ones(values.size(1))
            return func(values, mean, variance, **kwargs | {"training": False})
        if func is functional.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        if func is functional.multi_head_attention_forward:
            kwargs = kwargs | {"training": False}
        if func in _RECURRENT:
            args = [0.0 if isinstance(arg, float) else arg for arg in args]
        return func(*args, **kwargs)


class NoNoise(DispatchMode):
    """Replaces each draw by a constant, and notes the generators of the user's own."""

    supports_higher_order_operators = True

    def __init__(self, *, only_watches: bool = False) -> None:
        super().__init__()
        self._only_watches = only_watches
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self.epsilon = 0.0  # Of the coarsest floating-point type that was computed in.

    def has_own_generators(self) -> bool:
        return bool(self._generators)

    @contextlib.contextmanager
    def putting_generators_back(self) -> Iterator["NoNoise"]:
        """The mode itself may be entered several times in this block."""
        try:
            yield self
        finally:
            while self._generators:
                generator, state = self._generators.pop()
                generator.set_state(state)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_dtensor, tensors_in((args, kwargs)))):
            return NotImplemented  # It comes back as operations on the shards.
        if (generator := kwargs.get("generator")) is not None:
            self._generators.append((generator, generator.get_state()))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dim() and (result.is_floating_point() or result.is_complex()):
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        if self._only_watches or torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return result
        name = func.overloadpacket.__name__
        if name == "native_dropout":
            return args[0] / max(1 - args[1], 1e-6) if args[2] is not False else args[0].clone(), result[1].fill_(True)
        if name == "randperm":
            return result.sort().values
        if name.startswith(("bernoulli", "exponential")):
            return result.fill_(1)
        if name.startswith(("rand", "normal", "uniform", "multinomial")):
            low = args[0] if name == "randint" and func.__name__.startswith("randint.low") else 0
            if result.is_floating_point() and result.dim() > 1:  # Alike in all rows, yet with a spread for masks.
                return result.copy_((torch.arange(result.size(-1), device=result.device) * 0.618 + 0.05) % 1)
            return result.fill_(0.3 if result.is_floating_point() else low)
        return result
