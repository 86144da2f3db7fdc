"""The parameters and gradients that FSDP2 keeps out of sight."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def is_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _fsdp_parameters(module: Any) -> Iterator[Any]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return (param for group in groups if group is not None for param in group.fsdp_params)


def fsdp_shards_and_copies(module: Any) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield each sharded parameter, and the copy that stands in for it, if one does."""
    stand_in = {"UNSHARDED": "_unsharded_param", "SHARDED_POST_FORWARD": "_sharded_post_forward_param"}
    for param in _fsdp_parameters(module):
        yield param.sharded_param, getattr(param, stand_in.get(param.sharded_state.name, ""), None)


def fsdp_unreduced_gradients(module: Any) -> list[Tensor]:
    """Return the whole gradients that FSDP2 keeps out of sight while its gradient sync is off."""
    held = (
        grad
        for param in _fsdp_parameters(module)
        for grad in (param.unsharded_accumulated_grad, getattr(getattr(param, "_unsharded_param", None), "grad", None))
    )
    return [grad for grad in held if grad is not None]


def fsdp_widen_gradients(module: Any) -> None:
    """Move 16-bit unreduced gradients into the float32 sums that FSDP2 keeps for a float32 `reduce_dtype`."""
    for param in _fsdp_parameters(module):
        grad = getattr(getattr(param, "_unsharded_param", None), "grad", None)
        if grad is not None and grad.dtype.itemsize == 2:
            total = param.unsharded_accumulated_grad
            param.unsharded_accumulated_grad = grad.float() if total is None else total.add_(grad)
            param._unsharded_param.grad = None


def fsdp_reset(module: Any) -> None:
    """Forget a forward or backward that was cut short."""
    if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
    module.reshard()
    for param in _fsdp_parameters(module):
        param.unsharded_accumulated_grad = None
        if hasattr(param, "_unsharded_param"):
            param._unsharded_param.grad = None
