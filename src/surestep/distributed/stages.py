"""Which ranks form a pipeline, and which hold copies of a stage, and what its first rank tells the others."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from surestep._torch.tensors import is_dtensor
from surestep.distributed.ranks import Ranks, world_size

_PIPELINE_DIMENSIONS = ("pp", "pipeline")
_TAG = 2**29  # Apart from the schedule's messages and a user's own.


class Topology:
    def __init__(self, mesh: Any, device: torch.device | None) -> None:
        if not world_size():
            raise ValueError(
                "A pipeline needs a process group. Call torch.distributed.init_process_group() first, and start the "
                "script with: torchrun --nproc-per-node=2 train.py"
            )
        self.copies: list[Ranks] = []
        if mesh is None:
            self.pipeline = Ranks(torch.distributed.group.WORLD, device)
            self.everyone = self.pipeline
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


class Announcer:
    """Takes a few integers from a pipeline's first rank to its others, between hosts, so none waits for a device."""

    def __init__(self, host: Ranks, pipeline: Ranks) -> None:
        self._group = host.group
        self._pipeline = pipeline
        self._sends: list[Any] = []

    def announce(self, numbers: Sequence[int]) -> Sequence[int]:
        """Return the first rank's numbers. That rank goes on at once, and must call `finish` later."""
        first, *others = self._pipeline.members
        message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if self._pipeline.rank == 0:
            self._sends += [torch.distributed.isend(message, other, self._group, _TAG) for other in others]
        else:
            torch.distributed.recv(message, first, self._group, _TAG)
        return message.tolist()

    def finish(self) -> None:
        while self._sends:
            self._sends.pop().wait()
