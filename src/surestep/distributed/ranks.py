"""A group of processes, and the collectives over it."""

import atexit
import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from surestep._torch.groups import process_groups
from surestep._torch.tensors import copy_each_, local_shard
from surestep.runtime.errors import DamagedFile

_Item = TypeVar("_Item")
Shapes = Sequence[Sequence[torch.Size]]
_FORWARDED = (FileNotFoundError, OSError, DamagedFile, ValueError, TypeError)
_BUCKET_BYTES = 2**25
_TURNS_AT_EXIT = 50
_apart: "weakref.WeakSet[Any]" = weakref.WeakSet()


def world_size() -> int:
    """Return the number of ranks, or 0 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def backends_of(group: Any) -> dict[str, str]:
    """Return the backend for each type of device. `get_backend` says "undefined" of a group whose torch chose them."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}


def training_groups() -> list[Any]:
    """Return this process's groups, without those in which a checkpoint may be on its way."""
    return [group for group in process_groups() if group not in _apart]


@functools.cache
def _let_gloo_finish_at_exit() -> None:
    """gloo's threads need the GIL to free a finished collective's tensors, and abort the process if Python is gone.

    They can't be joined: torch keeps them alive past `destroy_process_group()`.
    """

    @atexit.register
    def yield_to_threads() -> None:
        for _ in range(_TURNS_AT_EXIT):  # One long sleep could pass while the whole process is held up.
            time.sleep(0.002)


class Ranks:
    """A group of processes, all of which must call every method. Without a group, it is this process alone."""

    def __init__(self, group: Any, device: torch.device | None = None) -> None:
        self.group = group
        self.size = 1
        self.rank = 0
        self._model_device = device
        backends = {} if group is None else backends_of(group)
        self._has_gloo = backends.get("cpu") == "gloo"
        self.is_fake = "fake" in backends.values()  # torch's stand-in for measuring one rank of many. No other answers.
        self._has_nccl = backends.get("cuda") == "nccl"
        self._only_gpus = self._has_nccl and "cpu" not in backends
        if group is not None:
            self.size = dist.get_world_size(group)
            self.rank = dist.get_rank(group)
            _let_gloo_finish_at_exit()

    @functools.cached_property
    def members(self) -> list[int]:
        return dist.get_process_group_ranks(self.group)

    @property
    def global_rank(self) -> int:
        return 0 if self.group is None else dist.get_rank()

    @property
    def device(self) -> torch.device:
        if self._has_nccl and self._model_device is not None and self._model_device.type == "cuda":
            return self._model_device  # A user of DDP need not have made it the current one.
        return torch.device("cuda", torch.cuda.current_device()) if self._has_nccl else torch.device("cpu")

    @contextlib.contextmanager
    def for_objects(self) -> Iterator[None]:
        """torch packs objects with factories that follow the default device, and sends them from the current GPU."""
        device = self.device
        with torch.device("cpu"), torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            yield

    def _sendable(self, tensor: Tensor) -> Tensor:
        """NCCL takes no tensor on the CPU, where FSDP2 may have offloaded it."""
        return tensor.to(self.device) if self._only_gpus and tensor.is_cpu else tensor

    @classmethod
    def among(cls, members: Iterable[int], device: torch.device | None = None) -> "Ranks":
        """Return the group of these global ranks, to be called by each of them."""
        ordered = sorted(set(members))
        if len(ordered) == world_size():
            return cls(dist.group.WORLD, device)
        return cls(dist.new_group(ordered, use_local_synchronization=True), device)

    def on_host(self) -> "Ranks":
        """Return the same ranks in a group for CPU tensors, whose collectives don't wait for an accelerator."""
        if self.group is None or self._has_gloo:
            return self
        return self.apart()

    def apart(self) -> "Ranks":
        """Return the same ranks in a new group for CPU tensors, which another thread may use."""
        if self.group is None or self.is_fake:
            return self
        group = dist.new_group(self.members, backend="gloo", use_local_synchronization=self.size < world_size())
        _apart.add(group)
        return Ranks(group)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add in place over the ranks. Unlike a maximum, a sum never drops a NaN."""
        if self.size > 1 and not tensor.is_meta:
            dist.all_reduce(sent := self._sendable(tensor), group=self.group)
            if sent is not tensor:
                tensor.copy_(sent)
        return tensor

    def total(self, vector: Tensor) -> Tensor:
        """Like `sum_`, in a new tensor."""
        return self.sum_(vector.clone()) if self.size > 1 else vector

    def total_by_way_of_the_first(self, vector: Tensor) -> Tensor:
        """Like `total`, where another rank may be in an `all_reduce` of the user's, with which that would pair."""
        total = vector.clone()
        if self.size > 1:
            dist.reduce(total, self.members[0], group=self.group)
            dist.broadcast(total, self.members[0], group=self.group)
        return total

    def largest(self, number: int) -> int:
        """The host waits."""
        if self.size == 1:
            return number
        dist.all_reduce(found := torch.tensor([number], device=self.device), dist.ReduceOp.MAX, group=self.group)
        return int(found)

    def stack(self, tensor: Tensor) -> Tensor:
        """Return every rank's tensor along a new first dimension."""
        slots = tensor.new_zeros(self.size, *tensor.shape)
        slots[self.rank] = tensor
        return self.sum_(slots)

    def gather_lists(self, own: Sequence[Tensor], shapes: Shapes, like: Tensor) -> list[list[Tensor]]:
        """Return every rank's tensors, whose shapes all ranks know."""
        width = max(map(_elements, shapes))
        sent = self._sendable(_packed([*own, like.new_zeros(width - _elements(shapes[self.rank]))], like))
        dist.all_gather(rows := list(sent.new_empty(self.size, width)), sent, group=self.group)
        return [_unpacked(row.to(like.device), each) for row, each in zip(rows, shapes, strict=True)]

    def swap_lists(self, outgoing: Sequence[Sequence[Tensor]], shapes: Shapes, like: Tensor) -> list[list[Tensor]]:
        """Send each rank its list of tensors, and return the lists that they sent, which have these shapes."""
        sent = self._sendable(_packed([t for each in outgoing for t in each], like))
        sizes = list(map(_elements, shapes))
        sent_sizes = [sum(tensor.numel() for tensor in each) for each in outgoing]
        dist.all_to_all_single(arrived := sent.new_empty(sum(sizes)), sent, sizes, sent_sizes, group=self.group)
        return [_unpacked(flat, each) for flat, each in zip(arrived.to(like.device).split(sizes), shapes, strict=True)]

    def gather(self, item: _Item) -> list[_Item]:
        """Return every rank's Python object. The host waits."""
        items = [item] * self.size
        if self.size > 1:
            with self.for_objects():
                dist.all_gather_object(items, item, group=self.group)
        return items

    def item_of(self, rank: int, item: _Item) -> _Item:
        """Return the Python object that one rank gave. The host waits."""
        items = [item]
        if self.size > 1:
            with self.for_objects():
                dist.broadcast_object_list(items, dist.get_global_rank(self.group, rank), group=self.group)
        return items[0]

    def union(self, names: Iterable[str]) -> list[str]:
        """Return each name that some rank gave, once, in the order of the ranks."""
        own = list(names)
        known = dict[str, None]()
        while True:  # Most ranks have the same names, so only those with new ones send theirs.
            own = [name for name in own if name not in known]
            if (sender := self._first_that(bool(own))) is None:
                return list(known)
            known |= dict.fromkeys(self.item_of(sender, own))

    def _first_that(self, holds: bool) -> int | None:
        return self.size - found if (found := self.largest((self.size - self.rank) * holds)) else None

    def together(self, action: Callable[[], _Item]) -> _Item:
        """Run a local action. If it fails on any rank, raise on all, so that none waits for ever."""
        try:
            result = action()
        except Exception as error:
            kind = next((kind for kind in _FORWARDED if isinstance(error, kind)), RuntimeError)
            self.item_of(self._first_that(True) or 0, (kind, str(error)))
            raise
        if (first := self._first_that(False)) is not None:
            kind, message = self.item_of(first, (RuntimeError, ""))
            raise kind(f"On rank {first}: {message}")
        return result

    def on_first(self, action: Callable[[], _Item]) -> _Item:
        """Run an action on the first rank alone. All ranks get its result or its error."""
        found = self.together(lambda: [] if self.rank else [action()])
        return self.item_of(0, found)[0]

    def _exchange(self, tensor: Tensor, holders: Sequence[int]) -> list[Tensor]:
        """Return each holder's tensor. Only the holders call this, and they need no group of their own."""
        own = self._sendable(tensor.contiguous())
        members = self.members
        found = [own if holder == self.rank else torch.empty_like(own) for holder in holders]
        transfers = [
            dist.P2POp(operation, payload, members[holder], self.group)
            for holder, theirs in zip(holders, found, strict=True)
            if holder != self.rank
            for operation, payload in ((dist.isend, own), (dist.irecv, theirs))
        ]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        return [each.to(tensor.device) for each in found]

    def copy_among_(self, tensor: Tensor, holders: Sequence[int]) -> None:
        shard = local_shard(tensor).detach()
        shard.copy_(self._exchange(shard, holders)[0])

    @torch.no_grad()
    def sum_gradient_among_(self, param: Tensor, holders: Sequence[int]) -> None:
        grad = _dense_gradient(param)
        shard = local_shard(grad)
        first, *others = self._exchange(
            torch.cat([shard.reshape(-1), shard.new_full((1,), param.requires_grad)]), holders
        )
        total = sum(others, first)  # The same order gives the same bits on every holder.
        agreed = total[-1] == len(holders) * param.requires_grad
        if agreed.is_cpu and not agreed:
            raise ValueError("A tied weight is frozen on only some of its stages. Freeze it on all, or on none.")
        if param.requires_grad:  # Where the host can't be told, the step overflows.
            shard.copy_(total[:-1].view(shard.shape).masked_fill_(~agreed, torch.nan))
            param.grad = grad

    def copy_from_first_(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            dense = self._sendable(local_shard(tensor).detach().contiguous())
            dist.broadcast(dense, self.members[0], group=self.group)
            local_shard(tensor).detach().copy_(dense)

    @torch.no_grad()
    def sum_gradients_(self, params: Sequence[Tensor], *, divisor: int = 1) -> None:
        """Replace gradients by their sum over the ranks, divided by `divisor`. One that no rank has stays None."""
        buckets: dict[tuple[torch.device, torch.dtype], list[list[Tensor]]] = collections.defaultdict(lambda: [[]])
        filled: collections.Counter[object] = collections.Counter()
        for param in params:
            kind = param.device, param.dtype
            if filled[kind] >= _BUCKET_BYTES:
                buckets[kind].append([])
                filled[kind] = 0
            buckets[kind][-1].append(param)
            filled[kind] += local_shard(param).nbytes
        for same_kind in buckets.values():
            for bucket in same_kind:
                self._sum_bucket_(bucket, divisor)

    def _sum_bucket_(self, params: Sequence[Tensor], divisor: int) -> None:
        missing = [param.grad is None for param in params]
        grads = list(map(_dense_gradient, params))
        shards = [local_shard(grad) for grad in grads]
        present = shards[0].new_ones(len(params))
        for index in (index for index, absent in enumerate(missing) if absent):
            present[index].zero_()
        flat = torch.cat([*(shard.reshape(-1) for shard in shards), present])
        *sums, present = self.sum_(flat.div_(divisor)).split([*(shard.numel() for shard in shards), len(params)])
        copy_each_(shards, [total.view(shard.shape) for total, shard in zip(sums, shards, strict=True)])
        used = (present != 0).tolist() if any(missing) else [True] * len(params)  # Only unused weights cost a read.
        for param, grad, is_used in zip(params, grads, used, strict=True):
            param.grad = grad if is_used else None


ALONE = Ranks(None)


class Copies(NamedTuple):
    """Ranks that hold equal weights and gradients of the parameters with these ids."""

    ranks: Ranks
    ids: frozenset[int]


class RankLayout(NamedTuple):
    """The ranks that agree on a verdict. Each of `stages` equal groups of them holds other parameters."""

    ranks: Ranks
    stages: int = 1
    stage: int = 0
    # The most parameters in any stage, and for each tied parameter's id, how many stages hold it.
    width: int = 0
    ties: dict[int, int] = {}  # noqa: RUF012
    copies: Copies | None = None
    later_ties: frozenset[int] = frozenset()  # Those that an earlier stage holds too.


def _elements(shapes: Sequence[torch.Size]) -> int:
    return sum(shape.numel() for shape in shapes)


def _packed(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat([like.new_empty(0), *(tensor.reshape(-1) for tensor in tensors)])


def _unpacked(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    pieces = flat[: _elements(shapes)].split_with_sizes([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _dense_gradient(param: Tensor) -> Tensor:
    if param.grad is None:
        return torch.zeros_like(param)
    return param.grad if param.grad.layout == torch.strided else param.grad.to_dense()
