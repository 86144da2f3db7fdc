"""Adan's options and state: their checks, their creation, and reading them from state dicts."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

import surestep.kernels as kernels
from surestep._torch.tensors import is_dtensor, share_version_counter
from surestep.kernels import ADAN_MASTER, ADAN_MOMENTS, backends
from surestep.runtime.arguments import check_range

FORMAT_VERSION = 1

Group = dict[str, Any]
State = dict[str, Any]

# Options of other Adans that change the mathematics.
_UNSUPPORTED = ("caution", "maximize", "use_gc", "adanorm")


def check_options(options: Group) -> None:
    betas = options["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 3:
        raise ValueError(f"Adan takes three betas, such as (0.98, 0.92, 0.99), not {betas!r}.")
    limits = [
        ("learning rate (lr)", options["lr"], math.inf),
        ("epsilon (eps)", options["eps"], math.inf),
        ("weight_decay", options["weight_decay"], math.inf),
        ("max_grad_norm", 0 if options["max_grad_norm"] is None else options["max_grad_norm"], None),
        *((f"beta at index {index} of betas", beta, 1) for index, beta in enumerate(betas)),
    ]
    for name, value, below in limits:
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number, not {value!r}.")
        check_range(name, value, 0, below=below)


def check_group(group: Group) -> None:
    check_options(group)
    if unsupported := [option for option in _UNSUPPORTED if group.get(option)]:
        raise ValueError(f"This Adan has no option {unsupported[0]!r}. Leave it out of the parameter group.")
    if len(set(map(id, group["params"]))) < len(group["params"]):
        # torch has warned. A tied weight must not be updated twice, least of all by two threads.
        keep = sorted({id(param): index for index, param in reversed(list(enumerate(group["params"])))}.values())
        for key in {"params", "param_names"} & group.keys():
            group[key] = [group[key][index] for index in keep]


def prepare(param: Tensor, state: State, fused: bool | None) -> None:
    """Create what is missing of a parameter's state, and bring the rest to its device and compute dtype."""
    if param.layout != torch.strided:
        raise ValueError(f"Adan takes sparse gradients, but not a weight of layout {param.layout}. Make it dense.")
    if fused and kernels.backend_name(param.device, param.dtype) == "torch":
        _, reason = kernels.explain_choice(param.device, param.dtype)
        raise RuntimeError(
            f"fused=True, but {param.dtype} on {param.device} would get torch operations: {reason}. Pass fused=None "
            "to accept them."
        )
    conformed = _conformed(param, state, copy=False)
    if backends.capturing(param.device) and any(value is not state.get(key) for key, value in conformed.items()):
        raise RuntimeError(
            "Adan's state cannot be created inside a CUDA graph, because every replay would reset it. Before "
            "capturing, run one step in which every parameter has a gradient."
        )
    state.update(conformed)


def _conformed(param: Tensor, state: State, *, copy: bool) -> State:
    dtype, param = kernels.compute_dtype(param.dtype), param.detach()
    step = state.get("step", 0)
    if isinstance(step, Tensor):
        step = step.to(param.device, torch.int64, copy=copy)
        result = {"step": step.reshape(()) if step.dim() else step}
    else:
        result = {"step": torch.full((), int(step), dtype=torch.int64, device=param.device)}
    for key in ADAN_MOMENTS if dtype == param.dtype else (*ADAN_MOMENTS, ADAN_MASTER):
        value = state.get(key)
        if value is None:
            result[key] = param.to(dtype) if key == ADAN_MASTER else torch.zeros_like(param, dtype=dtype)
        elif not isinstance(value, Tensor) or value.shape != param.shape or is_dtensor(value) != is_dtensor(param):
            found = f"a {type(value).__name__} of shape {list(getattr(value, 'shape', []))}"
            raise ValueError(
                f"Adan's state {key!r} is {found}, but its parameter is a {type(param).__name__} of shape "
                f"{list(param.shape)}. Use the state of the same model, or delete this parameter's state."
            )
        elif copy or value.dtype != dtype or value.device != param.device:
            result[key] = torch.empty_like(param, dtype=dtype).copy_(value.detach())
        else:
            result[key] = value
        if result[key] is not value and type(result[key]) is Tensor and not result[key].is_inference():
            # They change together, and bumping five counters per parameter would slow a small update by a fifth.
            result[key] = share_version_counter(result[key], result["step"])
    return result


def _read_group(saved: Group, current: Group) -> Group:
    version = saved.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(f"This Adan state has format version {version}, from a newer surestep. Upgrade surestep.")
    if len(saved["params"]) != len(current["params"]):
        raise ValueError(
            f"A saved parameter group has {len(saved['params'])} parameters, but the optimizer's has "
            f"{len(current['params'])}. Build the optimizer as it was when the state was saved."
        )
    if unsupported := [option for option in _UNSUPPORTED if saved.get(option)]:
        raise ValueError(f"The saved Adan used {unsupported[0]}=True, which this one lacks. Set it to False to go on.")
    group = {**current, **saved, "format_version": FORMAT_VERSION}
    if "weight_decouple" in group:
        group["no_prox"] = group.pop("weight_decouple")
    # The choice of backend belongs to this machine, not to the checkpoint.
    group.update(foreach=current["foreach"], fused=current["fused"])
    for key in ("step", *_UNSUPPORTED):
        group.pop(key, None)
    check_options(group)
    return group


def _read_state(saved: State, group_step: Any, param: Tensor) -> State:
    state = dict(saved)
    if "previous_grad" in state:
        state["neg_pre_grad"] = state.pop("previous_grad")
    if missing := [key for key in ADAN_MOMENTS[:3] if key not in state]:
        raise ValueError(f"The saved state has no {missing[0]!r}, so it is not Adan's. Load it into its own optimizer.")
    # Other Adans count steps per group, and have no previous gradient for a parameter that has not yet moved.
    state.setdefault("step", group_step if "neg_pre_grad" in state else 0)
    known = ("step", *ADAN_MOMENTS, ADAN_MASTER)
    others = {key: copy.deepcopy(value) for key, value in state.items() if key not in known}
    return {**_conformed(param, state, copy=True), **others}


def read_state_dict(saved: dict[str, Any], current: list[Group]) -> tuple[list[Group], dict[Tensor, State]]:
    """Return a state dict's groups and its state by parameter, in today's format. Change nothing."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError("This is no optimizer state dict: it needs the keys 'state' and 'param_groups'.")
    if len(saved["param_groups"]) != len(current):
        raise ValueError(
            f"The saved state has {len(saved['param_groups'])} parameter groups, but the optimizer has {len(current)}. "
            "Build the optimizer as it was when the state was saved."
        )
    groups, states = [], {}
    for saved_group, group in zip(saved["param_groups"], current, strict=True):
        groups.append(_read_group(saved_group, group))
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            if saved["state"].get(key):
                states[param] = _read_state(saved["state"][key], saved_group.get("step", 0), param)
    return groups, states
