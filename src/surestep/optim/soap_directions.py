"""SOAP's arithmetic on whole matrices: Adam between two rotations, and the upkeep of the factors and bases."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep._torch.tensors import copy_each_, local_shard
from surestep.distributed.dtensors import from_shard
from surestep.distributed.matrices import shared_out
from surestep.kernels import TensorList, Update, eigenbases, layout, reference
from surestep.kernels.interface import FIRST_FACTOR, SECOND_FACTOR, SKIP
from surestep.kernels.orthogonal import batch_length
from surestep.kernels.rules import ADAM_DIRECTION, Options, compute_dtype
from surestep.optim.soap_state import Run, factor_shapes
from surestep.optim.state import State

# Gradients are limited to this share of the largest number, so that no rotation of them overflows.
_HEADROOM = 2.0**-18

Member = tuple[int, Run]  # The index of a parameter, and some of its matrices.
Runs = Sequence[tuple[Run, ...]]  # Those of each parameter.


class Work(NamedTuple):
    """For each parameter: its gradient, its state, and whether this step renews its bases."""

    grads: list[Tensor]
    states: list[State]
    is_due: list[bool]


class _Batch(NamedTuple):
    """Matrices of one shape that lie side by side in both buffers."""

    members: list[Member]
    gradients: Tensor
    directions: Tensor


class Workspace:
    """Two flat buffers for gradients of one device and dtype, in an order that brings equal shapes together."""

    def __init__(self, grads: Sequence[Tensor], runs: Runs, dtype: torch.dtype) -> None:
        self._made_for = _layout(grads, runs, dtype)
        dtype = compute_dtype(dtype)
        self._update: Update | None = None
        order = sorted(range(len(grads)), key=lambda index: [run.shape[1:] for run in runs[index]])
        sizes = [grads[index].numel() * (2 if dtype.is_complex else 1) for index in order]
        starts = dict(zip(order, itertools.accumulate(sizes, initial=0), strict=False))
        self._buffers = [grads[0].new_zeros(sum(sizes), dtype=dtype.to_real()) for _ in range(2)]
        views: list[list[Tensor]] = [list(grads), list(grads)]
        for own, buffer in zip(views, self._buffers, strict=True):
            for index, piece in zip(order, buffer.split(sizes), strict=True):
                own[index] = (piece.view(dtype) if dtype.is_complex else piece).view(grads[index].shape)
        self._gradients = TensorList(views[0])
        self._directions = TensorList(views[1])
        self._batches: list[_Batch] = []
        for member in ((index, run) for index in order for run in runs[index]):
            self._add(member, starts[member[0]] + member[1].start)

    def _add(self, member: Member, start: int) -> None:
        count, *shape = member[1].shape
        size = math.prod(shape)
        members = [member]
        if self._batches:
            last = self._batches[-1].gradients
            is_next = list(last.shape[1:]) == shape and last.storage_offset() + last.numel() == start
            if is_next and len(last) + count <= batch_length(last.device, size):
                members = [*self._batches.pop().members, member]
                start -= last.numel()
                count += len(last)
        views = (buffer[start : start + count * size].view(count, *shape) for buffer in self._buffers)
        self._batches.append(_Batch(members, *views))

    def fits(self, grads: Sequence[Tensor], runs: Runs, dtype: torch.dtype) -> bool:
        return self._made_for == _layout(grads, runs, dtype)

    def directions(self, work: Work, options: Options | None, verdict: Tensor | None) -> TensorList:
        """Update the state unless the verdict says skip, and return Adam's directions in the weights' own basis.

        A first step has no options. It only sets the factors and the bases, and returns the gradients.
        """
        if options is not None:
            self._advance(work.grads, work.states, options, verdict)
            self._renew(work.states, work.is_due, eigenbases.iterated)
            return self._directions
        if work.is_due[0]:
            self._load(work.grads, verdict)
            for batch in self._batches:
                _accumulate(batch, work.states, 0.0)
            self._renew(work.states, work.is_due, eigenbases.decomposed)
        return self._gradients

    def _advance(self, grads: list[Tensor], states: list[State], options: Options, verdict: Tensor | None) -> None:
        skipped = self._load(grads, verdict)
        fading: Tensor | float = math.sqrt(options.beta2)
        if skipped is not None:
            fading = torch.full_like(skipped, fading, dtype=self._buffers[0].dtype).masked_fill_(skipped, 1)
        bases = []
        for batch in self._batches:
            _accumulate(batch, states, fading)
            bases.append([(side[0], _stacked(batch.members, states, at, 2)) for at, side in _sides(batch.members)])
            _rotate_(batch.gradients, bases[-1], batch.directions)
        operands = (ADAM_DIRECTION, self._directions.tensors, self._gradients, states)
        if self._update is None or not self._update.rebind(*operands):
            self._update = Update(*operands)
        self._update.apply(options, None if verdict is None else reference.skipping(verdict[SKIP]))
        for batch, own in zip(self._batches, bases, strict=True):
            _rotate_(batch.directions, [(side, basis.mT) for side, basis in own], batch.gradients)

    def _load(self, grads: Sequence[Tensor], verdict: Tensor | None) -> Tensor | None:
        """Fill the first buffer with the clipped gradients, or on a skip with zeros. Return the skip flag."""
        flat = self._buffers[0]
        skipped = None
        if verdict is None:
            copy_each_(self._gradients.tensors, grads)
        else:
            dtype = torch.promote_types(compute_dtype(grads[0].dtype).to_real(), flat.dtype)
            factors = reference.moved(verdict, flat.device, dtype).unbind()
            if dtype == flat.dtype:
                copy_each_(self._gradients.tensors, grads)
                flat.mul_(factors[FIRST_FACTOR]).mul_(factors[SECOND_FACTOR])
            else:  # A wider gradient is clipped before it is narrowed.
                copy_each_(self._gradients.tensors, [g * factors[FIRST_FACTOR] * factors[SECOND_FACTOR] for g in grads])
            skipped = factors[SKIP].bool()
            flat.masked_fill_(skipped, 0)
        limit = torch.finfo(flat.dtype).max * _HEADROOM
        flat.nan_to_num_(math.nan, math.nan, math.nan).clamp_(-limit, limit)  # An infinity must not hide.
        return skipped

    def _renew(self, states: Sequence[State], is_due: Sequence[bool], method: eigenbases.Method) -> None:
        """Give the parameters that are due new bases, and carry Adam's moments over to them."""
        for batch in self._batches:
            members = [member for member in batch.members if is_due[member[0]]]
            if not members:
                continue
            views = [[_matrices(states[index][key], run) for index, run in members] for key in ADAM_DIRECTION.moments]
            mean, root = map(torch.cat, views)
            for at, (side, _, _) in _sides(members):
                old = _stacked(members, states, at, 2)
                new, order = eigenbases.renewed(method, _stacked(members, states, at, 1), old)
                mean = mean @ old.mT @ new if side else new.mT @ (old @ mean)
                root = root.gather(side + 1, order.unsqueeze(2 - side).expand_as(root))
                _unstack(_entries(members, states, at, 2), new)
            _unstack(views[0], mean)
            _unstack(views[1], root)


def over_shards(
    params: Sequence[Tensor], runs: Runs, work: Work, options: Options | None, verdict: Tensor | None
) -> TensorList:
    """Return the directions for DTensors. A matrix's gradient and state travel to one rank, and back."""
    dtype = params[0].dtype
    names = [[*ADAM_DIRECTION.moments, *factor_shapes(own)] for own in runs]
    shards = [
        [grad.to(torch.promote_types(grad.dtype, compute_dtype(dtype))), *(local_shard(state[key]) for key in keys)]
        for grad, state, keys in zip(work.grads, work.states, names, strict=True)
    ]

    def update(bundles: list[list[Tensor]], at: list[int]) -> list[list[Tensor]]:
        if not at:
            return []
        grads = [bundle[0] for bundle in bundles]
        states = [
            {"step": work.states[i]["step"], **dict(zip(names[i], bundle[1:], strict=True))}
            for i, bundle in zip(at, bundles, strict=True)
        ]
        space = Workspace(grads, [runs[i] for i in at], dtype)
        found = space.directions(Work(grads, states, [work.is_due[i] for i in at]), options, verdict)
        return [[direction, *bundle[1:]] for direction, bundle in zip(found.tensors, bundles, strict=True)]

    vectors = [index for index, own in enumerate(runs) if not own]
    matrices = [index for index, own in enumerate(runs) if own]
    patterns = [[params[i], *map(work.states[i].get, names[i])] for i in matrices]
    arrived = shared_out(
        lambda bundles, at: update(bundles, [matrices[i] for i in at]), [shards[i] for i in matrices], patterns, None
    )
    for index, bundle in zip(matrices, arrived, strict=True):
        copy_each_(shards[index][1:], bundle[1:])
    results = dict(zip(matrices + vectors, arrived + update([shards[i] for i in vectors], vectors), strict=True))
    return TensorList([from_shard(results[index][0], param) for index, param in enumerate(params)])


def _layout(grads: Sequence[Tensor], runs: Runs, dtype: torch.dtype) -> object:
    return [grad.shape for grad in grads], runs, dtype, grads[0].device


def _matrices(tensor: Tensor, run: Run) -> Tensor:
    return layout.real_view(tensor).view(-1)[run.start : run.start + math.prod(run.shape)].view(run.shape)


def _sides(members: list[Member]) -> enumerate[tuple[int, str, str]]:
    return enumerate(members[0][1].sides)


def _entries(members: list[Member], states: Sequence[State], at: int, key: int) -> list[Tensor]:
    return [states[index][run.sides[at][key]] for index, run in members]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _stacked(members: list[Member], states: Sequence[State], at: int, key: int) -> Tensor:
    return _joined(_entries(members, states, at, key))


def _unstack(tensors: list[Tensor], joined: Tensor) -> None:
    if joined is not tensors[0]:
        copy_each_(tensors, joined.split_with_sizes([tensor.size(0) for tensor in tensors]))


def _accumulate(batch: _Batch, states: Sequence[State], fading: Tensor | float) -> None:
    """L ← fading²·L + GGᵀ, and R alike. They are kept in units of a scale's square, so that they stay in range."""
    members, gradients, scratch = batch
    scales = [states[index][run.scale] for index, run in members]
    faded = _joined(scales) * fading
    peak = torch.abs(gradients, out=scratch).amax((1, 2), keepdim=True)
    scale = torch.maximum(peak, faded).clamp_(min=torch.finfo(peak.dtype).tiny)
    kept = faded.div_(scale).square_()
    torch.div(gradients, scale, out=scratch)
    pair = (scratch, scratch.mT)
    for at, (side, _, _) in _sides(members):
        factors = _entries(members, states, at, 1)
        _unstack(factors, _joined(factors).mul_(kept).baddbmm_(pair[side], pair[1 - side]))
    _unstack(scales, scale)


def _rotate_(matrices: Tensor, bases: list[tuple[int, Tensor]], scratch: Tensor) -> None:
    source = matrices
    target = scratch
    for side, basis in bases:
        torch.bmm(*((source, basis) if side else (basis.mT, source)), out=target)
        source, target = target, source
    if source is not matrices:
        matrices.copy_(source)
