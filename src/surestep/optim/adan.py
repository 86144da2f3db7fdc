"""Adan, with unscaling, clipping and skipping inside the update."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import surestep.kernels as kernels
from surestep._torch.optimizers import SkippingOptimizer, with_hooks_on_demand
from surestep.distributed.dtensors import placed_like
from surestep.gradients.norm import global_square_sums
from surestep.optim import adan_state
from surestep.optim.loading import load_uncast
from surestep.runtime.eager import eager
from surestep.runtime.interrupts import Turns, uninterrupted


@dataclasses.dataclass
class Measured:
    """What a guard knows of the gradients already, which spares a second read of them."""

    sums: Tensor | None
    max_norm: float
    divisor: Tensor | None
    # Either the factors for `max_norm`, once the host knows that the step is applied, or the device's flag.
    factors: Tensor | None
    skipped: Tensor | None
    # The optimizer sets this before its first write. An exception up to there has changed nothing.
    written: bool = False


class _GroupUpdate(NamedTuple):
    update: kernels.AdanUpdate
    options: kernels.AdanOptions
    gradients: kernels.TensorList
    max_norm: float  # 0 for none


class Adan(SkippingOptimizer):
    """Adaptive Nesterov momentum (Xie et al., arXiv 2208.06677), in one pass over the weights.

    `.grad` is left as it was. 16-bit weights get float32 state and a float32 master copy.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate, a number or a one-element tensor.
        betas: Decay rates of the gradient's mean, of its difference, and of the square.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        max_grad_norm: If positive, clip to this norm, taken over all groups, and skip when it is non-finite.
        no_prox: Decay as AdamW does, `θ·(1 − lr·λ)`, instead of dividing by `1 + lr·λ`.
        foreach: Whether torch operations, where they are used, take many tensors at a time.
        fused: None picks the fastest backend, True insists on a fused kernel, False uses torch operations.

    Example:
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = Adan([weight], lr=0.1, max_grad_norm=1.0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        no_prox: bool = False,
        foreach: bool = True,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "no_prox": no_prox,
            "foreach": foreach,
            "fused": fused,
            "format_version": adan_state.FORMAT_VERSION,
        }
        adan_state.check_options(defaults)
        self._forget()
        super().__init__(params, defaults)

    def _forget(self) -> None:
        self._updates: dict[int, kernels.AdanUpdate] = {}
        self._turns = Turns()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, unless one of its options is out of range."""
        super().add_param_group(param_group)
        try:
            adan_state.check_group(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def restart_opt(self) -> None:
        """Forget the moments and step counts, so that the next update is a first one."""
        for state in self.state.values():
            for key in ("step", *kernels.ADAN_MOMENTS):
                if key in state:
                    state[key].zero_()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state dict, or one from timm's, pytorch-optimizer's or the authors' Adan."""
        load_uncast(self, state_dict, lambda saved: adan_state.read_state_dict(saved, self.param_groups))

    @with_hooks_on_demand
    @eager
    def step(self, closure: Callable[[], Any] | None = None, *, measured: Measured | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss. Only a guard gives `measured`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        self._turns.take(True, self._step, measured)
        return loss

    def validate(self) -> None:
        """Raise now what `step` would raise for the present options, weights and gradients."""
        for group in self._planned():
            group.update.unbind()

    @uninterrupted
    def _step(self, measured: Measured | None) -> None:
        groups = self._planned()  # Everything that can fail comes before the first write.
        if not groups:
            return
        known = measured or self._measure(groups)
        verdicts = {} if known.factors is None else {known.max_norm: known.factors}
        limits = [min(group.max_norm or math.inf, known.max_norm) for group in groups]  # Each on the one global norm.
        if known.sums is not None or known.divisor is not None or known.skipped is not None:
            for limit in limits:
                if limit not in verdicts:
                    verdicts[limit] = groups[0].gradients.assess(known.sums, limit, known.divisor, known.skipped)
        known.written = True
        for group, limit in zip(groups, limits, strict=True):
            group.update.apply(group.options, verdicts.get(limit))

    def _measure(self, groups: list[_GroupUpdate]) -> Measured:
        sums = None
        if any(group.max_norm for group in groups):
            sums = global_square_sums(_joined([group.gradients for group in groups]))
        found_inf = getattr(self, "found_inf", None)  # GradScaler passes a plain 0 when it saw no gradient.
        skipped = found_inf if isinstance(found_inf, Tensor) else None
        return Measured(sums, math.inf, getattr(self, "grad_scale", None), None, skipped)

    def _planned(self) -> list[_GroupUpdate]:
        planned, with_state = [], len(self.state)
        try:
            for index, group in enumerate(self.param_groups):
                params = group["params"]
                grads = [grad for param in params if (grad := param.grad) is not None]
                if len(grads) < len(params):
                    params = [param for param in params if param.grad is not None]
                if grads:
                    options, listed = _options(group), _listed(params, grads, group["fused"] is not False)
                    update = self._bound_update(index, params, listed)
                    planned.append(_GroupUpdate(update, options, listed, float(group["max_grad_norm"] or 0)))
        except BaseException:
            while len(self.state) > with_state:
                self.state.popitem()
            raise
        return planned

    def _bound_update(self, index: int, params: list[Tensor], grads: kernels.TensorList) -> kernels.AdanUpdate:
        group = self.param_groups[index]
        foreach = group["foreach"] is not False
        states = list(map(self.state.__getitem__, params))
        update = self._updates.get(index)
        if update is None or not update.rebind(params, grads, states, foreach):
            for param, state in zip(params, states, strict=True):
                adan_state.prepare(param, state, group["fused"])
            update = self._updates[index] = kernels.AdanUpdate(params, grads, states, foreach)
        return update


def _listed(params: list[Tensor], grads: list[Tensor], fused: bool) -> kernels.TensorList:
    listed = kernels.TensorList(grads, fused=fused)
    if listed.plain_layout is not None:
        return listed
    # Tensor parallelism can leave a gradient unreduced, or sharded otherwise than its weight.
    return kernels.TensorList(list(map(placed_like, grads, params)), fused=fused)


def _joined(lists: list[kernels.TensorList]) -> kernels.TensorList:
    if len(lists) == 1:
        return lists[0]
    return kernels.TensorList([tensor for part in lists for tensor in part.tensors], fused=lists[0].fused)


def _options(group: dict[str, Any]) -> kernels.AdanOptions:
    lr, (beta1, beta2, beta3) = group["lr"], map(float, group["betas"])
    eps, decay, limit = float(group["eps"]), float(group["weight_decay"]), float(group["max_grad_norm"] or 0)
    rate = (0.0 if lr.numel() == 1 else math.nan) if isinstance(lr, Tensor) else (lr := float(lr))
    # A scheduler may have changed them. The full check, which words the error, is too slow for every step.
    sizes_fit = 0 <= rate < math.inf and 0 <= eps < math.inf and 0 <= decay < math.inf and limit >= 0
    if not (sizes_fit and 0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= beta3 < 1):
        adan_state.check_options(group)
    return kernels.AdanOptions(lr, beta1, beta2, beta3, eps, decay, bool(group["no_prox"]))
