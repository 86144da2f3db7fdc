"""Averages a small model's gradients on CPUs in one exchange, which also carries the counts that weigh them.

There a collective's cost is all latency. DDP's reduction passes several messages in turn, and the counts would have to
come before it, while such a model has too few buckets to overlap any of that with backward.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from surestep._torch.tensors import copy_each_, flattened, unflattened
from surestep.distributed.ranks import Ranks, dense_gradient

_MOST_BYTES = 2**23  # That a rank receives.


def suits(params: Sequence[Tensor], ranks: Ranks) -> bool:
    return (
        ranks.exchanges_directly
        and all(type(param) is nn.Parameter and param.is_cpu for param in params)
        and {param.dtype for param in params} in ({torch.float32}, {torch.float64})
        and sum(param.nbytes for param in params) * ranks.size <= _MOST_BYTES
    )


@torch.no_grad()
def average_(params: Sequence[Tensor], numbers: Tensor, ranks: Ranks) -> Tensor:
    """Weigh the ranks' gradients by the first of their float64 `numbers`, and return the sums of those.

    A gradient that no rank has stays None.
    """
    grads = list(map(dense_gradient, params))
    present = bytearray(param.grad is not None for param in params)
    present += bytes(-len(present) % numbers.itemsize)
    head = torch.cat([numbers, torch.frombuffer(present, dtype=numbers.dtype)]).view(grads[0].dtype)
    heads, rows = ranks.rows(flattened([head, *grads])).tensor_split([len(head)], dim=1)
    heads = heads.clone(memory_format=torch.contiguous_format).view(numbers.dtype)
    totals = heads[:, : len(numbers)].sum(0)
    # Products and sums are rounded apart, so that any processor gives the same bits.
    mean, *others = rows.mul_((heads[:, :1] / (totals[0].item() or 1)).to(rows.dtype))
    for row in others:
        mean += row
    copy_each_(grads, unflattened(mean, grads))
    if any(param.grad is not grad for param, grad in zip(params, grads, strict=True)):
        used = heads[:, len(numbers) :].view(torch.uint8).any(0).tolist()
        for param, grad, is_used in zip(params, grads, used, strict=False):
            param.grad = grad if is_used else None
    return totals
