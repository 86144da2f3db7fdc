"""Adan, with unscaling, clipping and skipping inside the update."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from surestep.kernels.rules import ADAN, Options, Rule
from surestep.optim.fused import FusedOptimizer, Group, check_numbers, named_betas, rate_of
from surestep.optim.state import State


class Adan(FusedOptimizer):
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
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = Adan([weight], lr=0.1, max_grad_norm=1.0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000])
    """

    _UNSUPPORTED = ("caution", "maximize", "use_gc", "adanorm")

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
        }
        super().__init__(params, defaults)

    def restart_opt(self) -> None:
        """Forget the moments and step counts, so that the next update is a first one."""
        for state in self.state.values():
            for key in ("step", *ADAN.moments):
                if key in state:
                    state[key].zero_()

    def _rules(self, group: Group, param: Tensor) -> tuple[Rule, ...]:
        return (ADAN,)

    def _options(self, group: Group) -> Options:
        beta1, beta2, beta3 = map(float, group["betas"])
        eps = float(group["eps"])
        decay = float(group["weight_decay"])
        return Options(rate_of(group), beta1, beta2, beta3, eps, decay, bool(group["no_prox"]))

    def _check(self, group: Group) -> None:
        betas = named_betas("betas", group["betas"], "Adan takes three", (0.98, 0.92, 0.99))
        check_numbers(group, {"epsilon (eps)": group["eps"]}, betas)

    def _read_group(self, group: Group, current: Group) -> Group:
        if "weight_decouple" in group:
            group["no_prox"] = group.pop("weight_decouple")
        return group

    def _read_state(self, saved: State, saved_group: Group) -> State:
        """Other Adans count steps per group, and have no previous gradient for a parameter that has not yet moved."""
        state = {"neg_pre_grad" if key == "previous_grad" else key: value for key, value in saved.items()}
        return {"step": saved_group.get("step", 0) if "neg_pre_grad" in state else 0, "neg_pre_grad": None, **state}
