"""A parameter's state under a rule: creating it, bringing it into shape, and its form in a state dict."""

import copy
from typing import Any

import torch
from torch import Tensor

from surestep._torch.tensors import is_dtensor, local_shard, share_version_counter
from surestep.distributed.dtensors import from_shard, sharded_like, whole
from surestep.kernels import backends
from surestep.kernels.interface import CODE_BLOCK
from surestep.kernels.reference import coding
from surestep.kernels.reference.buckets import memory_order
from surestep.kernels.rules import GRIDS, LOW_BITS, MASTER, Rule, slots

State = dict[str, Any]


def prepare(owner: str, rule: Rule, param: Tensor, state: State, fused: bool | None) -> None:
    """Create what is missing of a parameter's state, and bring the rest to its device and dtypes."""
    if param.layout != torch.strided:
        raise ValueError(f"{owner} takes sparse gradients, but not a weight of layout {param.layout}. Make it dense.")
    if fused and backends.backend_name(param.device, param.dtype) == "torch":
        _, reason = backends.explain_choice(param.device, param.dtype)
        raise RuntimeError(
            f"fused=True, but {param.dtype} on {param.device} would get torch operations: {reason}. Pass fused=None "
            "to accept them."
        )
    conformed = _conformed(owner, rule, param, state, copy=False)
    if backends.capturing(param.device) and any(value is not state.get(key) for key, value in conformed.items()):
        raise RuntimeError(
            f"{owner}'s state cannot be created inside a CUDA graph, because every replay would reset it. Before "
            "capturing, run one step in which every parameter has a gradient."
        )
    state.update(conformed)


def loaded(owner: str, rules: tuple[Rule, ...], param: Tensor, saved: State) -> State:
    """Return a copy of saved state, as these rules keep it."""
    state: State = {}
    for rule in rules:
        state |= _conformed(owner, rule, param, saved, copy=True, counter=state.get("step"))
    return state | {
        key: copy.deepcopy(value) for key, value in saved.items() if key not in (*state, MASTER, LOW_BITS, GRIDS)
    }


def _conformed(
    owner: str, rule: Rule, param: Tensor, state: State, *, copy: bool, counter: Tensor | None = None
) -> State:
    param = param.detach()
    rule = rule.fitted(param.dtype)
    wanted = slots(rule, param.dtype)
    for key in wanted.keys() - {"step", GRIDS}:
        _check_shape(owner, key, state.get(key), param)
    result = {"step": _counter(state.get("step", 0), param.device, copy) if counter is None else counter}
    given = {**state, **_codes(owner, rule, param, state)} if rule.is_coded else state
    for key, dtype in list(wanted.items())[1:]:
        if (value := given.get(key)) is None:
            value = param.to(dtype) if key == MASTER else torch.zeros_like(param, dtype=dtype)
        elif rule.is_coded and key in (*rule.moments[:2], GRIDS):
            value = value.to(param.device, copy=copy)  # Blocks follow the codes' memory, so that keeps its order.
        elif copy or value.dtype != dtype or value.device != param.device:
            if key == LOW_BITS:  # DTensor's own division may gather the shards.
                value = from_shard(local_shard(value).long() * 256**dtype.itemsize // 256**value.itemsize, value)
            value = torch.empty_like(param, dtype=dtype).copy_(value.detach())
        if value is not state.get(key) and type(value) is Tensor and not value.is_inference():
            # They change together, and bumping five counters per parameter would slow a small update by a fifth.
            value = share_version_counter(value, result["step"])
        result[key] = value
    return result


def _counter(step: Any, device: torch.device, copy: bool) -> Tensor:
    if not isinstance(step, Tensor):
        return torch.full((), int(step), dtype=torch.int64, device=device)
    step = local_shard(step).to(device, torch.int64, copy=copy)
    return step.reshape(()) if step.dim() else step


def _check_shape(owner: str, key: str, value: Any, param: Tensor) -> None:
    if value is not None and not (
        isinstance(value, Tensor) and value.shape == param.shape and is_dtensor(value) == is_dtensor(param)
    ):
        found = f"a {type(value).__name__} of shape {list(getattr(value, 'shape', []))}"
        raise ValueError(
            f"{owner}'s state {key!r} is {found}, but its parameter is a {type(param).__name__} of shape "
            f"{list(param.shape)}. Use the state of the same model, or delete this parameter's state."
        )


def _codes(owner: str, rule: Rule, param: Tensor, state: State) -> State:
    """Return a coded rule's first two moments and their grids. They may be missing, or given as plain numbers."""
    names = rule.moments[:2]
    shard = local_shard(param)
    given = [state.get(name) for name in names]
    blocks = -(-shard.numel() // CODE_BLOCK)
    if all(value is None for value in given):
        return {GRIDS: torch.zeros(blocks, 3, dtype=torch.int16, device=param.device)}
    if GRIDS not in state and all(value is not None and value.is_floating_point() for value in given):
        pattern = torch.empty_like(shard, dtype=torch.int8)
        order = memory_order(pattern)
        signed, positive = (
            local_shard(state[name]).to(shard.device).float().permute(order).flatten() for name in names
        )
        *codes, grids = coding.encode(signed, positive, torch.full_like(signed, coding.NEAREST, dtype=torch.int64))
        return {name: _unflattened(code, pattern, param) for name, code in zip(names, codes, strict=True)} | {
            GRIDS: grids
        }
    _check_codes(owner, [*given, state.get(GRIDS)], blocks)
    return {}


def _check_codes(owner: str, found: list[Any], blocks: int) -> None:
    kinds = [getattr(value, "dtype", None) for value in found]
    if kinds != [torch.int8, torch.uint8, torch.int16] or found[-1].shape != (blocks, 3):
        raise ValueError(
            f"{owner}'s 8-bit state is incomplete, or was cast to another dtype. Move it with state_dict() and "
            "load_state_dict()."
        )


def _unflattened(flat: Tensor, pattern: Tensor, param: Tensor) -> Tensor:
    """Lay values out in the order of `pattern`'s memory, as this rank's part of `param`."""
    shard = torch.empty_like(pattern, dtype=flat.dtype)
    shard.permute(memory_order(pattern)).view(-1).copy_(flat)
    return from_shard(shard, param)


def decoded(rule: Rule, state: State) -> State:
    """Return live coded state with its moments as bfloat16, which holds them exactly."""
    names = rule.moments[:2]
    shards = [local_shard(state[name]) for name in names]
    order = memory_order(shards[0])
    signed, positive = (shard.permute(order).flatten() for shard in shards)
    values = coding.decode(signed, positive, state[GRIDS])
    plain = {name: _unflattened(v.bfloat16(), shards[0], state[name]) for name, v in zip(names, values, strict=True)}
    return {key: value for key, value in state.items() if key != GRIDS} | plain


def holds_codes_as_saved(tensor: Tensor) -> bool:
    """In a state dict, blocks run over the whole tensor in the order of its indices. Other layouts save numbers."""
    return not is_dtensor(tensor) and tensor.is_contiguous()


def decoded_for(owner: str, rule: Rule, param: Tensor, saved: State) -> State:
    """Decode a state dict's codes, and give each rank its part."""
    names = rule.moments[:2]
    for name in names:
        _check_shape(owner, name, saved.get(name), param)
    codes = {key: whole(saved[key]).contiguous() for key in (*names, GRIDS) if key in saved}
    _check_codes(owner, [codes.get(key) for key in (*names, GRIDS)], -(-param.numel() // CODE_BLOCK))
    plain = decoded(rule, {**saved, **codes})
    return plain | {name: sharded_like(plain[name], param) for name in names}
