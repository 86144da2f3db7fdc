"""Muon's parameter groups: making them from models, and taking over those of a saved state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from surestep.optim.fused import Group
from surestep.optim.roles import ENDS_MODEL, Roles, merged
from surestep.runtime.wrappers import unwrapped


def listed(params: Any) -> list[Tensor]:
    found = params.parameters() if isinstance(params, nn.Module) else [params] if isinstance(params, Tensor) else params
    return [item[1] if isinstance(item, tuple) else item for item in found]


def groups_for(models: Sequence[nn.Module], stated: list[Group], roles_in: Callable[[nn.Module], Roles]) -> list[Group]:
    """Return a group for Muon and one for AdamW, then the user's, divided by role, and last one for any experts."""
    taken = {param for group in stated for param in group["params"]}
    roles = list(map(roles_in, models))
    ends = (getattr(unwrapped(model), ENDS_MODEL, True) for model in models)
    takes_muon = merged(found.sorted(ends_model=end) for found, end in zip(roles, ends, strict=True))
    stacks = {param for found in roles for param in found.stacks}

    def by_role(group: Group) -> list[Group]:
        divided: dict[tuple[bool, bool], list[Tensor]] = {}
        for param in group["params"]:
            is_stack = param in stacks
            divided.setdefault((is_stack or takes_muon.get(param, param.dim() > 1), is_stack), []).append(param)
        if "use_muon" in group or all(key == (p.dim() > 1, False) for key, ps in divided.items() for p in ps):
            return [dict(group)]
        return [
            {**group, "params": params, "use_muon": use, **({"stacked": True} if is_stack else {})}
            for (use, is_stack), params in divided.items()
        ]

    left = [param for param in takes_muon if param not in taken]
    own = [
        {"params": [p for p in left if takes_muon[p] == use and p not in stacks], "use_muon": use}
        for use in (True, False)
    ]
    stacked = [param for param in left if param in stacks]
    experts = [{"params": stacked}] if stacked else []
    return own + [part for group in stated + experts for part in by_role(group)]


def named_layout(groups: Sequence[Group], names: Mapping[Tensor, str]) -> list[list[str]]:
    """Return the names in each group. Tensors beside the models are numbered."""
    outside = [param for group in groups for param in group["params"] if param not in names]
    all_names = {**names, **{param: f"<{index}>" for index, param in enumerate(outside)}}
    return [[all_names[param] for param in group["params"]] for group in groups]


def role_of(group: Mapping[str, Any]) -> tuple[Any, bool]:
    return group.get("use_muon"), bool(group.get("stacked"))
