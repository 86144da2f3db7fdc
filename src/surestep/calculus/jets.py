"""The chain rule and the product rule for derivatives of any order.

A jet holds a value's derivatives, without the value. Its keys are the sorted columns to differentiate by, and it
leaves out what is zero. Each entry has one leading dimension, and then broadcasts to the value's shape. That dimension
has size 1, except in `GRADIENT`.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Key = tuple[int, ...]
Jet = dict[Key, Tensor]

GRADIENT = (-1,)  # The first derivatives by all columns.
LAPLACIAN = (-1, -1)


@functools.cache
def _splits(key: Key) -> collections.Counter[tuple[Key, Key]]:
    """Count the ways to share the columns between two factors."""
    sides = itertools.product((True, False), repeat=len(key))
    return collections.Counter(
        (tuple(itertools.compress(key, side)), tuple(itertools.compress(key, (not each for each in side))))
        for side in sides
    )


@functools.cache
def _partitions(key: Key) -> collections.Counter[tuple[Key, ...]]:
    """Count the ways to cut the columns into groups. These are the terms of Faà di Bruno's formula."""
    if not key:
        return collections.Counter([()])
    found: collections.Counter[tuple[Key, ...]] = collections.Counter()
    for (joined, rest), ways in _splits(key[1:]).items():
        for groups, count in _partitions(rest).items():
            found[tuple(sorted([key[:1] + joined, *groups]))] += ways * count
    return found


def needed_for(wanted: Iterable[Key]) -> list[Key]:
    """Return these keys, and the lower ones that they are computed from."""
    return sorted({part for key in wanted for part, _ in _splits(key) if part})


def of_input(x: Tensor, keys: Sequence[Key]) -> Jet:
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[:, None]
    return {key: identity if key == GRADIENT else identity[key[0]][None] for key in keys if len(key) == 1}


def _times(count: float, term: Tensor) -> Tensor:
    return term if count == 1 else count * term


def scaled(factor: float, jet: Jet) -> Jet:
    return {key: _times(factor, entry) for key, entry in jet.items()}


def added(jets: Iterable[Jet]) -> Jet:
    return _summed(item for jet in jets for item in jet.items())


def _summed(terms: Iterable[tuple[Key, Tensor]]) -> Jet:
    jet: Jet = {}
    for key, term in terms:
        jet[key] = jet[key] + term if key in jet else term
    return jet


def _contracted(product: Tensor, factors: Sequence[Key]) -> Tensor:
    """Two gradients meet only in the Laplacian, which sums over the columns."""
    return product.sum(0, keepdim=True) if factors == (GRADIENT, GRADIENT) else product


def multiplied(times: Callable[[Tensor, Tensor], Tensor], left: Jet, right: Jet, keys: Sequence[Key]) -> Jet:
    """Leibniz's rule. Here a jet also holds its value, under (), if the other one has derivatives."""
    return _summed(
        (key, _times(count, _contracted(times(left[first], right[second]), (first, second))))
        for key in keys
        for (first, second), count in _splits(key).items()
        if first in left and second in right
    )


def composed(slopes: Sequence[Tensor], jet: Jet, keys: Sequence[Key]) -> Jet:
    """Return the jet of s(a), given s′(a), s″(a), … and the jet of a."""
    products: dict[tuple[Key, ...], Tensor] = {(key,): entry for key, entry in jet.items()}

    terms = []
    for key in keys:
        by_order = collections.defaultdict(list)
        for groups, count in _partitions(key).items():
            if len(groups) <= len(slopes) and all(group in jet for group in groups):
                by_order[len(groups)].append(_times(count, _product(groups, products)))
        terms += [(key, slopes[order - 1] * functools.reduce(torch.add, alike)) for order, alike in by_order.items()]
    return _summed(terms)


def _product(groups: tuple[Key, ...], known: dict[tuple[Key, ...], Tensor]) -> Tensor:
    if groups not in known:
        known[groups] = _contracted(_product(groups[:-1], known) * known[groups[-1:]], groups)
    return known[groups]
