"""The objects that a step trains and keeps from one call to the next."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from surestep.runtime.ranks import Ranks
from surestep.training.ledger import Ledger
from surestep.training.measurement import Team
from surestep.training.names import Names
from surestep.training.scales import LossScale
from surestep.training.spikes import SpikeFilter
from surestep.training.wrappers import trained_parameters


@dataclasses.dataclass
class Components:
    modules: Sequence[nn.Module]
    optimizer: torch.optim.Optimizer
    by_closure: bool
    names: Names
    ledger: Ledger
    scale: LossScale | None
    spikes: SpikeFilter | None
    team: Team | None

    @property
    def ranks(self) -> Ranks | None:
        return None if self.team is None else self.team.ranks

    def parameters(self) -> list[Tensor]:
        return trained_parameters(self.optimizer)

    def device(self) -> torch.device:
        for group in self.optimizer.param_groups:
            if group["params"]:
                return group["params"][0].device
        # A pipeline stage may have nothing to train.
        held = next(iter(self.names.tensors().values()), None)
        return held.device if held is not None else self.ranks.device if self.ranks else torch.get_default_device()
