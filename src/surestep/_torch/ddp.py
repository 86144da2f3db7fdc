"""The state of DDP's reducer."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from surestep._torch.features import Feature

_feature = Feature("DistributedDataParallel")


@_feature
def ddp_reduced_parameters(ddp: Any) -> list[Tensor]:
    try:
        return [param for bucket in ddp.reducer._get_zeros_like_grad_buckets() for param in bucket.parameters()]
    except RuntimeError:  # Sparse gradients have no bucket, so only their number can be checked.
        trainable = [param for param in ddp._module_parameters if param.requires_grad]
        return trainable if len(trainable) == len(ddp.reducer.get_backward_stats()) else []


@_feature
def ddp_expect_forward(ddp: Any) -> None:
    # Every forward writes a bool here, so an int of the same truth shows that none has run.
    ddp.require_forward_param_sync = int(ddp.require_forward_param_sync)


@_feature
def ddp_keeps_ranks_alike(ddp: Any) -> bool:
    return bool(ddp.require_forward_param_sync and ddp.require_backward_grad_sync) and not ddp._join_config.enable


@_feature
def ddp_only_averages(ddp: Any) -> bool:
    has_hooks = ddp_has_hooks(ddp) or hasattr(ddp, "buffer_hook")
    return not (has_hooks or ddp.static_graph or ddp.mixed_precision or "forward" in vars(ddp))


@_feature
def ddp_awaits_static_graph(ddp: Any) -> bool:
    """Whether DDP will take the next backward pass through it for that of every step."""
    return ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued


@_feature
def ddp_ran_forward(ddp: Any) -> bool:
    return isinstance(ddp.require_forward_param_sync, bool)


@_feature
def ddp_finished(ddp: Any) -> bool:
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


@_feature
def ddp_may_broadcast_early(ddp: Any) -> bool:
    """A buffer hook and `Join` depend on the broadcast's place inside the forward."""
    return not (hasattr(ddp, "buffer_hook") or ddp._join_config.enable)


@_feature
def ddp_broadcast_buffers(ddp: Any) -> None:
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()


@_feature
def ddp_ignored_parameters(ddp: Any) -> list[Tensor]:
    return [param for name, param in ddp.module.named_parameters() if name in ddp.parameters_to_ignore]


def ddp_left_alone(modules: Sequence[Any], group: Any) -> set[int]:
    """Return the ids of the parameters that DDP ignores, or keeps equal over other ranks than `group`'s."""
    found: list[Tensor] = []
    for module in modules:
        if isinstance(module, DistributedDataParallel):
            is_usual = group is not None and module.process_group.size() == group.size()
            found += ddp_ignored_parameters(module) if is_usual else module.parameters()
        elif ignored := vars(module).get("_ddp_params_and_buffers_to_ignore"):
            found += [param for name, param in module.named_parameters() if name in ignored]
    return set(map(id, found))


@_feature
def ddp_reset(ddp: Any) -> None:
    ddp.reducer._reset_state()


@_feature
def ddp_disarm(ddp: Any) -> None:
    """Undo a forward whose backward never came. The next backward would reduce, even under `no_sync`."""
    # A reset forgets the order of the last backward, by which DDP sorts its buckets once.
    ddp._has_rebuilt_buckets = ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets()
    ddp_reset(ddp)


@_feature
def ddp_keep_buckets(ddp: Any) -> None:
    """After a reset, DDP would sort its buckets again, by a collective in whichever forward comes next."""
    if ddp._has_rebuilt_buckets:
        ddp_reset(ddp)


def ddp_hides_shards(ddp: Any) -> bool:
    """Whether DDP has replaced tensor-parallel parameters by their bare shards."""
    return any(hasattr(param, "_st_info") for param in ddp.parameters())


@_feature
def running_ddp() -> Any:
    """Return the DDP wrapper whose forward is running, or None."""
    return DistributedDataParallel._get_active_ddp_module()


def reduced_by_ddp(model: Any) -> list[Tensor]:
    """Return the parameters whose gradients a DDP around this model averages."""
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    return [param for name, param in model.named_parameters() if param.requires_grad and name not in ignored]


class _WatchedBroadcast:
    """Stands in for a wrapper's method. It does not keep the wrapper alive, and a copy of that goes without it."""

    def __init__(self, ddp: Any, around: Callable[[Any, Callable[[], None]], None]) -> None:
        self._ddp = weakref.ref(ddp)
        self._around = around

    def __call__(self) -> None:
        ddp: Any = self._ddp()
        self._around(ddp, functools.partial(DistributedDataParallel._sync_buffers, ddp))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (DistributedDataParallel._sync_buffers, self._ddp())


@_feature
def ddp_watch_broadcasts(ddp: Any, around: Callable[[Any, Callable[[], None]], None]) -> None:
    """Let each broadcast of the buffers go through `around(ddp, broadcast)`."""
    if type(ddp)._sync_buffers is DistributedDataParallel._sync_buffers:
        ddp._sync_buffers = _WatchedBroadcast(ddp, around)


@_feature
def ddp_will_broadcast(ddp: Any) -> bool:
    return bool(ddp.will_sync_module_buffers())


@_feature
def ddp_sorting_collectives(ddp: Any) -> int:
    """Return how many collectives DDP has made to sort its buckets, which it does once."""
    return 2 * ddp._has_rebuilt_buckets


@_feature
def ddp_has_hooks(ddp: Any) -> bool:
    return bool(ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"))


@_feature
def ddp_reduces_every_bucket(ddp: Any) -> bool:
    skips = getattr(ddp, "skip_all_reduce_unused_params", False) or ddp._delay_all_reduce_params
    return not (skips or ddp.static_graph or ddp._use_python_reducer or ddp._join_config.enable)


@_feature
def ddp_reduce_zeros(ddp: Any, done: int) -> Tensor | None:
    """Reduce all buckets but the first `done`. Return the map of used parameters, if DDP sums that afterwards."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    for future in [ddp.reducer._run_comm_hook(bucket) for bucket in buckets[done:]]:
        future.wait()
    return ddp.reducer._get_local_used_map() if ddp.find_unused_parameters and done <= len(buckets) else None
