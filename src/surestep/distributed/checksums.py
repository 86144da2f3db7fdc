"""Numbers whose sum over the ranks shows whether all that hold the same shard of a tensor hold the same bits."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.tensors import is_dtensor, local_shard
from surestep.distributed.ranks import RankLayout
from surestep.runtime.constants import constant
from surestep.runtime.readout import reads_are_free

_CHUNK = 2**22
_GOLDEN = 0x1E3779B1  # Odd, so that it spreads positions over 32 bits.

Checksum = int | Tensor


class Holder(NamedTuple):
    """This rank among the `count` that hold the same `shard` of a tensor."""

    shard: tuple[int, ...]
    count: int  # type: ignore[assignment]
    is_first: bool

    @property
    def coefficient(self) -> int:
        """The factor for this rank's checksum. Those of all holders add up to zero."""
        return 1 - self.count if self.is_first else 1


def holder_of(tensor: Any, layout: RankLayout) -> Holder:
    """Return this rank's place among those that hold the same shard of a tensor, tied copies included."""
    holder = _holder_in_its_stage(tensor, layout)
    shard, count, is_first = holder
    if (stages := layout.ties.get(id(tensor))) is None:
        return holder
    return Holder((-1, *shard[1:]), count * stages, is_first and id(tensor) not in layout.later_ties)


def _holder_in_its_stage(tensor: Any, layout: RankLayout) -> Holder:
    """Like `holder_of`, without ties. For anything but a DTensor, all ranks of a stage hold the same."""
    if not is_dtensor(tensor):
        ranks = layout.ranks if layout.stages == 1 else layout.copies and layout.copies.ranks
        return Holder((layout.stage,), ranks.size, not ranks.rank) if ranks else Holder((layout.stage,), 1, True)
    mesh = tensor.device_mesh
    shard = [layout.stage]
    count = 1
    is_first = True
    for dim, (place, position) in enumerate(zip(tensor.placements, mesh.get_coordinate() or (), strict=False)):
        if place.is_replicate():
            count = count * mesh.size(dim)
            is_first = is_first and not position
        else:
            shard.append(position)
    if mesh.size() * layout.stages < layout.ranks.size:  # Other meshes hold other tensors of this name.
        shard.append(int(mesh.mesh.min()))
    return Holder(tuple(shard), count, is_first)


def has_plain_bits(tensor: Tensor) -> bool:
    """Whether `checksum` can read this tensor's memory."""
    shard = local_shard(tensor)
    is_plain = type(shard) in (Tensor, nn.Parameter) and shard.layout == torch.strided
    return is_plain and not (shard.is_meta or shard.is_nested or shard.is_quantized)


def checksum(tensor: Tensor) -> Checksum:
    """Return a number that any flipped bit changes. An accelerator keeps it, so that the host does not wait."""
    values = local_shard(tensor).detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if not values.numel():
        return 0
    data = values.as_strided(values.shape, (1,)).view(torch.uint8)  # A single element may have any stride.
    if values.is_cpu and reads_are_free(values.device):
        return zlib.crc32(data.numpy().data)
    words = data.view(torch.int16) if values.itemsize > 1 else data
    total = 0
    factors = torch.arange(1, 2 * min(len(words), _CHUNK), 2, dtype=torch.int32, device=words.device).mul_(_GOLDEN)
    for chunk in words.split(_CHUNK):
        total = total * 3 + (chunk * factors[: len(chunk)]).sum(dtype=torch.int32)
    return torch.as_tensor(total, device=words.device).long()


def _modulus(dtype: torch.dtype) -> int:
    """Return a prime so small that a sum of remainders over thousands of ranks is exact."""
    return 2**31 - 1 if dtype == torch.float64 else 2**11 - 9


def balanced(checksums: Sequence[tuple[Checksum, int]], like: Tensor) -> float | Tensor:
    """Return this rank's term of the sum, from checksums with their holders' coefficients."""
    prime = _modulus(like.dtype)

    def term(value: Any, coefficient: Any) -> Any:
        rest = value % prime
        return rest * rest % prime * rest % prime * coefficient % prime  # Else opposite errors would cancel.

    known = sum(term(value, coefficient) for value, coefficient in checksums if not isinstance(value, Tensor))
    unread = [(value.to(like.device), each) for value, each in checksums if isinstance(value, Tensor)]
    if not unread:
        return float(known % prime)
    values, coefficients = zip(*unread, strict=True)
    terms = term(torch.stack(values), constant(coefficients, like.device, torch.int64))
    return ((terms.sum() + known) % prime).to(like.dtype)


def is_balanced(total: float, dtype: torch.dtype) -> bool:
    """Whether the sum of all ranks' `balanced` terms shows equal checksums."""
    return total % _modulus(dtype) == 0
