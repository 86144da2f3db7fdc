"""The dense self-scaled Broyden method of Urbán, Stefanou and Pons (arXiv 2405.04230)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from surestep.optim.solvers.bfgs.curvature import Curvature, Pair
from surestep.optim.solvers.bfgs.products import dot_rows
from surestep.optim.solvers.bfgs.quasi_newton import QuasiNewton
from surestep.optim.solvers.flat import real_size, working_dtype
from surestep.optim.solvers.memory import require_room
from surestep.optim.solvers.options import ErrorTypes, default_max_eval
from surestep.runtime.records import from_stored


class SSBroyden(QuasiNewton):
    """Self-scaled Broyden: a dense quasi-Newton method for small models that must be fitted very precisely.

    It keeps an N × N matrix for N parameters, and on problems such as physics-informed networks reaches errors far
    below those of L-BFGS. It has the line search, the guarantees and the `result` of `LBFGS`, but no bounds.

    Args:
        params: Parameters or parameter groups. Groups may differ in `lr`.
        lr: The first step length that each iteration tries.
        max_iter: The most iterations in one step.
        max_eval: The most calls of the closure in one step. The default is `1.25 * max_iter`, and at least 25.
        tolerance_grad: Stop once no component of the gradient is larger. None goes on to the limit of precision.
        tolerance_change: Stop once the loss or the weights change by less. None goes on to the limit of precision.
        full_precision: Run the closure inside `full_precision()`, without TF32 or an enclosing autocast.
        back_away_from: Types of errors which, like `torch.linalg.LinAlgError`, only mark a trial point as a bad one.

    Raises:
        MemoryError: The matrix would not fit on the parameters' device.

    Example:
        >>> import torch
        >>> x = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
        >>> optimizer = SSBroyden([x], max_iter=100)
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        ...     loss.backward()
        ...     return loss
        >>> first_loss = optimizer.step(closure)
        >>> optimizer.result.loss < 1e-20
        True
    """

    _STATE_KEY = "inverse_hessian"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float | None = None,
        tolerance_change: float | None = None,
        *,
        full_precision: bool = True,
        back_away_from: ErrorTypes = (),
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": default_max_eval(max_iter) if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "full_precision": full_precision,
        }
        super().__init__(params, defaults, back_away_from)

    def _check_new_group(self) -> None:
        super()._check_new_group()
        if moving := [p for p in self._learning_rates() if p.requires_grad and not is_lazy(p)]:
            _require_room(sum(map(real_size, moving)), working_dtype(moving), moving[0].device)

    def _check_groups(self, groups: list[dict[str, Any]]) -> None:
        if any(group.get("bounds") is not None for group in groups):
            raise ValueError("SSBroyden has no bounds. Use LBFGS for a bounded problem.")
        super()._check_groups(groups)

    def _curvature(self, stored: dict[str, Any] | None, like: Tensor, bounded: bool) -> Curvature:
        if stored is not None:
            return from_stored(InverseHessian, stored)
        _require_room(len(like), like.dtype, like.device)
        return InverseHessian(matrix=like.new_zeros(len(like), len(like)))


@dataclass(eq=False, kw_only=True)
class InverseHessian(Curvature):
    matrix: Tensor

    KEYS: ClassVar = Curvature.KEYS | {"matrix": "matrix"}

    def direction(self, gradient: Tensor, room: tuple[Tensor, Tensor] | None) -> Tensor:
        return dot_rows(self.matrix, gradient).neg_()

    def learn(self, pair: Pair) -> None:
        predicted = pair.predicted_curvature
        if self.empty:
            self.matrix.zero_().fill_diagonal_(1)
            self.scale = pair.scale
            predicted = pair.ss * pair.yy / pair.sy**2
        image = dot_rows(self.matrix, pair.y)
        curvature = image.dot(pair.y).item()
        shrink = self.scale / pair.scale
        # Rounding, or a new loss, may have made the matrix useless.
        if not (0 < curvature < math.inf and 1e-15 < shrink < 1e15):
            self.forget()
            self.learn(pair)
            return
        tau, phi = self_scaling(b=predicted, h=shrink * curvature / pair.yy, size=len(image))

        # The update for the new `scale`, as a sum of signed squares so that the matrix stays exactly symmetric.
        keep = shrink / max(tau, 1e-15)
        terms = [
            (image, -keep / curvature),
            (pair.s / pair.sy - image / curvature, keep * phi * curvature),
            (pair.s, pair.yy / pair.sy**2),
        ]
        roots = torch.stack([vector * math.sqrt(abs(weight)) for vector, weight in terms])
        signed = torch.stack([root if weight > 0 else -root for root, (_, weight) in zip(roots, terms, strict=True)])
        self.matrix.addmm_(signed.T, roots, beta=keep)
        self.scale = pair.scale


def self_scaling(b: float, h: float, size: int) -> tuple[float, float]:
    """The scaling τ and the Broyden parameter φ, for b = sᵀH⁻¹s / yᵀs and h = yᵀHy / yᵀs."""
    a = b * h - 1
    rho_plus = min(1, 1 / b)
    if size == 1 or not 1e-12 < a < 1e12:  # With s parallel to Hy, φ multiplies zero. Take scaled BFGS.
        return rho_plus, 1.0
    rho_minus = min(1, h / ((1 + a) * (1 + math.sqrt(a / (1 + a)))))  # h·(1 - √(a/(1+a))), without cancellation
    theta = max((rho_minus - 1) / a, min(1 / rho_minus, (1 - b) / b))
    sigma = 1 + theta * a
    if sigma <= 0:
        return rho_plus, 1.0
    q = sigma ** (1 / (1 - size))
    tau = min(rho_plus * q, sigma) if theta <= 0 else rho_plus * min(q, 1 / theta)
    return tau, (1 - theta) / sigma


def _require_room(size: int, dtype: torch.dtype, device: torch.device) -> None:
    require_room(
        size * size * dtype.itemsize,
        device,
        f"SSBroyden needs a {size:,} × {size:,} matrix of {dtype}",
        "Use LBFGS, whose memory is linear in the parameters.",
    )
