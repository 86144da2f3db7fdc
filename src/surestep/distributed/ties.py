"""Weights that several stages of a pipeline share."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.distributed.ranks import Ranks
from surestep.runtime.wrappers import plain_name, unwrapped

# On a stage: for each of its tied parameters' names, that parameter's first name in the whole model.
TIES = "_surestep_ties"


def _tie_keys(tied: Iterable[Sequence[str]]) -> dict[str, str]:
    """Map each name to the first name of its tie. Groups that share a name are one tie."""
    keys: dict[str, str] = {}
    for group in tied:
        if isinstance(group, str) or len(group) < 2:
            raise ValueError(f'`tied` takes groups of names, as in [("embed.weight", "head.weight")], not {group!r}.')
        joined = [keys.get(name, name) for name in group]
        keys = {name: joined[0] if key in joined else key for name, key in keys.items()}
        keys |= dict.fromkeys(group, joined[0])
    return keys


def _treatment(param: Tensor, optimizers: Sequence[Optimizer]) -> str:
    """Describe all that must be equal for two copies of a weight to stay equal."""
    groups = ((optimizer, group) for optimizer in optimizers for group in optimizer.param_groups)
    optimizer, group = next((pair for pair in groups if any(p is param for p in pair[1]["params"])), (None, {}))
    options = {key: value for key, value in sorted(group.items()) if isinstance(value, int | float | tuple)}
    update = f"{type(optimizer).__name__} with {options}" if group else "untrained"
    return f"{param.dtype} {list(param.shape)}, {update}"


class Ties:
    """Parameters that several ranks of a pipeline hold, and that must stay equal. Each stage comes with its prefix."""

    def __init__(
        self,
        stages: Iterable[tuple[str, nn.Module]],
        optimizers: Sequence[Optimizer],
        tied: Iterable[Sequence[str]],
        pipeline: Ranks,
    ) -> None:
        stated = _tie_keys(tied)
        own: dict[str, Tensor] = {}
        described: dict[str, tuple[str, str]] = {}
        seen = set()
        doubled = False
        for prefix, stage in stages:
            marks = getattr(unwrapped(stage), TIES, {})
            for wrapped_name, param in stage.named_parameters():
                name = plain_name(stage, wrapped_name)
                seen |= {name, prefix + name} & stated.keys()
                if (key := stated.get(prefix + name) or stated.get(name) or marks.get(name)) is not None:
                    doubled |= own.setdefault(key, param) is not param
                    described.setdefault(key, (prefix + name, _treatment(param, optimizers)))
        found = pipeline.gather((seen, doubled, described))
        if missing := stated.keys() - set().union(*(seen for seen, _, _ in found)):
            raise ValueError(f"`tied` names {sorted(missing)}, which no stage has. Use names from named_parameters().")
        if any(doubled for _, doubled, _ in found):
            raise ValueError("Two tied parameters on one rank are separate tensors. Make them one nn.Parameter.")
        self._pipeline = pipeline
        self.aliases: dict[int, str] = {}
        self._shared: list[tuple[Tensor, list[int]]] = []
        for key in sorted({key for _, _, held in found for key in held}):
            holders = {rank: held[key] for rank, (_, _, held) in enumerate(found) if key in held}
            if len({treatment for _, treatment in holders.values()}) > 1:
                raise ValueError(f"Tied weights must be alike, and be optimized alike. Make these so: {holders}.")
            if key in own and len(holders) > 1:
                self._shared.append((own[key], list(holders)))
                all_names = [name for name, _ in holders.values()]
                self.aliases[id(own[key])] = key if key in all_names else all_names[0]
        self.holders = {id(param): len(holders) for param, holders in self._shared}
        self.later = frozenset(id(param) for param, holders in self._shared if holders[0] != pipeline.rank)

    def equalise_(self, device: torch.device) -> None:
        """Make the copies of each tied weight equal."""
        # NCCL's first call on a group must come from all of its ranks, and the exchanges come from the holders alone.
        self._pipeline.sum_(torch.zeros(1, device=device))
        for param, holders in self._shared:
            self._pipeline.copy_among_(param, holders)

    def sum_gradients_(self) -> None:
        """Sum each tied weight's gradient over the ranks that hold it."""
        refusal = None
        for param, holders in self._shared:
            try:
                self._pipeline.sum_gradient_among_(param, holders)
            except ValueError as error:  # The next tie may have other holders, which wait.
                refusal = refusal or error
        if refusal is not None:
            raise refusal
