"""Finds a script's optimizers, models and schedulers among all objects, however they were made or loaded."""

import gc
import time
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surestep._torch.modules import all_modules, own_parameters
from surestep.runtime.wrappers import trained_parameters, without_accelerate

_FREE_SECONDS = 2.0
_SHARE_OF_THE_RUN = 0.01


class Budget:
    """Going through all objects takes a tenth of a second, and a script may build an optimizer in each step."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._spent = 0.0

    def spend(self, action: Callable[[], Any]) -> Any:
        """Return the action's result, or None if there is no time for it."""
        start = time.perf_counter()
        if self._spent > _FREE_SECONDS + _SHARE_OF_THE_RUN * (start - self._start):
            return None
        result = action()
        self._spent += time.perf_counter() - start
        return result


class Census:
    """It keeps all that it has found alive, so it is for brief use."""

    def __init__(self) -> None:
        gc.collect()
        objects = gc.get_objects()
        wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module | Optimizer | LRScheduler)}
        found = [each for each in objects if type(each) in wanted]
        # Wrappers and objects that are still being built lack these attributes.
        self.optimizers = [each for each in found if isinstance(each, Optimizer) and "param_groups" in vars(each)]
        self._modules = [each for each in found if isinstance(each, nn.Module) and "_modules" in vars(each)]
        self._schedulers = [each for each in found if isinstance(each, LRScheduler) and "optimizer" in vars(each)]

    def models_of(self, optimizer: Optimizer) -> list[nn.Module]:
        """Return the outermost modules that hold the optimizer's parameters, and none that adds no parameter."""
        places = {id(param): place for place, param in enumerate(trained_parameters([optimizer]))}
        inner = {id(child) for module in self._modules for child in module.children()}
        held = {}
        for root in (module for module in self._modules if id(module) not in inner):
            modules = all_modules([root])
            if found := {places[id(param)] for param in own_parameters(modules) if id(param) in places}:
                held[root] = found, len(modules)
        roots = []
        covered: set[int] = set()
        for root, (found, _) in sorted(held.items(), key=lambda item: (-len(item[1][0]), -item[1][1])):
            if not found <= covered:
                covered |= found
                roots.append(root)
        return sorted(roots, key=lambda root: min(held[root][0]))

    def schedulers_of(self, optimizer: Optimizer) -> list[LRScheduler]:
        return [each for each in self._schedulers if without_accelerate(each.optimizer, "optimizer") is optimizer]
