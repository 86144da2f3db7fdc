"""AdamW, with unscaling, clipping and skipping inside the update."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from surestep.kernels.rules import ADAMW, ADAMW_8, AMSGRAD, AMSGRAD_8, GRIDS, Options, Rule, compute_dtype
from surestep.optim import state as states
from surestep.optim.fused import FusedOptimizer, Group, check_numbers, named_betas, rate_of
from surestep.optim.state import State

_RULES = {(False, 32): (ADAMW,), (True, 32): (AMSGRAD,), (False, 8): (ADAMW_8,), (True, 8): (AMSGRAD_8,)}
# Under the keys of codes, `torch.distributed.checkpoint` would cast one form into the other.
_DECODED = {name: f"decoded_{name}" for name in ADAMW_8.moments}


class AdamW(FusedOptimizer):
    """torch's AdamW in one pass over the weights, with its results and its state dicts.

    `.grad` is left as it was. 16-bit weights move as float32 ones do.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate, a number or a one-element tensor.
        betas: Decay rates of the gradient's mean and of its square.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        amsgrad: Divide by the largest mean square so far.
        maximize: Climb the gradient.
        max_grad_norm: If positive, clip to this norm, taken over all groups, and skip when it is non-finite.
        state_bits: 32, or 8 for moments of one byte each.
        foreach: Whether torch operations, where they are used, take many tensors at a time.
        fused: None picks the fastest backend, True insists on a fused kernel, False uses torch operations.
        capturable: Has no effect, since a step can always be captured in a CUDA graph.
        differentiable: Must be False.

    Example:
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = AdamW([weight], lr=0.1, weight_decay=0.0, max_grad_norm=1.0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float = 0.0,
        state_bits: int = 32,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "max_grad_norm": max_grad_norm,
            "state_bits": state_bits,
            "foreach": foreach,
            "fused": fused,
            "capturable": capturable,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def _rules(self, group: Group, param: Tensor) -> tuple[Rule, ...]:
        if (rules := _RULES.get((bool(group["amsgrad"]), group["state_bits"]))) is None:
            raise _wrong_bits(group)
        return rules

    def _options(self, group: Group) -> Options:
        beta1, beta2 = map(float, group["betas"])
        eps = float(group["eps"])
        decay = float(group["weight_decay"])
        return Options(rate_of(group), beta1, beta2, 0.0, eps, decay, bool(group["maximize"]))

    def _check(self, group: Group) -> None:
        betas = named_betas("betas", group["betas"], "AdamW takes two", (0.9, 0.999))
        check_numbers(group, {"epsilon (eps)": group["eps"]}, betas)
        if group["state_bits"] not in (8, 32):
            raise _wrong_bits(group)
        if group["differentiable"]:
            raise ValueError("A fused update cannot be differentiated. For differentiable=True, use torch's AdamW.")

    def _read_group(self, group: Group, current: Group) -> Group:
        """Whoever asked for 8 bits may not have the memory for 32."""
        return group | {"state_bits": min(group["state_bits"], current["state_bits"])}

    def _read_state(self, saved: State, saved_group: Group) -> State:
        return {key.removeprefix("decoded_"): value for key, value in saved.items()}

    def _converted(self, rule: Rule, param: Tensor, state: State, *, is_saved: bool) -> State:
        if GRIDS in state and is_saved and not (rule.is_coded and states.holds_codes_as_saved(param)):
            state = states.decoded_for(self._name, ADAMW_8, param, state)
        elif GRIDS in state and is_saved:
            state = state | {key: state[key].contiguous() for key in ADAMW_8.moments if key in state}
        elif GRIDS in state and not rule.is_coded:
            state = states.decoded(ADAMW_8, state)
        has = AMSGRAD if rule.is_coded else AMSGRAD_8
        wants = AMSGRAD_8 if rule.is_coded else AMSGRAD
        if not all(isinstance(state.get(key), Tensor) for key in has.moments[:2]):
            return state
        first, *others = (state[key].to(compute_dtype(param.dtype)) for key in has.moments if key in state)
        if rule.is_coded:
            others = [square.sqrt() for square in others]
            first = torch.where(others[0] == 0, 0.0, first / others[0])
        else:
            first = first * others[0]
            others = [root.square().clamp(max=torch.finfo(root.dtype).max) for root in others]
        kept = {key: value for key, value in state.items() if key not in has.moments}
        return kept | dict(zip(wants.moments, (first, *others), strict=False))

    def state_dict(self) -> dict[str, Any]:
        """Return the state as torch's AdamW has it, or else as any number of ranks can load it."""
        with self.register_state_dict_post_hook(_make_portable, prepend=True):
            return super().state_dict()


def _make_portable(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for key, state in saved["state"].items():
        if GRIDS in state and not states.holds_codes_as_saved(state[ADAMW_8.moments[0]]):
            plain = states.decoded(ADAMW_8, state)
            saved["state"][key] = {_DECODED.get(name, name): value for name, value in plain.items()}
        elif GRIDS not in state and isinstance(state.get("step"), Tensor):
            saved["state"][key] = state | {"step": state["step"].float()}


def _wrong_bits(group: Group) -> ValueError:
    return ValueError(f"state_bits must be 32 or 8, not {group['state_bits']!r}.")
