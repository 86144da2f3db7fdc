"""Refuses functions whose derivatives would be silently wrong."""

from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from surestep._torch import nodes
from surestep.calculus import layer_norm
from surestep.calculus.graph import Path, edge_of, path_to

# How often each graph is still to be tested for mixed rows. A test costs three passes, and waits for the device.
_tests_left: dict[Hashable, int] = {}
_MOST_TESTS = 100
_MOST_REMEMBERED = 1024


def require_constant(y: Tensor) -> None:
    """For a result that has no path to the input in the graph, which is right only if it is a constant."""
    if y.dim() and (y != y[:1]).any():
        raise ValueError(
            "The function's result differs between rows, but autograd does not connect it to x. Compute it from the "
            "tensor that the function is given, without .detach(), torch.no_grad() or NumPy."
        )


def require_repeatable_backward(path: Collection[Any]) -> None:
    if any(map(nodes.ends_parallel_step, path)):
        raise ValueError(
            "derivatives takes backward passes of its own, which FSDP2, and DDP with static_graph, mistake for the "
            "step's. Use DDP without static_graph."
        )


def require_row_wise(y: Tensor, x: Tensor, path: Path) -> None:
    graph = tuple((node.name(), nodes.layout_of(node), *operands) for node, operands in path.items())
    tests_left = _tests_left.get(graph, _MOST_TESTS)
    if not tests_left or len(x) < 2 or not y.numel():
        return
    # The first row is a group of its own. The other two are irregular, so that no pattern of pairs stays inside them.
    groups = torch.arange(len(x), device="cpu").square().double().sin().sign()
    reached = [_reached_without_mixing(y, x, path, groups == group) for group in (-1, 0, 1)]
    if len(_tests_left) >= _MOST_REMEMBERED:
        _tests_left.clear()
    # A zero weight, as a gate or a last layer may have at first, hides what comes before it.
    _tests_left[graph] = 0 if all(map(any, zip(*reached, strict=True))) else tests_left - 1


def _reached_without_mixing(y: Tensor, x: Tensor, path: Path, rows: Tensor) -> list[bool]:
    """Return whether these rows of y depend on each value on the path. Raise if they depend on other rows of x."""
    # Equal seeds would cancel in outputs that have a fixed sum.
    seeds = torch.arange(y.numel(), device=y.device).cos().to(y.dtype).reshape(y.shape)
    seeds = seeds * rows.to(y.device).reshape(-1, *[1] * (y.dim() - 1))
    edges = [edge_of(x), *(edge for operands in path.values() for edge in operands.values())]
    values = [GradientEdge(*edge) for edge in edges]
    # A compiled model's refusal of `create_graph` is what sends a step back to eager execution.
    gradient, *others = torch.autograd.grad(y, values, seeds, create_graph=True, allow_unused=True)
    if gradient is not None and ((gradient.abs() > 0) & ~rows.to(x.device)[:, None]).any():
        raise ValueError(
            "derivatives needs each row of the function's result to depend on the same row of x alone, but this "
            "function mixes the rows. Replace BatchNorm, and a mean, minimum or maximum over the rows, with fixed "
            "numbers."
        )
    return [other is None or not other.numel() or bool(other.any()) for other in others]


def require_differentiable(y: Tensor, x: Tensor, path: Path, times: int) -> None:
    """`times` includes the backward pass that trains on the results."""
    if times > 1 and (node := next(filter(nodes.is_once_differentiable, path), None)):
        raise ValueError(
            f"{node.name()} cannot be differentiated, as a second derivative or training on the first needs. Pass the "
            "model without torch.compile, and write a once_differentiable function in torch operations. If you "
            "only read a first derivative, use torch.no_grad()."
        )
    if times > 2 and any(map(nodes.uses_own_statistics, path)):
        raise ValueError(
            "torch cannot differentiate InstanceNorm three times, as training on a second derivative needs. Use "
            "LayerNorm or GroupNorm."
        )
    if (times > 1 and _has_norm_backward(path)) or (times > 2 and _has_scripted_norm(y, x, path)):
        raise ValueError(
            "torch's third derivative of LayerNorm is wrong, and derivatives cannot replace it inside TorchScript or "
            "torch.autograd.grad. Pass the plain model, and take inner derivatives with derivatives too."
        )


def _has_norm_backward(path: Path) -> bool:
    return any(node.name() == layer_norm.BACKWARD_NODE for node in path)


def _has_scripted_norm(y: Tensor, x: Tensor, path: Path) -> bool:
    """TorchScript joins its operations into one node. Only a backward pass shows them."""
    if not any("DifferentiableGraph" in node.name() for node in path):
        return False
    with layer_norm.exact_backward(path):
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True, materialize_grads=True)
    return _has_norm_backward(path_to(gradient, [edge_of(x)[0]]))
