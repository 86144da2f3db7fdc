"""DDP's and FSDP2's collectives as entries of a trace, each with a stand-in that sends zeros."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.ddp import (
    ddp_broadcast_buffers,
    ddp_has_hooks,
    ddp_reduce_zeros,
    ddp_reduces_every_bucket,
    ddp_watch_broadcasts,
)
from surestep._torch.fsdp import fsdp_watch_collectives
from surestep.distributed.collective_trace import Collective, run_traced
from surestep.distributed.ranks import Ranks
from surestep.runtime.eager import eager


def watch(ddp_wrappers: Sequence[Any], fsdp_modules: Sequence[Any]) -> None:
    """Route DDP's buffer broadcasts and FSDP2's collectives through the current trace."""
    for ddp in ddp_wrappers:
        ddp_watch_broadcasts(ddp, _around_broadcast)
    for module in fsdp_modules:
        fsdp_watch_collectives(module, _around_shards)


@eager
def _around_broadcast(ddp: Any, broadcast: Callable[[], None]) -> None:
    stand_in = None if hasattr(ddp, "buffer_hook") else functools.partial(_broadcast_again, weakref.ref(ddp))
    run_traced(Collective(("buffers", id(ddp)), stand_in), broadcast)


def _broadcast_again(wrapper: Callable[[], Any], _: int) -> None:
    wrapper().require_forward_param_sync = True
    ddp_broadcast_buffers(wrapper())


def _around_shards(collective: Any, arguments: dict[str, Any], replicas: Any) -> Any:
    sent = arguments["input_tensor"]
    group = arguments["group"]
    operation = arguments.get("op")
    sizes = (sent.numel(), arguments["output_tensor"].numel(), sent.dtype, sent.device)
    stand_in = functools.partial(_exchange_zeros, collective, sizes, group, operation, replicas)
    entry = Collective((id(collective), sizes, id(group)), stand_in, operation is not None, replicas is not None)
    return run_traced(entry, lambda: collective(**arguments))


def _exchange_zeros(
    collective: Any, sizes: tuple[Any, ...], group: Any, operation: Any, replicas: Any, done: int
) -> None:
    *lengths, dtype, device = sizes
    sent, received = (collective.allocate((length,), dtype=dtype, device=device).zero_() for length in lengths)
    if not done:
        collective(output_tensor=received, input_tensor=sent, group=group, **{"op": operation} if operation else {})
    if replicas is not None:
        torch.distributed.all_reduce(received, op=operation, group=replicas)


def reduction(wrappers: Sequence[Any]) -> Collective:
    """Return the entry for a backward in which these DDP wrappers reduce.

    Several wrappers have no stand-in, since their buckets come in an unknown order.
    """
    first, *others = wrappers
    is_plain = ddp_reduces_every_bucket(first) and not (others or _has_sparse_gradients(first))
    stand_in = functools.partial(_reduce_zeros, first) if is_plain else None
    return Collective(("buckets", *map(id, wrappers)), stand_in, can_resume=not ddp_has_hooks(first))


def _has_sparse_gradients(ddp: nn.Module) -> bool:
    return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse for module in ddp.modules())


def _reduce_zeros(ddp: Any, done: int) -> None:
    if (used := ddp_reduce_zeros(ddp, done)) is not None:
        Ranks(ddp.process_group).sum_(torch.ones_like(used))


def averaging(params: Sequence[Tensor], average: Callable[[], object]) -> Collective:
    """Return the entry for a call of `average`, which averages these parameters' gradients over the ranks."""

    def stand_in(_: int) -> None:
        fill_gradients(params)
        average()

    return Collective(("gradients", len(params)), stand_in, can_resume=False)


def fill_gradients(params: Sequence[Tensor]) -> None:
    for param in params:
        param.grad = torch.zeros_like(param)
