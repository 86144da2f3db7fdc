"""SOAP for DTensors. All state is sharded, and in each step a matrix's travels to one rank and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep._torch.tensors import copy_each_, local_shard
from surestep.distributed.dtensors import from_shard
from surestep.distributed.matrices import Bundle, shared_out
from surestep.kernels import TensorList
from surestep.kernels.rules import ADAM_DIRECTION, Options
from surestep.optim.soap_directions import Workspace
from surestep.optim.soap_state import Run, factor_shapes
from surestep.optim.state import State


class Shards(NamedTuple):
    params: Sequence[Tensor]
    states: list[State]
    runs: list[tuple[Run, ...]]

    def directions(
        self, grads: list[Tensor], is_due: list[bool], options: Options | None, verdict: Tensor | None
    ) -> TensorList:
        """Like `Workspace.directions`, for this rank's parts of the gradients."""
        names = [[*ADAM_DIRECTION.moments, *factor_shapes(runs)] for runs in self.runs]
        entries = [[state[key] for key in keys] for state, keys in zip(self.states, names, strict=True)]
        dtype = torch.promote_types(grads[0].dtype, entries[0][0].dtype)
        shards = [[grad.to(dtype), *map(local_shard, own)] for grad, own in zip(grads, entries, strict=True)]

        def updated(bundles: list[Bundle], indices: list[int]) -> list[Bundle]:
            if not indices:
                return []
            states = [
                {"step": self.states[i]["step"], **dict(zip(names[i], bundle[1:], strict=True))}
                for i, bundle in zip(indices, bundles, strict=True)
            ]
            space = Workspace(states, [self.runs[i] for i in indices])
            found = space.directions([bundle[0] for bundle in bundles], [is_due[i] for i in indices], options, verdict)
            return [[found.tensors[at], *(states[at][key] for key in names[i])] for at, i in enumerate(indices)]

        vectors = [index for index, runs in enumerate(self.runs) if not runs]
        matrices = [index for index, runs in enumerate(self.runs) if runs]
        results = shared_out(
            lambda bundles, at: updated(bundles, [matrices[i] for i in at]),
            [shards[i] for i in matrices],
            [[self.params[i], *entries[i]] for i in matrices],
            None,
        )
        for index, bundle in zip(matrices, results, strict=True):
            copy_each_(shards[index][1:], bundle[1:])
        results += updated([shards[i] for i in vectors], vectors)
        directions = {index: bundle[0] for index, bundle in zip(matrices + vectors, results, strict=True)}
        return TensorList([from_shard(directions[index], param) for index, param in enumerate(self.params)])
