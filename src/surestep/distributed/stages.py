"""Which ranks form a pipeline, which hold copies of a stage, and the messages between stages."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surestep._torch.tensors import is_dtensor
from surestep.distributed.ranks import Ranks, world_size

_PIPELINE_DIMENSIONS = ("pp", "pipeline")
_ANNOUNCEMENT = 1  # A tag. torch's own messages have 0, and those of `start_at_once` the higher ones.


class Topology:
    def __init__(self, mesh: Any, device: torch.device | None) -> None:
        if not world_size():
            raise ValueError(
                "A pipeline needs a process group. Call torch.distributed.init_process_group() first, and start the "
                "script with: torchrun --nproc-per-node=2 train.py"
            )
        self.copies: list[Ranks] = []
        if mesh is None:
            self.everyone = self.pipeline = Ranks.among(range(world_size()), device)
            return
        if not hasattr(mesh, "mesh_dim_names"):
            raise TypeError(f'mesh must be a DeviceMesh with a dimension named "pp", not {mesh!r}.')
        names = mesh.mesh_dim_names or ()
        along = [dim for dim, name in enumerate(names) if name in _PIPELINE_DIMENSIONS]
        if len(along) != 1 and (names or mesh.ndim != 1):
            raise ValueError(f'One dimension of the mesh must be named "pp", but its names are {names}.')
        groups = [Ranks(mesh.get_group(dim), device) for dim in range(mesh.ndim)]
        self.pipeline = groups.pop(along[0] if along else 0)
        self.copies = [ranks for ranks in groups if ranks.size > 1]
        self.everyone = Ranks.among(mesh.mesh.flatten().tolist(), device) if self.copies else self.pipeline

    @property
    def replicas(self) -> int:
        return self.everyone.size // self.pipeline.size

    def check_sharding(self, params: Iterable[Any]) -> None:
        for param in filter(is_dtensor, params):
            if param.device_mesh.size() != self.replicas:
                raise ValueError(
                    f"A stage is sharded over {param.device_mesh.size()} ranks, but the mesh gives each stage "
                    f'{self.replicas}. Pass a mesh with "pp" and "dp" dimensions, and shard over mesh["dp"].'
                )

    def average_(self, params: Sequence[Tensor]) -> None:
        """Average the gradients that FSDP2 has not. DDP's own reduction misses schedules that split backward."""
        if self.copies and (whole := [param for param in params if param.requires_grad and not is_dtensor(param)]):
            for ranks in self.copies:
                ranks.sum_gradients_(whole, divisor=ranks.size)


class Announcer:
    """Takes a few integers from a pipeline's first rank to its others, between hosts. The first rank does not wait."""

    def __init__(self, host: Ranks, pipeline: Ranks) -> None:
        self._group, self._is_first = host.group, pipeline.rank == 0
        self._first, *self._others = map(host.members.index, pipeline.members)
        self._under_way: list[Any] = []

    def announce(self, numbers: list[int]) -> list[int]:
        """Return the first rank's numbers."""
        message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if not self._is_first:
            self._group.recv([message], self._first, _ANNOUNCEMENT).wait()
            return message.tolist()
        self.finish()
        self._under_way = [self._group.send([message], other, _ANNOUNCEMENT) for other in self._others]
        return numbers

    def finish(self) -> None:
        while self._under_way:
            self._under_way.pop().wait()


def start_at_once(transfers: Sequence[dist.P2POp], channel: int) -> list[Any]:
    """Start sends or receives on gloo, which pairs those of one `channel`, whatever else is under way."""
    started = []
    for each in transfers:
        start = each.group.send if each.op is dist.isend else each.group.recv
        tensor = torch.view_as_real(each.tensor.detach()) if each.tensor.is_complex() else each.tensor
        started.append(start([tensor], each.group_peer, _ANNOUNCEMENT + 1 + channel))
    return started
