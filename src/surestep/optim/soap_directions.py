"""SOAP's arithmetic on whole matrices: Adam between two rotations, and the upkeep of the factors and bases."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep._torch.tensors import copy_each_
from surestep.kernels import TensorList, Update, eigenbases, layout, reference
from surestep.kernels.interface import SKIP
from surestep.kernels.orthogonal import batch_length
from surestep.kernels.rules import ADAM_DIRECTION, Options
from surestep.optim.soap_state import Run
from surestep.optim.state import State
from surestep.runtime.precision import autocast_suspended

# Gradients are limited to this share of the largest number, so that no rotation of them overflows.
_HEADROOM = 2.0**-18
# Only a factor's lower triangle counts. It is updated in up to four strips, of at least this many rows.
_STRIP = 128

Member = tuple[int, Run]  # The index of a parameter, and some of its matrices.


class _Side(NamedTuple):
    is_right: int
    factors: Tensor
    bases: Tensor
    inverses: Tensor  # A transposed view of the bases.
    strips: list[tuple[Tensor, Tensor, Tensor]]  # Rows of the factors, and the two matrices whose product they add.


class _Batch(NamedTuple):
    """Matrices of one shape that lie side by side in both buffers."""

    members: list[Member]
    gradients: Tensor
    directions: Tensor
    sides: list[_Side]
    scales: Tensor
    peaks: Tensor  # Room for a number per matrix.


class Workspace:
    """Two flat buffers for plain tensors of one device and dtype, in an order that brings equal shapes together.

    It stacks the factors and bases of equal shapes, and leaves views of the stacks in the states until `release`.
    """

    def __init__(self, states: list[State], runs: Sequence[tuple[Run, ...]]) -> None:
        self._states = states
        self._update: Update | None = None
        self._views: list[tuple[State, str]] = []
        self._addresses: list[tuple[State, str, int]] = []
        means = [state["exp_avg"] for state in states]
        order = sorted(range(len(states)), key=lambda index: [run.shape[1:] for run in runs[index]])
        sizes = [layout.real_view(means[index]).numel() for index in order]
        self._buffers = [layout.real_view(means[0]).new_zeros(sum(sizes)) for _ in range(2)]
        pieces = (dict(zip(order, buffer.split(sizes), strict=True)) for buffer in self._buffers)
        self._gradients, self._directions = (
            TensorList([own[index].view(mean.dtype).view(mean.shape) for index, mean in enumerate(means)])
            for own in pieces
        )
        starts = dict(zip(order, itertools.accumulate(sizes, initial=0), strict=False))
        members = [(index, run) for index in order for run in runs[index]]
        self._scales = self._stacked(members, [run.scale for _, run in members]) if members else torch.empty(0)
        self._peaks = torch.empty_like(self._scales)
        self._batches = []
        done = 0
        for start, own in _neighbours(members, starts, means[0].device):
            shape = (sum(run.shape[0] for _, run in own), *own[0][1].shape[1:])
            gradients, directions = (buffer[start : start + math.prod(shape)].view(shape) for buffer in self._buffers)
            sides = [self._side(own, at, directions) for at in range(len(own[0][1].sides))]
            rows = slice(done, done + shape[0])
            self._batches.append(_Batch(own, gradients, directions, sides, self._scales[rows], self._peaks[rows]))
            done = rows.stop

    def _side(self, members: list[Member], at: int, scaled: Tensor) -> _Side:
        is_right, factor_keys, basis_keys = zip(*(run.sides[at] for _, run in members), strict=True)
        bases = self._stacked(members, basis_keys)
        factors = self._stacked(members, factor_keys)
        scaled = scaled.mT if is_right[0] else scaled
        size = scaled.size(1)
        height = max(_STRIP, -(-size // 4))
        strips = [
            (
                factors[:, top : top + height, : top + height],
                scaled[:, top : top + height],
                scaled[:, : top + height].mT,
            )
            for top in range(0, size, height)
        ]
        return _Side(is_right[0], factors, bases, bases.mT, strips)

    def _stacked(self, members: list[Member], keys: Sequence[str]) -> Tensor:
        entries = [(self._states[index], key) for (index, _), key in zip(members, keys, strict=True)]
        tensors = [state[key] for state, key in entries]
        stack = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        for (state, key), view in zip(entries, stack.split(list(map(len, tensors))), strict=True):
            if len(tensors) > 1:
                state[key] = _with_own_storage(view)
                self._views.append((state, key))
            self._addresses.append((state, key, view.data_ptr()))
        return stack

    def holds(self, states: list[State]) -> bool:
        """Whether the stacks are still what these states hold."""
        return all(map(operator.is_, states, self._states)) and all(
            key in state and state[key].data_ptr() == address for state, key, address in self._addresses
        )

    @torch.inference_mode(False)
    def release(self) -> None:
        """Or a parameter that gets no more gradients would keep a whole stack alive."""
        for state, key in self._views:
            if key in state:
                state[key] = state[key].clone()

    def directions(
        self, grads: list[Tensor], is_due: list[bool], options: Options | None, verdict: Tensor | None
    ) -> TensorList:
        """Update the state unless the verdict says skip, and return Adam's directions in the weights' own basis.

        A first step has no options. It only sets the factors and the bases, and returns the gradients.
        """
        applied = self._load(grads, verdict)
        if options is None:
            if is_due[0]:
                self._accumulate(0.0)
                self._renew(is_due, eigenbases.decomposed)
            return self._gradients
        fading = math.sqrt(options.beta2)
        self._accumulate(fading if applied is None else fading**applied)
        for batch in self._batches:
            _rotate_(batch.gradients, batch.sides, batch.directions, is_back=False)
        operands = (ADAM_DIRECTION, self._directions.tensors, self._gradients, self._states)
        if self._update is None or not self._update.rebind(*operands):
            self._update = Update(*operands)
        self._update.apply(options, None if verdict is None else reference.skipping(verdict[SKIP]))
        for batch in self._batches:
            _rotate_(batch.directions, batch.sides, batch.gradients, is_back=True)
        if any(is_due):
            self._renew(is_due, eigenbases.iterated)
        return self._directions

    def _load(self, grads: list[Tensor], verdict: Tensor | None) -> Tensor | None:
        """Fill the first buffer with the clipped gradients and return 1, or on a skip with zeros and return 0."""
        flat = self._buffers[0]
        limit = torch.finfo(flat.dtype).max * _HEADROOM
        if verdict is None:
            copy_each_(self._gradients.tensors, grads)
            flat.nan_to_num_(math.nan, math.nan, math.nan).clamp_(-limit, limit)  # An infinity must not hide.
            return None
        dtype = torch.promote_types(grads[0].dtype, flat.dtype).to_real()
        _, first, second, skip = reference.moved(verdict, flat.device, dtype).unbind()
        applied = 1 - skip
        if dtype != flat.dtype:  # A wider gradient is clipped before it is narrowed.
            copy_each_(self._gradients.tensors, [grad * first * second for grad in grads])
            flat.mul_(applied)
        else:
            copy_each_(self._gradients.tensors, grads)
            flat.mul_(first).mul_(second * applied)
        flat.nan_to_num_().clamp_(-limit, limit)
        return applied

    def _accumulate(self, fading: Tensor | float) -> None:
        """L ← fading²·L + GGᵀ, and R alike. They are kept in units of a scale's square, so that they stay in range."""
        if not self._batches:
            return
        torch.abs(self._buffers[0], out=self._buffers[1])
        for batch in self._batches:
            torch.amax(batch.directions, (1, 2), keepdim=True, out=batch.peaks)
        faded = self._scales * fading
        torch.maximum(self._peaks, faded, out=self._scales).clamp_(min=torch.finfo(faded.dtype).tiny)
        torch.div(faded, self._scales, out=self._peaks).square_()
        for batch in self._batches:
            torch.div(batch.gradients, batch.scales, out=batch.directions)
            for side in batch.sides:
                for strip, first, second in side.strips:
                    strip.mul_(batch.peaks).baddbmm_(first, second)

    def _renew(self, is_due: list[bool], method: eigenbases.Method) -> None:
        """Give the parameters that are due new bases, and carry Adam's moments over to them."""
        parts = [part for batch in self._batches for part in _due_parts(batch, is_due)]
        with autocast_suspended():
            found = iter(eigenbases.renewed(method, [side[1:] for _, sides in parts for side in sides]))
            for members, sides in parts:
                views = [[_matrices(self._states[i][key], run) for i, run in members] for key in ADAM_DIRECTION.moments]
                mean, root = map(torch.cat, views)
                for (is_right, _, old), (new, order) in zip(sides, found, strict=False):
                    mean = mean.bmm(old.mT).bmm(new) if is_right else new.mT.bmm(old.bmm(mean))
                    root = root.gather(1 + is_right, order.unsqueeze(2 - is_right).expand_as(root))
                    old.copy_(new)
                counts = [run.shape[0] for _, run in members]
                copy_each_(views[0] + views[1], mean.split_with_sizes(counts) + root.split_with_sizes(counts))


def _due_parts(batch: _Batch, is_due: list[bool]) -> Iterator[tuple[list[Member], list[tuple[int, Tensor, Tensor]]]]:
    """Yield the neighbours that are due, with their rows of each side's factors and bases."""
    rows = slice(0, 0)
    for due, same in itertools.groupby(batch.members, lambda member: is_due[member[0]]):
        members = list(same)
        rows = slice(rows.stop, rows.stop + sum(run.shape[0] for _, run in members))
        if due:
            yield members, [(side.is_right, side.factors[rows], side.bases[rows]) for side in batch.sides]


def _neighbours(members: list[Member], starts: dict[int, int], device: torch.device) -> list[tuple[int, list[Member]]]:
    """Return the batches, each with its place in the buffers."""
    batches: list[tuple[int, list[Member]]] = []
    continuation = None
    for index, run in members:
        count, rows, columns = run.shape
        start = starts[index] + run.start
        is_next = continuation == (start, rows, columns)
        if not is_next or start - batches[-1][0] >= batch_length(device, rows * columns) * rows * columns:
            batches.append((start, []))
        batches[-1][1].append((index, run))
        continuation = (start + count * rows * columns, rows, columns)
    return batches


def _with_own_storage(view: Tensor) -> Tensor:
    """It is the same memory, but a deep copy or a file of it does not hold the whole stack."""
    if not (view.is_cpu or view.is_cuda):  # Other devices' storages cannot be sliced.
        return view
    start = int(view.storage_offset()) * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())


def _matrices(tensor: Tensor, run: Run) -> Tensor:
    _, rows, columns = run.shape
    tensor = layout.real_view(tensor)
    return tensor.as_strided(run.shape, (rows * columns, columns, 1), tensor.storage_offset() + run.start)


def _rotate_(matrices: Tensor, sides: list[_Side], scratch: Tensor, *, is_back: bool) -> None:
    source = matrices
    target = scratch
    for side in sides:
        if side.is_right:
            torch.bmm(source, side.inverses if is_back else side.bases, out=target)
        else:
            torch.bmm(side.bases if is_back else side.inverses, source, out=target)
        source, target = target, source
    if source is not matrices:
        matrices.copy_(source)
