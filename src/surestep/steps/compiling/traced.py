"""What becomes the graph: the user's loss, which Dynamo traces, and its backward."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep._torch import nodes
from surestep._torch.autograd import graph_behind
from surestep._torch.compiler import as_backward
from surestep.kernels.backends import wide_dtype
from surestep.loss.labels import field
from surestep.loss.reading import LossTerm, is_pair
from surestep.loss.stated import Loss
from surestep.loss.weighting import mute_if_empty, seed_for
from surestep.loss.weights import ratio


class BatchTotals(NamedTuple):
    """What named terms must know of the whole batch. While `counts` is empty, they get no backward."""

    counts: Mapping[str, Tensor]
    rows: Tensor  # This micro-batch's.
    ranks: Tensor


class NoGraph(Exception):
    """No graph's guards hold."""


def forward(loss_fn: Callable[..., Any] | None, model: Any, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs) if loss_fn is None else loss_fn(model, *args, **kwargs)


def graph(loss_fn: Any, model: Any, args: Any, kwargs: Any, scale: Any, batch_totals: Any) -> Any:
    """The function that Dynamo traces. If Python runs it instead, no compiled graph fits, and it raises `NoGraph`."""
    if not torch.compiler.is_dynamo_compiling():
        raise NoGraph
    result = forward(loss_fn, model, args, kwargs)
    # The backend fills in the leaves, and takes the results.
    differentiate(*arguments(result, scale, batch_totals), [])
    return _detached(result)


def _detached(result: Any) -> Any:
    """Keep what `read_result` looks at."""
    if isinstance(result, Tensor):
        return result.detach()
    if isinstance(result, Loss):
        return Loss(mean=_detached(result.mean), sum=_detached(result.sum), count=_detached(result.count))
    if result is None or isinstance(result, numbers.Real):
        return result
    if is_pair(result):
        return _detached(result[0]), _detached(result[1])
    names = result.keys() if isinstance(result, Mapping) else ("loss", "logits", "start_logits")
    items = [(name, field(result, name)) for name in names]
    return {name: _detached(v) for name, v in items if name == "loss" or isinstance(v, (Tensor, Loss, numbers.Real))}


def _terms(result: Any) -> dict[str, Loss]:
    """The terms that `read_result` finds, in its order."""
    if isinstance(result, Tensor):
        return {"": Loss(mean=result)}
    if isinstance(result, Loss):
        return {"": result}
    if is_pair(result):
        return {"": Loss(sum=result[0], count=result[1])}
    if field(result, "loss") is not None:
        return _terms(field(result, "loss"))
    return {str(name) or "''": item for name, item in result.items() if isinstance(item, Loss)}


def arguments(result: Any, scale: Tensor | None, batch_totals: BatchTotals | None) -> tuple[Any, ...]:
    """Return those of `differentiate` but the last, in types that a graph can hold."""
    terms = _terms(result)
    rows = None
    ranks = None
    totals: list[Tensor | None] = [None for _ in terms]
    if batch_totals is not None and "" not in terms:
        totals = [batch_totals.counts.get(name) for name in terms]
        rows = batch_totals.rows
        ranks = batch_totals.ranks
    flat = [(loss.mean if loss.sum is None else loss.sum, loss.count, loss.sum is not None) for loss in terms.values()]
    return flat, totals, rows, ranks, scale


def _wide(number: Any, like: Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number.detach().reshape(()).to(like.device, wide_dtype(like.device))
    return torch.full((), number, dtype=wide_dtype(like.device), device=like.device)


def _cross_entropies(value: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return the counts of the mean cross-entropies, and their numbers of targets as the shape of an empty tensor."""
    means = [node for node in graph_behind([value]) if nodes.mean_cross_entropy(node) is node]
    found = [counted for counted in map(nodes.counted_targets, means) if counted is not None]
    if not found:
        return None, None
    counts = torch.stack([_wide(count, value) for count, _ in found])
    return counts, counts.new_empty((0, *(targets for _, targets in found)))


PER_TERM = 3
SPARSE = "A graph cannot hold sparse tensors or gradients"


def _as_grad_of(leaf: Tensor, grad: Tensor | None) -> Tensor | None:
    """Give a gradient the leaf's layout, and memory of its own. Inductor drops the copy where it has both."""
    if grad is not None and grad.layout != torch.strided:
        raise RuntimeError(SPARSE)
    return None if grad is None else torch.empty_like(leaf).copy_(grad)


@torch.compiler.allow_in_graph
def differentiate(
    terms: Sequence[tuple[Any, Any, bool]],
    totals: Sequence[Tensor | None],
    rows: Tensor | None,
    ranks: Tensor | None,
    scale: Tensor | None,
    leaves: Sequence[Tensor],
) -> list[Tensor | None]:
    """Return each term's value and cross-entropies, and then each leaf's gradient.

    A lone loss is differentiated as a mean, and weighted afterwards. Named terms get their weights here.
    """
    found: list[Tensor | None] = []
    values = []
    seeds = []
    for (value, count, is_sum), total in zip(terms, totals, strict=True):
        if not (isinstance(value, Tensor) and value.requires_grad and leaves):
            found += [None] * PER_TERM
            continue
        found += [value.detach(), *(_cross_entropies(value) if count is None and not is_sum else (None, None))]
        if rows is not None and total is None:
            continue
        is_total = is_sum and count is None
        loss = LossTerm(value, None, is_sum)
        own = 1.0 if is_total else _wide(count, value) if count is not None else 1.0 if rows is None else rows
        weight = ranks if is_total and ranks is not None else ratio(own, own if total is None else total)
        if len(terms) > 1 or total is not None:
            mute_if_empty(loss, own, 0)
        seed = seed_for(loss, own, weight, scale)
        values.append(value)
        seeds.append(seed.expand_as(value) if isinstance(seed, Tensor) else torch.full_like(value, seed))
    if not values:
        return found + [None] * len(leaves)
    with torch.autocast(values[0].device.type, enabled=False), as_backward():
        grads = torch.autograd.grad(values, leaves, seeds, retain_graph=True, allow_unused=True)
        return found + list(map(_as_grad_of, leaves, grads))
