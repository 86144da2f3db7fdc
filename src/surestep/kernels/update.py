"""One rule's update for one group of parameters of any devices, dtypes and layouts."""

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from surestep._torch.tensors import layout_check, local_shard, versions
from surestep.kernels import backends, layout, reference
from surestep.kernels.interface import FREED, Operands
from surestep.kernels.planner import Part, plan_parts
from surestep.kernels.rules import GRIDS, Options, Rule, compute_dtype, slots
from surestep.kernels.tensor_list import TensorList

State = Mapping[str, Tensor]


def dense_shard(grad: Tensor) -> Tensor:
    shard = local_shard(grad)
    return shard if shard.layout == torch.strided else _densified(shard)


def _densified(sparse: Tensor) -> Tensor:
    dtype = compute_dtype(sparse.dtype)
    wide = backends.wide_dtype(sparse.device)
    if sparse.is_sparse and not sparse.is_coalesced() and dtype.to_real() != wide:
        # Repeated indices may add up past float32. The norm is finite then, so the sum must stay finite too.
        sparse = sparse.to(torch.promote_types(dtype, wide)).coalesce()
        limit = torch.finfo(dtype).max
        values = layout.writable_values(sparse)
        values.copy_(torch.where(values.isinf(), values, values.clamp(-limit, limit)))
    return sparse.to(dtype).to_dense()


def _real_row(param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
    param = local_shard(param)
    grad = dense_shard(grad)
    shards = {key: local_shard(value) for key, value in state.items() if isinstance(value, Tensor)}
    if not param.is_complex():
        return param, grad, shards
    if grad.is_conj() != param.is_conj():
        grad = (grad.conj() if param.is_conj() else grad).resolve_conj()
    return layout.real_view(param), layout.real_view(grad), {key: layout.real_view(t) for key, t in shards.items()}


def _real_rows(
    params: Sequence[Tensor], grads: TensorList, states: Sequence[State]
) -> tuple[Sequence[Tensor], TensorList, Sequence[State]]:
    with torch.no_grad():
        real_params, real_grads, real_states = zip(*map(_real_row, params, grads.tensors, states), strict=True)
    return real_params, TensorList(real_grads, fused=grads.fused), real_states


def _with_own_counters(tensors: list[Tensor]) -> list[int]:
    """Return the indices of enough tensors to reach every version counter."""
    before = versions(tensors)
    indices = []
    for index, tensor in enumerate(tensors):
        if versions([tensor])[0] == before[index]:
            increment_version(tensor)
            indices.append(index)
    return indices


def _require_memory(*operands: Operands) -> None:
    """The kernels check this too, but only after earlier parts have been updated."""
    for each in operands:
        if 0 in each.addresses and any(t.numel() and not (t.data_ptr() or t.is_meta) for t in each.tensors):
            raise RuntimeError(FREED)


class _Piece(NamedTuple):
    part: Part
    rule: Rule
    state_of: Callable[[Sequence[State]], list[Tensor]]
    addresses: list[int] | None  # Of the state. Subclasses may have none, and torch operations count their own writes.
    counted: list[int]


class Update:
    """Splits a group among backends once, and reuses that plan for as long as `rebind` succeeds.

    The caller has checked the state's devices, dtypes and shapes. Without `foreach`, torch operations take one tensor
    at a time.
    """

    def __init__(
        self, rule: Rule, params: Sequence[Tensor], grads: TensorList, states: Sequence[State], foreach: bool = True
    ) -> None:
        self._rule = rule
        self._foreach = foreach
        self._given_params = params
        self._plain = grads.plain_layout is not None and all(map(layout.is_plain, params))
        self._grad_layout = grads.plain_layout
        self._settings = (len(params), grads.fused, backends.settings())
        rules = [rule.fitted(param.dtype) for param in params]
        if not self._plain:
            params, grads, states = _real_rows(params, grads, states)
        self._params_match = layout_check(params)
        self._grads_match = layout_check(grads.tensors)
        # Checking five layouts per parameter would cost more than a small update. State whose storage is still alive,
        # at the same address, is the memory that was checked. Weak references let the user free or offload it.
        self._freed: list[object] = []
        self._watchers: list[object] = []
        traits = map(_trait, rules, params, grads.tensors, states, itertools.repeat(grads.fused))
        self._pieces = [
            self._piece(part, rules[part.indices[0]], states) for part in plan_parts(params, traits, None, foreach)
        ]
        self._calls: list[tuple[_Piece, Operands, Operands, Operands]] = []
        self._bind(params, grads, states)

    def _piece(self, part: Part, rule: Rule, states: Sequence[State]) -> _Piece:
        part.kernels.load_rule(rule)
        state_of = _flattener(list(slots(rule, part.dtype)))
        state = state_of(layout.pick(states, part.indices))
        if not all(type(tensor) is Tensor for tensor in state):
            return _Piece(part, rule, state_of, None, [])
        operands = Operands(state)
        _require_memory(operands)
        self._watchers += (weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in state)
        return _Piece(part, rule, state_of, operands.addresses, _with_own_counters(state))

    def rebind(
        self, rule: Rule, params: Sequence[Tensor], grads: TensorList, states: Sequence[State], foreach: bool = True
    ) -> bool:
        """Take the tensors for the next `apply`. Return False if they need a new plan."""
        if self._freed or foreach != self._foreach or rule is not self._rule:
            return False
        self._given_params = params
        try:
            if not (self._plain and grads.plain_layout is self._grad_layout):
                if self._settings != (len(params), grads.fused, backends.settings()):
                    return False
                if not self._plain:
                    params, grads, states = _real_rows(params, grads, states)
                if not self._grads_match(*grads.tensors):
                    return False
            return self._params_match(*params) and self._bind(params, grads, states)
        except (KeyError, TypeError, RuntimeError):  # State is missing, or is no longer a strided tensor.
            return False

    def _bind(self, params: Sequence[Tensor], grads: TensorList, states: Sequence[State]) -> bool:
        self._calls = []
        for piece in self._pieces:
            part, _, state_of, addresses, _ = piece
            state = state_of(layout.pick(states, part.indices))
            if addresses is not None and list(map(Tensor.data_ptr, state)) != addresses:
                return False
            weights = Operands(layout.pick(params, part.indices))
            gradients = grads.operands(part.indices)
            if part.fused or self._plain:
                _require_memory(weights, gradients)
            self._calls.append((piece, weights, gradients, Operands(state, addresses)))
        return True

    def unbind(self) -> None:
        self._calls = []

    def apply(self, options: Options, verdict: Tensor | None) -> None:
        # Keep no gradient alive.
        calls = self._calls
        self._calls = []
        for (part, rule, _, _, counted), params, grads, state in calls:
            local = verdict
            if verdict is not None and verdict.device != part.device:
                local = reference.moved(verdict, part.device, backends.wide_dtype(part.device))
            part.kernels.update_(params, grads, state, options, local)
            moved = () if rule.refinement is None else params.tensors
            increment_version([*moved, *map(state.tensors.__getitem__, counted)])
        if not self._plain and self._rule.refinement is not None:  # A DTensor counts apart from its shard.
            increment_version(self._given_params)


def _trait(rule: Rule, param: Tensor, grad: Tensor, state: State, fused: bool) -> tuple[bool, object]:
    own = {key: state[key] for key in slots(rule, param.dtype)}
    small = [own.pop(key) for key in ("step", GRIDS) if key in own]
    addressable = grad.dtype == param.dtype and layout.addressable(param, grad, *own.values())
    return fused and addressable and all(type(t) is Tensor and t.is_contiguous() for t in small), (grad.dtype, rule)


def _flattener(keys: list[str]) -> Callable[[Sequence[State]], list[Tensor]]:
    """Return a function that lists these entries of each state, one state after the other."""
    getter: Any = operator.itemgetter(*keys)
    if len(keys) == 1:
        return lambda states: list(map(getter, states))
    return lambda states: list(itertools.chain.from_iterable(map(getter, states)))
