"""Cuts a sequential model into stages."""

import collections
import itertools
import math

from torch import nn

from surestep.distributed.ties import TIES
from surestep.optim.roles import ENDS_MODEL, ends_of, roles_in
from surestep.runtime.arguments import whole_number


def split_sequential(model: nn.Sequential, stages: int) -> list[nn.Sequential]:
    """Cut a model into `stages` runs of layers with about equally many parameters, for `PipelineStep`.

    The stages share their layers with `model` and keep its parameter names. Weights that are tied across stages are
    marked, so that the step keeps them tied. Rank r of n takes `[r::n]` of the result.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        >>> [list(stage.state_dict()) for stage in split_sequential(model, 2)]
        [['0.weight', '0.bias'], ['2.weight', '2.bias']]
    """
    if not isinstance(model, nn.Sequential) or type(model).forward is not nn.Sequential.forward:
        raise TypeError(f"Only an nn.Sequential can be cut, not a {type(model).__name__}. Build the stages yourself.")
    layers = [(name, layer) for name, layer in model.named_modules(remove_duplicate=False) if name and "." not in name]
    if whole_number("stages", stages) > len(layers):
        raise ValueError(f"Cannot cut {len(layers)} layers into {stages} stages. Use fewer stages.")
    edges = _balanced_edges([sum(param.numel() for param in layer.parameters()) for _, layer in layers], stages)
    result = [nn.Sequential(collections.OrderedDict(layers[start:stop])) for start, stop in itertools.pairwise(edges)]
    first_names = {id(param): name for name, param in model.named_parameters()}
    holders = collections.Counter(id(param) for stage in result for param in stage.parameters())
    for stage, is_end in zip(result, ends_of([roles_in(stage).outline for stage in result]), strict=True):
        setattr(stage, ENDS_MODEL, is_end)
        ties = {name: first_names[id(param)] for name, param in stage.named_parameters() if holders[id(param)] > 1}
        setattr(stage, TIES, ties)
        stage.training = model.training
    return result


def _balanced_edges(costs: list[int], parts: int) -> list[int]:
    """Minimise the sum of the parts' squared costs. On a tie, a layer without cost stays with the one before it."""
    before = [0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}
    for _ in range(parts):
        previous, best = best, {}
        for (start, (total, edges)), stop in itertools.product(previous.items(), range(1, len(costs) + 1)):
            candidate = total + (before[stop] - before[start]) ** 2
            if start < stop and candidate <= best.get(stop, (math.inf,))[0]:
                best[stop] = candidate, [*edges, stop]
    return best[len(costs)][1]
