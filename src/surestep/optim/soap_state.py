"""How SOAP cuts a parameter into matrices, and the factors and bases that it keeps for them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.distributed.dtensors import sharded_along
from surestep.kernels.rules import ADAM_DIRECTION, compute_dtype
from surestep.optim.fused import Group
from surestep.optim.state import State

_SIDES = ("left", "right")


class Run(NamedTuple):
    """Matrices of one shape that follow each other in a parameter. They share the entries of its state."""

    start: int
    shape: tuple[int, int, int]  # Their number, rows and columns.
    scale: str
    sides: tuple[tuple[int, str, str], ...]  # For each side with a factor: 0 or 1, and the keys of factor and basis.


def runs_of(group: Group, param: Tensor) -> tuple[Run, ...]:
    """Return the matrices that have a factor. A complex number is two columns."""
    shapes = group["shapes"] or (param.shape,)
    return _runs(tuple(map(tuple, shapes)), 2 if param.is_complex() else 1, group["max_precondition_dim"])


@functools.cache
def _runs(shapes: tuple[tuple[int, ...], ...], width: int, limit: int) -> tuple[Run, ...]:
    runs: list[Run] = []
    start = 0
    for shape, same in itertools.groupby(shapes):
        count = len(list(same))
        if len(shape) > 1 and all(shape):
            lengths = (shape[0], math.prod(shape[1:]) * width)
            sides = tuple(
                (side, f"{name}_factor_{len(runs)}", f"{name}_basis_{len(runs)}")
                for side, name in enumerate(_SIDES)
                if 1 < lengths[side] <= limit
            )
            if sides:
                runs.append(Run(start, (count, *lengths), f"scale_{len(runs)}", sides))
        start += count * math.prod(shape) * width
    return tuple(runs)


def check_shapes(shapes: object, params: Sequence[Tensor]) -> None:
    if shapes is None:
        return
    if not isinstance(shapes, list | tuple) or not all(
        isinstance(shape, list | tuple) and all(isinstance(size, int) and size >= 0 for size in shape)
        for shape in shapes
    ):
        raise TypeError(f'"shapes" must be a list of shapes, such as [(16, 32), (8, 8)], not {shapes!r}.')
    total = sum(map(math.prod, shapes))
    for param in params:
        if isinstance(param, Tensor) and param.numel() != total:
            raise ValueError(
                f'The "shapes" of a group hold {total} elements, but one of its parameters has shape '
                f"{list(param.shape)}. Give each weight that is cut differently a group of its own."
            )


def factor_shapes(runs: Sequence[Run]) -> dict[str, tuple[int, int, int]]:
    """Return the entries of a parameter's state beside Adam's."""
    found = {}
    for run in runs:
        found[run.scale] = (run.shape[0], 1, 1)
        for side, *keys in run.sides:
            found |= dict.fromkeys(keys, (run.shape[0], run.shape[side + 1], run.shape[side + 1]))
    return found


def conformed(group: Group, param: Tensor, state: State) -> State:
    """Return the state with its factors, new ones if it has taken no step, on the parameter's device and ranks."""
    check_shapes(group["shapes"], [param])
    wanted = factor_shapes(runs_of(group, param))
    given = {key: value for key, value in state.items() if str(key).startswith(("scale_", *_SIDES))}
    result = {key: value for key, value in state.items() if key not in given}
    dtype = compute_dtype(param.dtype).to_real()
    if {key: getattr(value, "shape", None) for key, value in given.items()} != wanted:
        if given and state["step"].item():
            raise ValueError(
                f"SOAP's factors for a parameter of shape {list(param.shape)} do not fit its group's "
                'max_precondition_dim and "shapes". Keep both as they were, or delete the parameter\'s state.'
            )
        given = {key: torch.zeros(shape, dtype=dtype, device=param.device) for key, shape in wanted.items()}
        for basis in (value for key, value in given.items() if "basis" in key):
            basis.diagonal(dim1=1, dim2=2).fill_(1)
    for key in wanted:
        result[key] = sharded_along(1, given[key], param).to(param.device, dtype).contiguous()
    return result | {key: state[key].contiguous() for key in ADAM_DIRECTION.moments}
