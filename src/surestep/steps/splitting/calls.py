"""One call of a module: which of its arguments have rows, and whether its results do."""

import contextlib
import enum
import numbers
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep._torch.tensors import versions
from surestep.diagnose.neutral import NoBatchStatistics, NoNoise
from surestep.runtime.errors import is_out_of_memory
from surestep.runtime.precision import full_precision
from surestep.runtime.trees import leaves_of, map_tensors, tensors_in, with_new_containers
from surestep.snapshot.snapshot import Snapshot

_CONSTANTS = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)


def _others_in(value: Any) -> list[Any]:
    """Return all but the tensors in nested containers."""
    return [leaf for _, leaf in leaves_of(value) if not isinstance(leaf, Tensor)]


def without_caches(output: Any) -> Any:
    """Drop a language model's cache for generating. Training does not use it, and its chunks cannot be joined."""
    kinds = tuple(type(each) for each in _others_in(output) if type(each).__name__.endswith("Cache"))
    return map_tensors(lambda _: None, output, kinds) if kinds else output


class Call:
    """A call of a module's `forward`. The tensors that are as long as its first one are taken to have its `rows`.

    A length among `batch_lengths` is preferred, and tensors whose id is in `whole` never have rows.
    """

    def __init__(
        self, forward: Callable[..., Any], arguments: Any, batch_lengths: Collection[int], whole: Collection[int]
    ) -> None:
        self._forward = forward
        self._arguments = with_new_containers(arguments)
        self.tensors = list({id(tensor): tensor for tensor in tensors_in(arguments)}.values())
        lengths = [
            len(each) if each.dim() and each.layout == torch.strided and id(each) not in whole else 0
            for each in self.tensors
        ]
        longer = [length for length in lengths if length > 1]
        self.rows = next((length for length in longer if length in batch_lengths), longer[0] if longer else 0)
        self.has_rows = [length == self.rows for length in lengths]

    def kind(self) -> Hashable | None:
        """Return what calls have in common that split alike, or None if this one cannot be split.

        An unknown object may hold rows, or be written to.
        """
        others = _others_in(self._arguments)
        if not self.rows or not all(isinstance(each, _CONSTANTS) for each in others):
            return None
        switches = [each for each in others if isinstance(each, bool | None)]
        return *self._arguments[1], *switches, *self.has_rows, *(tensor.dim() for tensor in self.tensors)

    def on(self, tensors: Sequence[Tensor]) -> Any:
        """Make the call with these in place of its tensors."""
        swaps = dict(zip(map(id, self.tensors), tensors, strict=True))
        args, kwargs = map_tensors(lambda tensor: swaps[id(tensor)], with_new_containers(self._arguments))
        return without_caches(self._forward(*args, **kwargs))

    def chunks(self, sizes: list[int]) -> list[Sequence[Tensor]]:
        pieces = (
            tensor.split(sizes) if has_rows else [tensor] * len(sizes)
            for tensor, has_rows in zip(self.tensors, self.has_rows, strict=True)
        )
        return list(zip(*pieces, strict=True))

    def copies_of(self, rows: Sequence[int]) -> list[Tensor]:
        """Return its tensors with only these rows, apart from any autograd graph."""
        return [
            (torch.stack([tensor[row] for row in rows]) if has_rows else tensor)
            .detach()
            .requires_grad_(tensor.requires_grad)
            for tensor, has_rows in zip(self.tensors, self.has_rows, strict=True)
        ]


class Probe(NamedTuple):
    """For each tensor that a call returns, the dimension that has the rows; None if the call must stay whole."""

    row_dims: list[int] | None = None
    mixes_rows: bool = False  # A result has the rows, but each depends on the others.


def _row_dim(more: Tensor, fewer: Tensor, rows: int, fewer_rows: int) -> int | None:
    """Return the one dimension that grows with the rows, given the results for two numbers of them."""
    if more.dim() != fewer.dim() or more.layout != torch.strided:
        return None
    grown = [dim for dim in range(more.dim()) if more.size(dim) != fewer.size(dim)]
    is_in_step = len(grown) == 1 and more.size(grown[0]) * fewer_rows == fewer.size(grown[0]) * rows
    return grown[0] if is_in_step else None


def _are_close(first: Tensor, second: Tensor, epsilon: float) -> bool:
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    first, second = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (first, second))
    is_finite = first.isfinite() & second.isfinite()
    gap, size = (each.where(is_finite, 0).norm() for each in (first - second, first))
    return not gap > epsilon**0.4 * size


def probe(call: Call, start: Snapshot, chunk_rows: int) -> Probe:
    """Find how the call splits into chunks of so many rows. All goes back to `start`.

    Rows that are far apart are the most unlike. Neighbours may belong together, as a graph's nodes do.
    """
    last = call.rows - 1
    found = _tried(call, start, [0, last] if chunk_rows < 3 else [0, last // 2, last])
    size = max(2, chunk_rows)
    for first in sorted({0, min(call.rows - size, call.rows // 2 | 1)}):
        if found.row_dims is not None:
            again = _tried(call, start, range(first, first + size))
            found = again if again.row_dims in (None, found.row_dims) else Probe()
    return found


def _tried(call: Call, start: Snapshot, chosen: Sequence[int]) -> Probe:
    """Try the call on these rows, and on their first and last two thirds."""
    kept = len(chosen) - max(1, len(chosen) // 3)
    noise = NoNoise()
    outputs = []
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # An enclosing checkpoint must not see these calls.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
            stack.enter_context(full_precision())
            stack.enter_context(start)
            stack.enter_context(noise.putting_generators_back())
            for each in (chosen, chosen, chosen[:kept], chosen[-kept:]):
                tensors = call.copies_of(each)
                before = versions(tensors)
                start.forward.restore()  # The random streams go on, so that noise from NumPy shows as noise.
                with NoBatchStatistics(), noise:
                    outputs.append(map_tensors(Tensor.detach, call.on(tensors)))
                if versions(tensors) != before or noise.has_own_generators():  # A second forward would differ.
                    return Probe()
    except Exception as error:  # The whole call shows whether it is at fault.
        if is_out_of_memory(error):
            raise
        return Probe()
    found = _judged(outputs, len(chosen), kept, noise.epsilon)
    return found if start.forward.is_empty() else Probe(found.row_dims)  # Rows may well meet in a module's state.


def _judged(outputs: Sequence[Any], rows: int, kept: int, epsilon: float) -> Probe:
    more, again, head, tail = (list(tensors_in(output)) for output in outputs)
    constants, *other_constants = map(_others_in, outputs)
    if not (more and len(more) == len(again) == len(head) == len(tail)):
        return Probe()
    if not all(a.shape == b.shape and _are_close(a, b, epsilon) for a, b in zip(more, again, strict=True)):
        return Probe()  # Under noise that is not torch's, nothing can be measured.
    dims = []
    for whole, first, last in zip(more, head, tail, strict=True):
        dim = _row_dim(whole, last, rows, kept) if first.shape == last.shape else None
        dims.append(dim)
        if dim is not None:
            size = last.size(dim)
            parts = ((whole.narrow(dim, 0, size), first), (whole.narrow(dim, -size, size), last))
            if not all(_are_close(*part, epsilon) for part in parts):
                return Probe(mixes_rows=True)
    if None in dims or not all(isinstance(each, _CONSTANTS) for each in constants):
        return Probe()
    is_alike = all(others == constants for others in other_constants)
    return Probe([dim for dim in dims if dim is not None] if is_alike else None)


def joined(outputs: Sequence[Any], row_dims: Sequence[int]) -> Any:
    """Return the chunks' outputs as one, or None if they do not fit together, as when each is padded to its longest."""
    found = [list(tensors_in(output)) for output in outputs]
    if any(len(tensors) != len(row_dims) for tensors in found):
        return None
    wholes: dict[int, Tensor] = {}
    for pieces, dim in zip(zip(*found, strict=True), row_dims, strict=True):
        if len({(piece.dim(), piece.shape[:dim], piece.shape[dim + 1 :]) for piece in pieces}) > 1:
            return None
        if id(pieces[0]) not in wholes:
            wholes[id(pieces[0])] = torch.cat(pieces, dim)
    return map_tensors(lambda tensor: wholes[id(tensor)], outputs[0])
