"""Derivatives by repeated backward passes, which work for any operation."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep.calculus import layer_norm
from surestep.calculus.jets import LAPLACIAN, Key

# Above so many outputs for each row, two passes for them all are cheaper than one pass for each.
_MOST_OUTPUTS = 8


def _gradient(value: Tensor | None, x: Tensor, seed: Tensor | None = None) -> Tensor | None:
    if value is None or not value.requires_grad:
        return None
    seed = torch.ones_like(value) if seed is None else seed
    return torch.autograd.grad(value, x, seed, create_graph=True, allow_unused=True)[0]


def _of_one_output(y: Tensor, x: Tensor, keys: Iterable[Key]) -> dict[Key, Tensor | None]:
    """Each pass gives the next derivative by all columns."""
    found: dict[Key, Tensor | None] = {(): y}
    gradients = {}
    for key in keys:
        lower = key[:-1]
        if lower not in gradients:
            gradients[lower] = _gradient(found[lower], x)
        gradient = gradients[lower]
        found[key] = None if gradient is None else gradient[:, key[-1]]
    return found


def _of_all_outputs(y: Tensor, x: Tensor, keys: Iterable[Key]) -> dict[Key, Tensor | None]:
    """A backward pass is linear in its seed, so its own backward pass gives one derivative of all outputs."""
    found: dict[Key, Tensor | None] = {(): y}
    seed = torch.zeros_like(y).requires_grad_()
    gradients = {}
    for key in keys:
        lower = key[:-1]
        if lower not in gradients:
            gradients[lower] = _gradient(found[lower], x, seed)
        gradient = gradients[lower]
        found[key] = None if gradient is None else _gradient(gradient[:, key[-1]], seed)
    return found


def steps_for(wanted: Iterable[Key], columns: int) -> list[Key]:
    """Return the derivatives to take, each after the one that it is taken of."""
    plain = [each for key in wanted for each in (_diagonal(columns) if key == LAPLACIAN else [key])]
    return sorted({key[:length] for key in plain for length in range(1, len(key) + 1)})


def _diagonal(columns: int) -> list[Key]:
    return [(column, column) for column in range(columns)]


def differentiate(y: Tensor, x: Tensor, path: Iterable[Any], wanted: Sequence[Key]) -> dict[Key, Tensor]:
    """Return those of the wanted derivatives that are not zero throughout."""
    if y.is_complex():
        pairs = differentiate(torch.stack([y.real, y.imag], -1), x, path, wanted)
        return {key: torch.complex(*pair.unbind(-1)) for key, pair in pairs.items()}
    keys = steps_for(wanted, x.shape[1])
    outputs = math.prod(y.shape[1:])
    with layer_norm.exact_backward(path):
        if outputs == 1:
            found = _of_one_output(y, x, keys)
        elif 1 < outputs <= _MOST_OUTPUTS:
            each = [_of_one_output(column, x, keys) for column in y.flatten(1).unbind(1)]
            found = {key: _stacked([one[key] for one in each]) for key in keys}
        else:
            found = _of_all_outputs(y, x, keys)
    if LAPLACIAN in wanted:
        terms = [term for key in _diagonal(x.shape[1]) if (term := found[key]) is not None]
        found[LAPLACIAN] = functools.reduce(torch.add, terms) if terms else None
    return {key: value.reshape(y.shape) for key in wanted if (value := found[key]) is not None}


def _stacked(columns: Sequence[Tensor | None]) -> Tensor | None:
    like = next((column for column in columns if column is not None), None)
    if like is None:
        return None
    return torch.stack([torch.zeros_like(like) if column is None else column for column in columns], 1)
