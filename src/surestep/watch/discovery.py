"""The modules, optimizers and schedulers that a script has made or run. It keeps none of them alive."""

import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surestep._torch.modules import all_modules, own_parameters
from surestep.runtime.wrappers import trained_parameters, without_accelerate


class Census:
    """The tables are by id, since a class may define `__eq__`."""

    def __init__(self) -> None:
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.unwatched: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.schedulers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def models_of(self, optimizer: Optimizer) -> list[nn.Module]:
        """Return the outermost modules that hold the optimizer's parameters, and none that adds no parameter."""
        places = {id(param): place for place, param in enumerate(trained_parameters([optimizer]))}
        known = [module for reference in self.modules.valuerefs() if (module := reference()) is not None]
        inner = {id(child) for module in known for child in module.children()}
        held = []
        for root in (module for module in known if id(module) not in inner):
            modules = all_modules([root])
            if found := {places[id(param)] for param in own_parameters(modules) if id(param) in places}:
                held.append((root, found, len(modules)))
        roots = {}
        covered: set[int] = set()
        for root, found, _ in sorted(held, key=lambda each: (-len(each[1]), -each[2])):
            if not found <= covered:
                roots[min(found - covered)] = root
                covered |= found
        return [roots[place] for place in sorted(roots)]

    def bystanders(self, trained: list[nn.Module]) -> list[weakref.ref[nn.Module]]:
        """Return the modules outside these with buffers of their own, such as a frozen backbone's statistics."""
        taken = set(map(id, all_modules(trained)))
        others = [module for key, module in list(self.modules.items()) if key not in taken]
        return [weakref.ref(each) for each in others if next(each.buffers(recurse=False), None) is not None]

    def schedulers_of(self, optimizer: Optimizer) -> list[LRScheduler]:
        known = list(self.schedulers.values())
        return [each for each in known if without_accelerate(each.optimizer, "optimizer") is optimizer]
