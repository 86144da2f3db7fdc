"""Which ranks form a pipeline, which hold copies of a stage, and which share a tied weight."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch_private import is_dtensor
from surestep.runtime.ranks import Ranks, world_size
from surestep.training.names import Names
from surestep.training.pipeline.split import TIES
from surestep.training.wrappers import plain_name, unwrapped

_PIPELINE_DIMENSIONS = ("pp", "pipeline")


class Topology:
    def __init__(self, mesh: Any) -> None:
        if not world_size():
            raise ValueError(
                "A pipeline needs a process group. Call torch.distributed.init_process_group() first, and start the "
                "script with: torchrun --nproc-per-node=2 train.py"
            )
        self.copies: list[Ranks] = []
        if mesh is None:
            self.everyone = self.pipeline = Ranks()
            return
        if not hasattr(mesh, "mesh_dim_names"):
            raise TypeError(f'mesh must be a DeviceMesh with a dimension named "pp", not {mesh!r}.')
        names = mesh.mesh_dim_names or ()
        along = [dim for dim, name in enumerate(names) if name in _PIPELINE_DIMENSIONS]
        if len(along) != 1 and (names or mesh.ndim != 1):
            raise ValueError(f'One dimension of the mesh must be named "pp", but its names are {names}.')
        groups = [Ranks(mesh.get_group(dim)) for dim in range(mesh.ndim)]
        self.pipeline = groups.pop(along[0] if along else 0)
        self.copies = [ranks for ranks in groups if ranks.size > 1]
        self.everyone = Ranks.among(mesh.mesh.flatten().tolist()) if self.copies else self.pipeline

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


def name_stages_apart(names: Names, stages: Sequence[nn.Module], indices: Sequence[int], pipeline: Ranks) -> None:
    """Prefix all names with their stage if two stages use the same one, which would mix them in a checkpoint."""
    own = [plain_name(stage, key) for stage in stages for key in stage.state_dict()]
    counts = collections.Counter(key for keys in pipeline.gather(own) for key in keys)
    if counts and max(counts.values()) > 1:
        names.prefixes = [f"stage{index}." for index in indices]
    names.outside_prefix = f"stage{indices[0]}." if pipeline.size > 1 else ""


def _tie_keys(tied: Iterable[Sequence[str]]) -> dict[str, str]:
    """Map each name to the first name of its tie. Groups that share a name are one tie."""
    keys: dict[str, str] = {}
    for group in tied:
        if isinstance(group, str) or len(group) < 2:
            raise ValueError(f'`tied` takes groups of names, as in [("embed.weight", "head.weight")], not {group!r}.')
        joined = [keys.get(name, name) for name in group]
        keys = {name: joined[0] if key in joined else key for name, key in keys.items()} | dict.fromkeys(
            group, joined[0]
        )
    return keys


def _treatment(param: Tensor, optimizer: Optimizer) -> str:
    """Describe all that must be equal for two copies of a weight to stay equal."""
    group = next((group for group in optimizer.param_groups if any(p is param for p in group["params"])), {})
    options = {key: value for key, value in sorted(group.items()) if isinstance(value, int | float | tuple)}
    return (
        f"{param.dtype} {list(param.shape)}, {f'{type(optimizer).__name__} with {options}' if group else 'untrained'}"
    )


class Ties:
    """Parameters that several ranks of a pipeline hold, and that must stay equal."""

    def __init__(
        self,
        stages: Sequence[nn.Module],
        names: Names,
        optimizer: Optimizer,
        tied: Iterable[Sequence[str]],
        pipeline: Ranks,
    ) -> None:
        stated = _tie_keys(tied)
        own: dict[str, Tensor] = {}
        described: dict[str, tuple[str, str]] = {}
        seen, doubled = set(), False
        for prefix, stage in zip(names.prefixes, stages, strict=True):
            marks = getattr(unwrapped(stage), TIES, {})
            for wrapped_name, param in stage.named_parameters():
                name = plain_name(stage, wrapped_name)
                seen |= {name, prefix + name} & stated.keys()
                if (key := stated.get(prefix + name) or stated.get(name) or marks.get(name)) is not None:
                    doubled |= own.setdefault(key, param) is not param
                    described.setdefault(key, (prefix + name, _treatment(param, optimizer)))
        found = pipeline.gather((seen, doubled, described))
        if missing := stated.keys() - set().union(*(seen for seen, _, _ in found)):
            raise ValueError(f"`tied` names {sorted(missing)}, which no stage has. Use names from named_parameters().")
        if any(doubled for _, doubled, _ in found):
            raise ValueError("Two tied parameters on one rank are separate tensors. Make them one nn.Parameter.")
        self._pipeline = pipeline
        self._shared: list[tuple[Tensor, list[int]]] = []
        for key in sorted({key for _, _, held in found for key in held}):
            holders = {rank: held[key] for rank, (_, _, held) in enumerate(found) if key in held}
            if len({treatment for _, treatment in holders.values()}) > 1:
                raise ValueError(f"Tied weights must be alike, and be optimized alike. Make these so: {holders}.")
            if key in own and len(holders) > 1:
                self._shared.append((own[key], list(holders)))
                all_names = [name for name, _ in holders.values()]
                names.aliases[id(own[key])] = key if key in all_names else all_names[0]
        self.holders = {id(param): len(holders) for param, holders in self._shared}

    def equalise_(self) -> None:
        for param, holders in self._shared:
            self._pipeline.copy_among_(param, holders)

    def sum_gradients_(self) -> None:
        for param, holders in self._shared:
            self._pipeline.sum_gradient_among_(param, holders)
