"""Which ranks form a pipeline, and which hold copies of a stage."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep._torch.tensors import is_dtensor
from surestep.distributed.messages import PipelineRanks
from surestep.distributed.ranks import Ranks, world_size

_PIPELINE_DIMENSIONS = ("pp", "pipeline")


class Topology:
    def __init__(self, mesh: Any, device: torch.device | None) -> None:
        if not world_size():
            raise ValueError(
                "A pipeline needs a process group. Call torch.distributed.init_process_group() first, and start the "
                "script with: torchrun --nproc-per-node=2 train.py"
            )
        self.copies: list[Ranks] = []
        if mesh is None:
            self.pipeline = PipelineRanks(torch.distributed.group.WORLD, device)
            self.everyone: Ranks = self.pipeline
            return
        if not hasattr(mesh, "mesh_dim_names"):
            raise TypeError(f'mesh must be a DeviceMesh with a dimension named "pp", not {mesh!r}.')
        names = mesh.mesh_dim_names or ()
        along = [dim for dim, name in enumerate(names) if name in _PIPELINE_DIMENSIONS]
        if len(along) != 1 and (names or mesh.ndim != 1):
            raise ValueError(f'One dimension of the mesh must be named "pp", but its names are {names}.')
        groups = [Ranks(mesh.get_group(dim), device) for dim in range(mesh.ndim)]
        self.pipeline = PipelineRanks(groups.pop(along[0] if along else 0).group, device)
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
        if whole := [param for param in params if param.requires_grad and not is_dtensor(param)]:
            for ranks in self.copies:
                ranks.sum_gradients_(whole, divisor=ranks.size)
