"""Muon for a model's hidden matrices, and AdamW for the rest."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from surestep._torch.ddp import ddp_keeps_ranks_alike
from surestep._torch.tensors import local_shard
from surestep.distributed.dtensors import ShardGroups
from surestep.distributed.matrices import shared_out
from surestep.distributed.ranks import Copies
from surestep.distributed.replicas import ddp_copies, ddp_in
from surestep.kernels import TensorList, Update, layout, reference
from surestep.kernels.interface import FIRST_FACTOR, SECOND_FACTOR, SKIP
from surestep.kernels.orthogonal import COEFFICIENTS, orthogonalise_
from surestep.kernels.rules import ADAMW, DESCENT, MOMENTUM, Options, Rule
from surestep.kernels.update import densified
from surestep.optim.fused import FusedOptimizer, Group, Measured, Planned, check_numbers, named_betas, rate_of
from surestep.optim.roles import ENDS_MODEL, merged, roles_in
from surestep.runtime.arguments import check_range, whole_number
from surestep.runtime.text import printable
from surestep.runtime.wrappers import unwrapped

_ADJUSTMENTS = ("match_rms_adamw", "original", None)
# A matrix without a gradient would coast at full speed on its momentum. Below this norm it slows down, as torch's does.
_IDLE_FLOOR = 1e-7


class Muon(FusedOptimizer):
    """Orthogonalised momentum for hidden matrices and convolution kernels, and AdamW for everything else.

    Print it to see which parameter takes which. A group's `"use_muon"` overrides that.

    Args:
        model_or_params: A model, whose embeddings, head, norms and biases take AdamW. Or parameters or groups, of
            which all with two or more dimensions take Muon. A list may hold both models and groups.
        lr: The learning rate of both, a number or a one-element tensor.
        weight_decay: Decoupled weight decay, of both.
        momentum: The decay rate of the gradient's mean.
        nesterov: Mix the present gradient into the mean once more.
        ns_steps: How many Newton–Schulz rounds orthogonalise the mean.
        adjust_lr_fn: "match_rms_adamw" makes updates as large as AdamW's, so that its `lr` suits. Or "original".
        adamw_betas: AdamW's `betas`.
        adamw_eps: AdamW's `eps`.
        max_grad_norm: If positive, clip to this norm, taken over all groups, and skip when it is non-finite.

    Example:
        >>> print(Muon(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))))  # doctest: +ELLIPSIS
        Muon (
        Parameter Group 0
            Muon: 0.weight
        ...
        Parameter Group 1
            AdamW: 0.bias, 2.weight, 2.bias
        ...
    """

    def __init__(
        self,
        model_or_params: nn.Module | Iterable[nn.Module | Group] | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        max_grad_norm: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "max_grad_norm": max_grad_norm,
            "use_muon": None,
        }
        given: Any = model_or_params
        is_model = isinstance(given, nn.Module) and not isinstance(given, nn.ParameterList)
        items: Any = given if isinstance(given, Tensor | set) else [given] if is_model else list(given)
        models = [item for item in items if isinstance(item, nn.Module)] if isinstance(items, list) else []
        self._names: dict[Tensor, str] = {}
        super().__init__(self._groups(models, items) if models else items, defaults)
        self._copies, self._wrappers = ddp_copies(models), ddp_in(models)

    def _groups(self, models: list[nn.Module], items: list[Any]) -> list[Group]:
        if not all(isinstance(item, nn.Module | dict) for item in items):
            raise TypeError('Beside a model, put further parameters into a group: Muon([model, {"params": others}]).')
        stated = [{**item, "params": _listed(item["params"])} for item in items if isinstance(item, dict)]
        taken, roles = {param for group in stated for param in group["params"]}, list(map(roles_in, models))
        for position, found in reversed(list(enumerate(roles))):
            prefix = f"{position}." if len(models) > 1 else ""
            self._names = {param: prefix + name for param, name in found.names.items()} | self._names
        if not (self._names or taken):
            raise ValueError("Muon got a model without parameters.")
        ends = (getattr(unwrapped(model), ENDS_MODEL, True) for model in models)
        takes_muon = merged(found.sorted(ends_model=end) for found, end in zip(roles, ends, strict=True))
        stacks = {param for found in roles for param in found.stacks}

        def by_role(group: Group) -> list[Group]:
            divided: dict[tuple[bool, bool], list[Tensor]] = {}
            for param in group["params"]:
                is_stack = param in stacks
                divided.setdefault((is_stack or takes_muon.get(param, param.dim() > 1), is_stack), []).append(param)
            if "use_muon" in group or all(key == (p.dim() > 1, False) for key, ps in divided.items() for p in ps):
                return [group]
            return [
                {**group, "params": params, "use_muon": use, **({"stacked": True} if is_stack else {})}
                for (use, is_stack), params in divided.items()
            ]

        left = [param for param in takes_muon if param not in taken]
        own = [
            {"params": [p for p in left if takes_muon[p] == use and p not in stacks], "use_muon": use}
            for use in (True, False)
        ]
        experts = [{"params": stacked}] if (stacked := [param for param in left if param in stacks]) else []
        return own + [part for group in stated + experts for part in by_role(group)]

    def sort_again(self, takes_muon: Mapping[Tensor, bool]) -> None:
        """Move a model's parameters between the first two groups. Only the whole pipeline knows its head."""
        if self._names and not any(self.state.values()):
            now = {param: group["use_muon"] for group in self.param_groups[:2] for param in group["params"]}
            for group in self.param_groups[:2]:
                group["params"] = [
                    p for p in self._names if p in now and takes_muon.get(p, now[p]) == group["use_muon"]
                ]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_names": self._names, "_copies": None, "_wrappers": []}

    def __repr__(self) -> str:
        lines = []
        for index, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {index}")
            names = self._names | dict(zip(group["params"], group.get("param_names", ()), strict=False))
            for label, params in zip(("Muon", "AdamW"), _divided(group), strict=True):
                if params:
                    shown = (names.get(param) or f"<{'×'.join(map(str, param.shape))}>" for param in params)
                    lines.append(f"    {label}: {printable(', '.join(shown))}")
            lines += (f"    {key}: {group[key]}" for key in sorted(group.keys() - {"params", "param_names"}))
        return "\n".join([f"{self._name} (", *lines, ")"])

    def _rules(self, group: Group, param: Tensor) -> tuple[Rule, ...]:
        return (MOMENTUM, DESCENT) if _takes_muon(group, param) else (ADAMW,)

    def _options(self, group: Group) -> Options:
        beta1, beta2 = map(float, group["adamw_betas"])
        return Options(rate_of(group), beta1, beta2, 0.0, float(group["adamw_eps"]), float(group["weight_decay"]))

    def _check(self, group: Group) -> None:
        betas = named_betas("adamw_betas", group["adamw_betas"], "Muon takes two", (0.9, 0.95))
        check_numbers(group, {"adamw_eps": group["adamw_eps"]}, {"momentum": group["momentum"], **betas})
        check_range("ns_steps", whole_number("ns_steps", group["ns_steps"]), 1, below=100)
        if group["adjust_lr_fn"] not in _ADJUSTMENTS:
            raise ValueError(f'adjust_lr_fn must be "match_rms_adamw" or "original", not {group["adjust_lr_fn"]!r}.')
        if tuple(group.get("ns_coefficients", COEFFICIENTS)) != COEFFICIENTS:
            raise ValueError(f"This Muon's ns_coefficients are {COEFFICIENTS}. Leave them out, or use torch's Muon.")
        if group["use_muon"] not in (True, False, None):
            raise ValueError(f"use_muon must be True, False or None, not {group['use_muon']!r}.")
        for param in group.get("params", ()) if group["use_muon"] else ():
            if isinstance(param, Tensor) and param.dim() < 2 + bool(group.get("stacked")):
                raise ValueError(
                    f"Muon needs matrices, but a group with use_muon=True has a tensor of shape {list(param.shape)}. "
                    "Leave use_muon out, and it takes AdamW."
                )

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. Its `"params"` may be a module."""
        if isinstance(param_group, dict) and isinstance(param_group.get("params"), nn.Module):
            param_group = {**param_group, "params": _listed(param_group["params"])}
        super().add_param_group(param_group)
        if misplaced := {"betas", "eps"} & self.param_groups[-1].keys():
            self.param_groups.pop()
            raise ValueError(f"Muon's groups have no option {(name := min(misplaced))!r}. Write 'adamw_{name}'.")

    def _read_group(self, group: Group, current: Group) -> Group:
        return {key: value for key, value in group.items() if key != "eps"}  # torch's floor of the norm.

    def _plan_group(self, index: int, group: Group, known: TensorList | None) -> list[Planned]:
        (matrices, others), options = _divided(group), self._options(group)
        mean = Options(options.lr, float(group["momentum"]), weight_decay=options.weight_decay)
        return self._plan((index, MOMENTUM), MOMENTUM, mean, matrices, group, known) + self._plan(
            (index, ADAMW), ADAMW, options, others, group, known
        )

    def _shared(self) -> Copies | None:
        """Under `no_sync` or `join`, the ranks have other gradients, or do not all step."""
        return self._copies if all(map(ddp_keeps_ranks_alike, self._wrappers)) else None

    def _writes(
        self, plan: list[Planned], verdicts: list[Tensor | None], known: Measured
    ) -> list[tuple[Update, Options, Tensor | None]]:
        """All directions are found before the first write, since finding them can run out of memory."""
        writes = super()._writes(plan, verdicts, known)
        for position, (planned, verdict) in enumerate(zip(plan, verdicts, strict=True)):
            if _takes_muon(planned.group, planned.params[0]):
                directions = TensorList(self._directions(planned, verdict, known.copies or self._shared()))
                descent = self._bound((position, DESCENT), DESCENT, planned.params, directions, planned.group)
                writes.append(
                    (descent, planned.options, None if verdict is None else reference.skipping(verdict[SKIP]))
                )
        return writes

    @torch.no_grad()
    def _directions(self, planned: Planned, verdict: Tensor | None, copies: Copies | None) -> list[Tensor]:
        params, group = planned.params, planned.group
        grads = [local_shard(g) if g.layout == torch.strided else densified(g) for g in planned.gradients.tensors]
        stacked = bool(group.get("stacked"))
        is_idle = ShardGroups(params).sum_(planned.gradients.square_sums(per_tensor=True).sum(1)) == 0
        floors, gains = (is_idle * _IDLE_FLOOR).unbind(), [_gain(group, param.shape[stacked:]) for param in params]

        def orthogonal(wholes: list[Tensor], at: list[int]) -> list[Tensor]:
            matrices = [(m, i) for whole, i in zip(wholes, at, strict=True) for m in (whole if stacked else [whole])]
            own_floors, own_gains = [floors[i] for _, i in matrices], [gains[i] for _, i in matrices]
            orthogonalise_([matrix for matrix, _ in matrices], own_floors, own_gains, group["ns_steps"])
            return wholes

        # The new mean is μm + (1−μ)g, and Nesterov's mixes g into that again.
        kept = planned.options.beta1 ** (2 if group["nesterov"] else 1)
        mixed = _mixed([local_shard(self.state[param]["momentum_buffer"]) for param in params], grads, kept, verdict)
        return list(map(_laid_out_like, shared_out(orthogonal, mixed, params, copies), params))


def _listed(params: Any) -> list[Tensor]:
    found = params.parameters() if isinstance(params, nn.Module) else [params] if isinstance(params, Tensor) else params
    return [item[1] if isinstance(item, tuple) else item for item in found]


def _takes_muon(group: Mapping[str, Any], param: Tensor) -> bool:
    return param.dim() > 1 if group["use_muon"] is None else group["use_muon"]


def _divided(group: Group) -> tuple[list[Tensor], list[Tensor]]:
    if group["use_muon"] is not None:
        return (group["params"], []) if group["use_muon"] else ([], group["params"])
    return [param for param in group["params"] if param.dim() > 1], [
        param for param in group["params"] if param.dim() < 2
    ]


def _gain(group: Group, shape: Sequence[int]) -> float:
    rows, columns = shape[0], max(1, math.prod(shape[1:]))
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def _mixed(means: list[Tensor], grads: list[Tensor], kept: float, verdict: Tensor | None) -> list[Tensor]:
    @functools.cache
    def factors(device: torch.device, dtype: torch.dtype) -> tuple[Tensor | float, Tensor | float]:
        if verdict is None:
            return 1.0, 1 - kept
        moved = reference.moved(verdict, device, dtype.to_real())
        return moved[FIRST_FACTOR], moved[SECOND_FACTOR] * (1 - kept)

    def mix(mean: Tensor, grad: Tensor) -> Tensor:
        grad = grad if grad.itemsize >= mean.itemsize else grad.to(mean.dtype)  # A wider one is clipped first.
        first, second = factors(grad.device, grad.dtype)
        return (grad * first).mul_(second).add_(mean, alpha=kept).to(mean.dtype)

    return list(map(mix, means, grads))


def _laid_out_like(shard: Tensor, param: Tensor) -> Tensor:
    if layout.is_plain(param) and (shard.dtype, shard.stride()) == (param.dtype, param.stride()):
        return shard
    result = torch.empty_like(param)
    local_shard(result).copy_(shard)
    return result
