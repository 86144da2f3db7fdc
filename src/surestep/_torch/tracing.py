"""Records the operations that a function runs, those of its backward passes included."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_BLOCK_ROWS = 128


def recorded(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Callable[..., Tensor]:
    """The record reads captured tensors, such as parameters, where they are. Reading a tensor's value raises."""
    from torch.fx.experimental.proxy_tensor import make_fx  # It imports SymPy, which is slow.

    with torch.autograd.set_multithreading_enabled(False):
        graph = make_fx(function)(*inputs)
    aten = torch.ops.aten
    for node in list(graph.graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):  # Autograd saves tensors so. They are half of all.
            node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def compiled_over_rows(record: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The record under vmap. Dynamo would compile that anew for each number of rows, so it runs on padded blocks."""
    from surestep._torch.compiler import inductor, with_own_cache

    def over_rows(*tensors: Tensor) -> Tensor:
        return torch.vmap(record)(*tensors)

    backend = functools.partial(inductor, options={})
    compiled = torch.compile(with_own_cache(over_rows), backend=backend, fullgraph=True, dynamic=False)

    def in_blocks(*tensors: Tensor) -> Tensor:
        count = len(tensors[0])
        rows = torch.arange(count + -count % _BLOCK_ROWS, device=tensors[0].device).clamp_(max=count - 1)
        blocks = ([tensor[block.to(tensor.device)] for tensor in tensors] for block in rows.split(_BLOCK_ROWS))
        return torch.cat([compiled(*block) for block in blocks])[:count]

    return in_blocks
