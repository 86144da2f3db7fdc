"""Notices non-finite gradient norms without making the host wait, and names the culprit later."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep._torch.tensors import local_shard
from surestep.gradients.norm import global_square_sums
from surestep.runtime.text import printable

NamedParameters = Iterable[tuple[str, Tensor]]


class NonFiniteGradGuard:
    """Remembers on the device whether any gradient norm was non-finite. Ask it before each checkpoint.

    Example:
        >>> model, guard = torch.nn.Linear(2, 1), NonFiniteGradGuard()
        >>> guard.update(torch.tensor(0.5))  # What clip_grad_norm_ returned.
        >>> guard.raise_if_nonfinite(model.named_parameters)
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._updates = 0
        # Per device: the number of the first bad update, or 0. Moving a norm between devices could wait.
        self._first_bad: dict[torch.device, Tensor] = {}

    def update(self, total_norm: Tensor | float) -> None:
        """Record one step's norm, without reading it.

        Args:
            total_norm: The gradient norm, as `clip_grad_norm_` returned it.
        """
        if not isinstance(total_norm, Tensor):
            total_norm = torch.tensor(float(total_norm), dtype=torch.float64, device="cpu")
        finite = local_shard(total_norm.detach()).isfinite().all()
        self._updates += 1
        first_bad = ~finite * self._updates
        earlier = self._first_bad.get(finite.device)
        self._first_bad[finite.device] = first_bad if earlier is None else torch.where(earlier > 0, earlier, first_bad)

    def raise_if_nonfinite(self, named_parameters: Callable[[], NamedParameters]) -> None:
        """Raise a RuntimeError if a norm since the last call was non-finite, and start afresh either way.

        Args:
            named_parameters: A function such as `model.named_parameters`. It is called only to word the error.
        """
        if not callable(named_parameters):
            raise TypeError("Pass the function model.named_parameters itself, without calling it.")
        updates = self._updates
        marks = list(self._first_bad.values())
        self._reset()
        if not marks:
            return
        read = torch.stack([mark.to(marks[0].device) for mark in marks]).tolist()
        if first_bad := min(filter(None, read), default=0):
            when = f" The first bad norm came from update {first_bad} of {updates} since the last check."
            raise RuntimeError(_diagnosis(named_parameters(), when))


def raise_nonfinite_gradient_norm(named_parameters: NamedParameters) -> NoReturn:
    """Raise a RuntimeError that lists the parameters whose gradients are not finite.

    Args:
        named_parameters: Pairs of a name and a parameter, as `model.named_parameters()` gives them.
    """
    raise RuntimeError(_diagnosis(named_parameters, ""))


def _pairs(given: Any) -> NamedParameters:
    """Take a function, a dict or bare parameters too. Such a mix-up shows only now, and must not hide the error."""
    given = given() if callable(given) and not isinstance(given, Iterable) else given
    items = given.items() if hasattr(given, "items") else given
    return ((f"parameter {i}", item) if isinstance(item, Tensor) else item for i, item in enumerate(items))


def _diagnosis(named_parameters: NamedParameters, when: str) -> str:
    named = [(name, parameter.grad) for name, parameter in _pairs(named_parameters) if parameter.grad is not None]
    lines = []
    if named:
        sums = global_square_sums(kernels.TensorList([grad for _, grad in named]), per_tensor=True)
        for (name, grad), total in zip(named, sums.sum(1).tolist(), strict=True):
            if total - total != 0:
                lines.append(
                    f"\n  {printable(str(name))}: shape {list(grad.shape)}, holds {'NaN' if total != total else 'inf'}"
                )
    if lines:
        return f"The gradient norm is non-finite.{when} Parameters with non-finite gradients:{''.join(lines)}"
    return (
        f"The gradient norm is non-finite.{when} All gradients are finite now, so the cause was an earlier step in "
        "the checkpoint interval, or an overflow in the norm's reduction (stable=True avoids that)."
    )
