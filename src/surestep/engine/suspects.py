"""Names a bad step's culprits on this rank, without keeping its gradients. The host waits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from surestep.checkpoint.names import Names
from surestep.distributed.ranks import world_size
from surestep.kernels import reference

_LARGEST_NAMED = 3


class Suspects(NamedTuple):
    """The parameters with a gradient and their square sums; buffers, by module id and name, and their flags."""

    params: Sequence[Tensor]
    rows: Tensor
    buffer_slots: Sequence[tuple[int, str]]
    spoiled: Tensor | None

    def bad_parameters(self) -> list[Tensor]:
        finite = self.rows.sum(1).isfinite().tolist()
        return [param for param, is_finite in zip(self.params, finite, strict=False) if not is_finite]

    def spoiled_buffers(self, names: Names) -> list[str]:
        prefixes = {id(module): name for module, name in names.modules().items()}
        flagged = zip(self.buffer_slots, [] if self.spoiled is None else self.spoiled.tolist(), strict=True)
        return [f"{prefixes.get(key, '')}.{name}".lstrip(".") for (key, name), spoiled in flagged if spoiled]

    def culprits(self, cause: str, names: Names) -> list[str]:
        if cause in ("empty", "update", "weights"):
            return []
        params = self.bad_parameters()
        # Finite gradients overflowed as they were unscaled, or another rank's did.
        if self.params and (cause == "spike" or (cause == "gradient" and not params and world_size() < 2)):
            params = [self.params[i] for i in reference.norms(self.rows).argsort(descending=True)[:_LARGEST_NAMED]]
        return names.of(params) + self.spoiled_buffers(names)


class Overflow(NamedTuple):
    """A step as it was left, in case it overflowed or spiked. `replay` is whatever its caller needs to run it again."""

    step: int
    updates: int
    weight_versions: list[int]
    modes: Mapping[nn.Module, bool]
    suspects: Suspects
    replay: Any
    cause: str | None = None
