"""The parameters and gradients that FSDP2 keeps out of sight."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.features import Feature

_feature = Feature("FSDP2")


def is_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _fsdp_groups(module: Any) -> list[Any]:
    return _groups_of(module._get_fsdp_state())


def _groups_of(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _fsdp_parameters(module: Any) -> Iterator[Any]:
    return (param for group in _fsdp_groups(module) for param in group.fsdp_params)


@_feature
def fsdp_shards_and_copies(module: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Return each sharded parameter, and the copy that stands in for it, if one does."""
    stand_in = {"UNSHARDED": "_unsharded_param", "SHARDED_POST_FORWARD": "_sharded_post_forward_param"}
    pairs = []
    for group in _fsdp_groups(module):
        name = stand_in.get(group._sharded_state.name)
        pairs += [(param.sharded_param, getattr(param, name, None) if name else None) for param in group.fsdp_params]
    return pairs


@_feature
def fsdp_check_names(module: Any) -> None:
    """These attributes appear with the first forward, so elsewhere a missing one just means that none has run."""
    for kind in set(map(type, _fsdp_parameters(module))):
        _feature.require(kind, "_unsharded_param", "_sharded_post_forward_param")


def _keeps_own_sum(param: Any) -> bool:
    """From torch 2.16 on, the sum is the whole copy's `.grad`, in the dtype of the reduction."""
    return not isinstance(getattr(type(param), "unsharded_accumulated_grad", None), property)


def _whole_gradient(param: Any) -> Tensor | None:
    return getattr(getattr(param, "_unsharded_param", None), "grad", None)


@_feature
def fsdp_unreduced_gradients(module: Any) -> list[Tensor]:
    """Return the whole gradients that FSDP2 keeps out of sight while its gradient sync is off."""
    params = list(_fsdp_parameters(module))
    held = [*map(_whole_gradient, params), *(p.unsharded_accumulated_grad for p in params if _keeps_own_sum(p))]
    return [grad for grad in held if grad is not None]


def _held_gradient(param: Any) -> Tensor | None:
    total = param.unsharded_accumulated_grad if _keeps_own_sum(param) else None
    return _whole_gradient(param) if total is None else total


def _gathered_and_trained(group: Any) -> list[Any]:
    return [p for p in group.fsdp_params if hasattr(p, "_unsharded_param") and p._unsharded_param.requires_grad]


@_feature
def fsdp_widen_gradients(module: Any) -> None:
    """Turn 16-bit unreduced gradients into the float32 sums that FSDP2 keeps for a float32 `reduce_dtype`."""
    for group in _fsdp_groups(module):
        narrow = [param for param in _gathered_and_trained(group) if param._unsharded_param.dtype.itemsize == 2]
        if any(_held_gradient(param) is not None for param in narrow):
            for param in narrow:  # The unused ones too, since a group is reduced in one dtype.
                _widen(param)


def _widen(param: Any) -> None:
    leaf = param._unsharded_param
    grad = torch.zeros_like(leaf) if _held_gradient(param) is None else leaf.grad
    if grad is None or grad.dtype.itemsize != 2:
        return
    leaf.grad = None
    if _keeps_own_sum(param):
        total = param.unsharded_accumulated_grad
        param.unsharded_accumulated_grad = grad.float() if total is None else total.add_(grad)
    else:
        param.reduce_dtype = leaf.grad_dtype = torch.float32
        leaf.grad = grad.float()


@_feature
def fsdp_reduce_unused(module: Any) -> None:
    """Let a parameter without a gradient send zeros. Otherwise the ranks add up each other's gradients by position."""
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in _fsdp_groups(module):  # Before torch 2.13.
        group.post_backward = functools.partial(_post_backward_with_zeros, weakref.ref(group))


@_feature
def _post_backward_with_zeros(owner: Callable[[], Any], *arguments: Any) -> None:
    group = owner()
    params = _gathered_and_trained(group)
    unused = [param for param in params if _held_gradient(param) is None]
    if group.reduce_grads and (len(unused) < len(params) or group._training_state.name == "PRE_BACKWARD"):
        for param in unused:
            param._unsharded_param.grad = torch.zeros_like(param._unsharded_param)
    type(group).post_backward(group, *arguments)


@_feature
def fsdp_reset(module: Any) -> None:
    """Forget a forward or backward that was cut short."""
    state = module._get_fsdp_state()
    if state._is_root and hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
    elif state._is_root:
        _make_idle(state)
    module.reshard()
    for param in _fsdp_parameters(module):
        if _keeps_own_sum(param):
            param.unsharded_accumulated_grad = None
        if hasattr(param, "_unsharded_param"):
            param._unsharded_param.grad = None


def _make_idle(root: Any) -> None:
    """Before torch 2.13, FSDP2 has no reset. A unit that is left inside its forward would keep its whole copy."""
    shared = root._state_ctx
    shared.iter_forward_root = None
    shared.post_backward_final_callback_queued = False
    root._comm_ctx.post_forward_order.clear()
    for state in shared.all_states:
        idle = type(state._training_state).IDLE
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in _groups_of(state):
            group._training_state = idle
            group.finalize_backward()
            group.reshard()


@_feature
def fsdp_ranks(module: Any) -> int:
    """Return over how many ranks the module's gradients are averaged, or 1 if it has no parameter of its own."""
    return next((param.mesh_info.mesh.size() for param in _fsdp_parameters(module)), 1)


class _WatchedCollective:
    def __init__(self, inner: Any, owner: Any, around: Callable[..., Any]) -> None:
        self.inner = inner
        self._owner = weakref.ref(owner)
        self._around = around

    def allocate(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.inner.allocate(*args, **kwargs)

    def __call__(self, **arguments: Any) -> Any:
        owner: Any = self._owner()
        reduces_twice = "op" in arguments and owner._is_hsdp and owner.all_reduce_grads
        return self._around(self.inner, arguments, owner._all_reduce_process_group if reduces_twice else None)


@_feature
def fsdp_watch_collectives(module: Any, around: Callable[..., Any]) -> None:
    """Let each gather and scatter go through `around(collective, keywords, the group that then sums the result)`."""
    groups = _fsdp_groups(module)
    for group, kind in itertools.product(groups, ("all_gather", "reduce_scatter")):
        inner = getattr(group, f"_{kind}_comm")
        if isinstance(inner, _WatchedCollective):
            continue
        watched = _WatchedCollective(inner, group, around)
        if len(groups) == 1:
            getattr(module, f"set_custom_{kind}")(watched)
        else:  # The public setters refuse a module whose parameters are on several meshes.
            setattr(group, f"_{kind}_comm", watched)


@_feature
def fsdp_sharded_states(module: Any) -> list[Any]:
    return [group._sharded_state for group in _fsdp_groups(module)]
