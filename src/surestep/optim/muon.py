"""Muon for a model's hidden matrices, and AdamW for the rest."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

import surestep.formats as formats
from surestep._torch.ddp import ddp_keeps_ranks_alike
from surestep._torch.tensors import local_shard
from surestep.distributed.dtensors import ShardGroups
from surestep.distributed.matrices import shared_out
from surestep.distributed.ranks import Copies
from surestep.distributed.strategies.ddp import ddp_copies, ddp_in
from surestep.kernels import TensorList, layout, reference
from surestep.kernels.interface import FIRST_FACTOR, SECOND_FACTOR
from surestep.kernels.orthogonal import COEFFICIENTS, orthogonalise_
from surestep.kernels.rules import ADAMW, DESCENT, MOMENTUM, Options, Rule
from surestep.kernels.update import dense_shard
from surestep.optim import roles_v1
from surestep.optim.fused import FusedOptimizer, Group, Measured, Planned, Write, check_numbers, named_betas, rate_of
from surestep.optim.muon_groups import groups_for, listed, named_layout, role_of
from surestep.optim.roles import roles_in, vectors_in
from surestep.runtime.arguments import check_range, whole_number
from surestep.runtime.text import printable
from surestep.runtime.wrappers import plain_name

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
        weight_decay: Decoupled weight decay, of both. Given a model, gains and biases get none.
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
        defaults: Group = {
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
        defaults["decay_vectors"] = not models
        self._names: dict[Tensor, str] = {}
        self._vectors = {param for model in models for param in vectors_in(model) if param.dim() > 1}
        self._stated: set[Tensor] = set()
        self._layout_v1: list[list[Tensor]] = []
        super().__init__(self._groups(models, items) if models else items, defaults)
        self._copies = ddp_copies(models)
        self._wrappers = ddp_in(models)

    def _groups(self, models: list[nn.Module], items: list[Any]) -> list[Group]:
        if not all(isinstance(item, nn.Module | dict) for item in items):
            raise TypeError('Beside a model, put further parameters into a group: Muon([model, {"params": others}]).')
        stated = [{**item, "params": listed(item["params"])} for item in items if isinstance(item, dict)]
        self._stated = {param for group in stated for param in group["params"]}
        for position, model in reversed(list(enumerate(models))):
            prefix = f"{position}." if len(models) > 1 else ""
            named = {param: prefix + plain_name(model, name) for name, param in model.named_parameters()}
            self._names = named | self._names
        if not (self._names or self._stated):
            raise ValueError("Muon got a model without parameters.")
        self._layout_v1 = [list(group["params"]) for group in groups_for(models, stated, roles_v1.roles_in)]
        return groups_for(models, stated, roles_in)

    def sort_again(self, takes_muon: Mapping[Tensor, bool]) -> None:
        """Move a model's parameters between Muon and AdamW. `PipelineStep` calls this, since only it knows the head.

        Args:
            takes_muon: For each parameter, whether it takes Muon. It has no effect once there is state.
        """
        if self._names and not any(self.state.values()):
            now = {param: group["use_muon"] for group in self.param_groups[:2] for param in group["params"]}
            for group in self.param_groups[:2]:
                group["params"] = [
                    p for p in self._names if p in now and takes_muon.get(p, now[p]) == group["use_muon"]
                ]

    def sort_as_in(self, saved: dict[str, Any], params: Sequence[Tensor | None]) -> dict[str, Any]:
        """Assign a model's parameters to Muon and AdamW as a saved state has them. A step calls this as it loads.

        Args:
            saved: The state dict of a Muon.
            params: The live parameter for each of the saved ones, in their order, or None if there is none.

        Returns:
            That state, for a caller that matches it to the groups by itself.
        """
        saved = formats.upgraded(formats.MUON, saved)
        saved_roles = [role_of(group) for group in saved["param_groups"] for _ in group["params"]]
        roles = dict(zip(params, saved_roles, strict=True))
        own = [group for group in self.param_groups if self._stated.isdisjoint(group["params"])]
        homes = {role_of(group): group for group in reversed(own)} if self._names else {}
        for group in homes.values():
            moved = {
                param for param in group["params"] if param in roles and homes.get(roles[param], group) is not group
            }
            for param in (param for param in group["params"] if param in moved):
                homes[roles[param]]["params"] = [*homes[roles[param]]["params"], param]
            group["params"] = [param for param in group["params"] if param not in moved]
        return {key: value for key, value in saved.items() if key != "layout"}

    def state_dict(self) -> dict[str, Any]:
        """Return the state. For a model, it has the names in each group, so that loading restores the groups."""
        layout = {"layout": named_layout(self.param_groups, self._names)} if self._names else {}
        return {**super().state_dict(), **layout}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state, with its assignment of parameters to Muon and AdamW. If it does not fit, change nothing.

        Args:
            state_dict: That of this class, or of `torch.optim.Muon`.
        """
        state_dict = formats.upgraded(formats.MUON, state_dict)
        before = self.param_groups
        try:
            layout = self._layout_of(state_dict)
            if layout is not None and _ids(layout) != _ids(group["params"] for group in before):
                self.param_groups = [{**self.defaults, "params": params} for params in layout]
            super().load_state_dict(state_dict)
        except BaseException:
            self.param_groups = before
            raise

    def _layout_of(self, saved: dict[str, Any]) -> list[list[Tensor]] | None:
        """Return the parameters in each group of a state that was saved for the same model."""
        if not self._names or "layout" not in saved:
            return None
        if saved["layout"] == formats.POSITIONAL_LAYOUT:
            return self._positional_layout(saved.get("param_groups", ()))
        own = zip(named_layout(self.param_groups, self._names), self.param_groups, strict=True)
        by_name = {name: param for names, group in own for name, param in zip(names, group["params"], strict=True)}
        if sorted(name for names in saved["layout"] for name in names) != sorted(by_name):
            return None
        return [[by_name[name] for name in names] for names in saved["layout"]]

    def _positional_layout(self, groups: Sequence[Group]) -> list[list[Tensor]] | None:
        first = {param for params in self._layout_v1 for param in params}
        added = [
            group["params"] for group in self.param_groups if group["params"] and first.isdisjoint(group["params"])
        ]
        layout = [*map(list, self._layout_v1), *added]
        return layout if [len(group["params"]) for group in groups] == list(map(len, layout)) else None

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: vars(self)[name] for name in ("_names", "_vectors", "_stated", "_layout_v1")}
        return {**super().__getstate__(), **kept, "_copies": None, "_wrappers": []}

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
        if not isinstance(group["decay_vectors"], bool):
            raise ValueError(f"decay_vectors must be True or False, not {group['decay_vectors']!r}.")
        if group["use_muon"] not in (True, False, None):
            raise ValueError(f"use_muon must be True, False or None, not {group['use_muon']!r}.")
        for param in group.get("params", ()) if group["use_muon"] else ():
            if isinstance(param, Tensor) and param.dim() < 2 + bool(group.get("stacked")):
                raise ValueError(
                    f"Muon needs matrices, but a group with use_muon=True has a tensor of shape {list(param.shape)}. "
                    "Leave use_muon out, and it takes AdamW."
                )

    def add_param_group(self, param_group: Group) -> None:
        """Add a group.

        Args:
            param_group: A dict with "params", which may be a module, and any options, such as "use_muon".
        """
        if isinstance(param_group, dict) and isinstance(param_group.get("params"), nn.Module):
            param_group = {**param_group, "params": listed(param_group["params"])}
        if isinstance(param_group, dict) and "weight_decay" in param_group:  # It is meant for all that the group holds.
            param_group = {"decay_vectors": True, **param_group}
        super().add_param_group(param_group)
        if misplaced := {"betas", "eps"} & self.param_groups[-1].keys():
            self.param_groups.pop()
            name = min(misplaced)
            raise ValueError(f"Muon's groups have no option {name!r}. Write 'adamw_{name}'.")

    def _read_group(self, group: Group, current: Group) -> Group:
        return {key: value for key, value in group.items() if key != "eps"}  # torch's floor of the norm.

    def _plan_group(self, index: int, group: Group, known: TensorList | None) -> list[Planned]:
        matrices, others = _divided(group)
        options = self._options(group)
        mean = Options(options.lr, float(group["momentum"]), weight_decay=options.weight_decay)
        plan = self._plan((index, MOMENTUM), MOMENTUM, mean, matrices, group, known)
        if options.weight_decay and not group["decay_vectors"]:
            is_vector = [param.dim() < 2 or param in self._vectors for param in others]
            vectors = list(itertools.compress(others, is_vector))
            others = [param for param, flag in zip(others, is_vector, strict=True) if not flag]
            plan += self._plan((index, "vectors"), ADAMW, options._replace(weight_decay=0.0), vectors, group, known)
        return plan + self._plan((index, ADAMW), ADAMW, options, others, group, known)

    def _shared(self) -> Copies | None:
        """Under `no_sync` or `join`, the ranks have other gradients, or do not all step."""
        return self._copies if all(map(ddp_keeps_ranks_alike, self._wrappers)) else None

    def _writes(self, plan: list[Planned], verdicts: list[Tensor | None], known: Measured) -> list[Write]:
        """All directions are found before the first write, since finding them can run out of memory."""
        writes = super()._writes(plan, verdicts, known)
        for position, (planned, verdict) in enumerate(zip(plan, verdicts, strict=True)):
            if _takes_muon(planned.group, planned.params[0]):
                directions = TensorList(self._directions(planned, verdict, known.copies or self._shared()))
                writes.append(self._descent(position, planned, directions, planned.options, verdict))
        return writes

    @torch.no_grad()
    def _directions(self, planned: Planned, verdict: Tensor | None, copies: Copies | None) -> list[Tensor]:
        params = planned.params
        group = planned.group
        grads = list(map(dense_shard, planned.gradients.tensors))
        stacked = bool(group.get("stacked"))
        is_idle = ShardGroups(params).sum_(planned.gradients.square_sums(per_tensor=True).sum(1)) == 0
        floors = (is_idle * _IDLE_FLOOR).unbind()
        gains = [_gain(group, param.shape[stacked:]) for param in params]

        def orthogonal(wholes: list[list[Tensor]], at: list[int]) -> list[list[Tensor]]:
            matrices = [(m, i) for (whole,), i in zip(wholes, at, strict=True) for m in (whole if stacked else [whole])]
            own_floors = [floors[i] for _, i in matrices]
            own_gains = [gains[i] for _, i in matrices]
            orthogonalise_([matrix for matrix, _ in matrices], own_floors, own_gains, group["ns_steps"])
            return wholes

        # The new mean is μm + (1−μ)g, and Nesterov's mixes g into that again.
        kept = planned.options.beta1 ** (2 if group["nesterov"] else 1)
        mixed = _mixed([local_shard(self.state[param]["momentum_buffer"]) for param in params], grads, kept, verdict)
        found = shared_out(orthogonal, [[each] for each in mixed], [[param] for param in params], copies)
        return [_laid_out_like(shard, param) for (shard,), param in zip(found, params, strict=True)]


def _ids(layout: Iterable[list[Tensor]]) -> list[list[int]]:
    return [list(map(id, params)) for params in layout]


def _takes_muon(group: Mapping[str, Any], param: Tensor) -> bool:
    return param.dim() > 1 if group["use_muon"] is None else group["use_muon"]


def _divided(group: Group) -> tuple[list[Tensor], list[Tensor]]:
    if group["use_muon"] is not None:
        return (group["params"], []) if group["use_muon"] else ([], group["params"])
    matrices = [param for param in group["params"] if param.dim() > 1]
    return matrices, [param for param in group["params"] if param.dim() < 2]


def _gain(group: Group, shape: Sequence[int]) -> float:
    rows = shape[0]
    columns = max(1, math.prod(shape[1:]))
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
