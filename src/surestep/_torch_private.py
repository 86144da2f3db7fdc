"""Every private torch API that surestep uses. Each is pinned by a test, so a change in torch shows here first."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a check that its arguments match these strided tensors in type, device, dtype, shape and strides.

    It keeps no tensor alive, fails for a tensor given twice, and is five times faster than comparing in Python.
    """
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


def with_hooks_on_demand(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an optimizer's `step` so that torch's wrapper runs only if a hook or the profiler needs it.

    The wrapper's profiler label costs as much as updating 30,000 weights.
    """
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        needed = (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (wrapped if needed else step)(optimizer, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]
    return choose


def share_version_counter(tensor: Tensor, owner: Tensor) -> Tensor:
    """Return `tensor`'s data as a tensor whose in-place changes are counted together with `owner`'s."""
    alias = owner.detach()
    alias.data = tensor
    return alias


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Return how often each tensor was changed in place. Inference tensors keep no count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def stored_values(sparse: Tensor) -> Tensor:
    """Return the values that a sparse tensor stores, as a view, without summing repeated indices."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def is_dtensor(tensor: object) -> bool:
    # Nobody can hold a DTensor before its module is imported, and importing it is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, the same object on every call, or a plain tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
