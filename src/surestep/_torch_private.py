"""Every private torch API that surestep uses. Each is pinned by a test, so a change in torch shows here first."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode  # noqa: F401

# Where `torch.compile` and activation checkpointing keep the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")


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


def is_known_zero(tensor: Tensor) -> bool:
    """Whether this is one of autograd's zeros, which have no memory. Reading one in a dispatch mode crashes."""
    return tensor._is_zerotensor()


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


def takes_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def all_modules(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """Like `modules()`, in another order and several times faster."""
    found, seen = list(roots), set(roots)
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def own_parameters(modules: Sequence[nn.Module]) -> list[Tensor]:
    return [param for module in modules for param in module._parameters.values() if param is not None]


def buffer_tables(modules: Sequence[nn.Module]) -> dict[int, dict[str, Tensor | None]]:
    """Return each module's own live table of buffers, by the module's id."""
    return {id(module): module._buffers for module in modules}


def next_node_number() -> int:
    """Return the number that the next autograd node made on this thread will get."""
    return torch.autograd._get_sequence_nr()


def running_node() -> tuple[int, str] | None:
    """Return the number and name of the autograd node that is running backward, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def has_history(tensor: Tensor) -> bool:
    """Whether a tensor was computed from others that need gradients. A view of a leaf was not."""
    return tensor.grad_fn is not None and (tensor._base is None or tensor._base.grad_fn is not None)


def _parents(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def graph_behind(tensors: Sequence[Tensor], parents: Callable[[Any], list[Any]] = _parents) -> dict[Any, list[Any]]:
    """Return the autograd nodes that lead to these tensors, each with the nodes that use its results."""
    users: dict[Any, list[Any]] = {tensor.grad_fn: [] for tensor in tensors if tensor.grad_fn is not None}
    nodes = list(users)
    for node in nodes:
        for parent in parents(node):
            if parent not in users:
                nodes.append(parent)
            users.setdefault(parent, []).append(node)
    return users


def leaves_behind(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that need gradients, and that these were computed from."""
    return [node.variable for node in graph_behind(list(filter(has_history, tensors))) if hasattr(node, "variable")]


def scalar_tail(loss: Tensor, first_node: int) -> list[Any]:
    """Return the autograd nodes, from the number `first_node` on, that compute a loss from other scalars."""

    def scalar_parents(node: Any) -> list[Any]:
        edges = [(up, up._input_metadata[index]) for up, index in node.next_functions if up is not None]
        is_new = node._sequence_nr() >= first_node
        return [up for up, output in edges if is_new and not output.is_nested_tensor and not output.shape]

    return list(filter(scalar_parents, graph_behind([loss], scalar_parents)))


def averaged_targets(loss: Tensor) -> tuple[Tensor, int] | None:
    """If `loss` is a mean cross-entropy, return what torch divided its sum by, and the number of targets."""
    node: Any = loss.grad_fn
    output = loss.output_nr
    while node is not None and node.name() in ("ToCopyBackward0", "_DDPSinkBackward"):
        node, output = node.next_functions[output]
    if node is not None and node.name() == "AddBackward0":
        # Label smoothing mixes in a second term over the same count. Python's own products are MulBackward0.
        terms = [term for term, _ in node.next_functions if term is not None and term.name() == "MulBackward1"]
        node = terms[0].next_functions[0][0] if len(terms) == 2 else None
    if node is None or node.name() not in ("NllLossBackward0", "NllLoss2DBackward0") or node._saved_reduction != 1:
        return None
    unpack = getattr(node._raw_saved_target, "unpack_hook", None)
    if getattr(unpack, "__module__", None) == "torch.utils.checkpoint":  # Reading it would run the forward again.
        return None
    targets, total = node._saved_target, node._saved_total_weight
    if total.dtype.itemsize >= 4 or node._saved_weight is not None:  # In 16 bits, a count is rounded.
        return total, targets.numel()
    ignored = node._saved_ignore_index
    ignored -= 2**64 * (ignored >= 2**63)  # It comes back unsigned.
    return (targets != ignored).sum(), targets.numel()


def ddp_reduced_parameters(ddp: Any) -> list[Tensor]:
    try:
        return [param for bucket in ddp.reducer._get_zeros_like_grad_buckets() for param in bucket.parameters()]
    except RuntimeError:  # Sparse gradients have no bucket, so only their number can be checked.
        trainable = [param for param in ddp._module_parameters if param.requires_grad]
        return trainable if len(trainable) == len(ddp.reducer.get_backward_stats()) else []


def ddp_expect_forward(ddp: Any) -> None:
    # Every forward writes a bool here, so an int of the same truth shows that none has run.
    ddp.require_forward_param_sync = int(ddp.require_forward_param_sync)


def ddp_ran_forward(ddp: Any) -> bool:
    return isinstance(ddp.require_forward_param_sync, bool)


def ddp_finished(ddp: Any) -> bool:
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def ddp_broadcast_buffers(ddp: Any) -> None:
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()


def ddp_ignored_parameters(ddp: Any) -> list[Tensor]:
    return [param for name, param in ddp.module.named_parameters() if name in ddp.parameters_to_ignore]


def ddp_reset(ddp: Any) -> None:
    ddp.reducer._reset_state()


def ddp_disarm(ddp: Any) -> None:
    """Undo a forward whose backward never came. The next backward would reduce, even under `no_sync`."""
    # A reset forgets the order of the last backward, by which DDP sorts its buckets once.
    ddp._has_rebuilt_buckets = ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets()
    ddp_reset(ddp)


def ddp_keep_buckets(ddp: Any) -> None:
    """After a reset, DDP would sort its buckets again, by a collective in whichever forward comes next."""
    if ddp._has_rebuilt_buckets:
        ddp_reset(ddp)


def ddp_hides_shards(ddp: Any) -> bool:
    """Whether DDP has replaced tensor-parallel parameters by their bare shards."""
    return any(hasattr(param, "_st_info") for param in ddp.parameters())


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


# The float32 precision flags. The public attributes do not reach each of them: `torch.backends.mkldnn.fp32_precision`
# writes the generic flag, and all of them raise once `torch.backends.disable_global_flags()` was called.
Flag = tuple[str, str]  # backend, operation


def get_precision(flag: Flag) -> str:
    """The flag's value, or its parent's where it has none."""
    return torch._C._get_fp32_precision_getter(*flag)


def set_precision(flag: Flag, value: str) -> None:
    torch._C._set_fp32_precision_setter(*flag, value)


# Raises RuntimeError if cuDNN's conv and rnn flags say otherwise.
get_cudnn_allow_tf32: Callable[[], bool] = torch._C._get_cudnn_allow_tf32


def replace_cudnn_getter(getter: Callable[[], bool]) -> None:
    """Route `cudnn.allow_tf32` and `cudnn.flags()` through `getter`."""
    torch._C._get_cudnn_allow_tf32 = getter
    vars(type(torch.backends.cudnn))["allow_tf32"].getter = getter


def set_cudnn_allow_tf32(allow: bool) -> None:
    """Also overwrites cuDNN's conv and rnn flags."""
    torch._C._set_cudnn_allow_tf32(allow)


def get_onednn_allow_tf32() -> bool | None:
    """None in builds without Intel GPU support."""
    return torch._C._get_onednn_allow_tf32()


def set_onednn_allow_tf32(allow: bool) -> None:
    torch._C._set_onednn_allow_tf32(allow)


def autocast_device_types() -> list[str]:
    return torch._C._autocast_supported_devices()
