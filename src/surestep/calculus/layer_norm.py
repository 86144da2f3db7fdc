"""LayerNorm in plain arithmetic.

torch's own third derivative of it is silently wrong, as it takes the mean and the variance for constants. Training on
a second derivative needs the third.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from surestep._torch.nodes import saved

NODE = "NativeLayerNormBackward0"
BACKWARD_NODE = "NativeLayerNormBackwardBackward0"


def rewritten(node: Any) -> Tensor:
    """Return the node's result without its bias, computed from the same operands."""
    return _normalized(node, saved(node, "input"))


def _normalized(node: Any, value: Tensor) -> Tensor:
    dims = tuple(range(-len(saved(node, "normalized_shape")), 0))
    inverse_deviation = saved(node, "result2").detach()
    centred = value - value.mean(dims, keepdim=True)
    variance = centred.square().mean(dims, keepdim=True)
    # The node has not kept ε, but its inverse deviation includes it.
    result = centred * (inverse_deviation.pow(-2) + (variance - variance.detach())).rsqrt()
    weight = saved(node, "weight")
    return result if weight is None else result * weight


def _exact_backward(value: Tensor, result: Tensor, gradients: Any, seeds: Any) -> Any:
    if gradients[0] is None:
        return None
    return *torch.autograd.grad(result, value, seeds[0].to(result.dtype), create_graph=True), *gradients[1:]


@contextlib.contextmanager
def exact_backward(nodes: Iterable[Any]) -> Iterator[None]:
    """Let these nodes' backward passes be differentiated any number of times."""
    with contextlib.ExitStack() as stack:
        for node in nodes:
            if node.name() == NODE:
                value = saved(node, "input")
                hook = functools.partial(_exact_backward, value, _normalized(node, value))
                stack.enter_context(node.register_hook(hook))
        yield
