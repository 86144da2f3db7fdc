"""Makes a framework's resumed run the one that its script describes, as `load` does for a step.

The framework loads optimizer and schedulers by itself. So the script's set-up is noted before that, and compared after.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

import surestep.formats as formats
from surestep.checkpoint.matching import State
from surestep.checkpoint.names import Names
from surestep.engine.engine import Engine
from surestep.engine.schedules import Schedule
from surestep.saving.configuration import Configuration, flags_to_save
from surestep.saving.resuming import Resumption
from surestep.saving.saved_sorting import note_sorting


class Script:
    """Build it before the framework loads. `saved` is what `state_dict` gave, if the run resumes."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, schedulers: Sequence[Any], saved: State | None) -> None:
        self.optimizer = optimizer
        self._saved = None if saved is None else formats.upgraded(formats.CALLBACK_SCRIPT, saved)
        self._model = model
        self._engine: Engine | None = None
        self._names = Names([model], [optimizer], None)
        schedules = []
        for scheduler in schedulers:
            with contextlib.suppress(TypeError):  # Only the framework knows how to step it.
                schedules.append(Schedule(scheduler))
        self._early = Configuration([optimizer], schedules, self._names, {})
        self._configuration = self._early
        self._functions = [
            (each.lr_lambdas, len(each.lr_lambdas)) for each in schedulers if hasattr(each, "lr_lambdas")
        ]

    def add_saved_groups(self) -> None:
        """Give the optimizer what the run had added to it, or the framework would refuse its state."""
        if self._saved is None:
            return
        groups = self.optimizer.param_groups
        available = self._names.trainable()
        from_script = {name for group in self._saved["configuration"]["groups"] for name in group["names"]}
        added = available.keys() - from_script - self._names.trained().keys()
        for index, members in enumerate(self._saved["groups"]):
            names = [name for name in members if name in added]
            if names and index >= len(groups):
                has_names = "param_names" in groups[0]
                params = [(name, available[name]) if has_names else available[name] for name in names]
                self.optimizer.add_param_group({"params": params})
            elif names:
                groups[index]["params"] += [available[name] for name in names]
        for functions, count in self._functions:  # A LambdaLR loads only into as many as it has saved.
            functions += functions[-1:] * (len(groups) - count)

    def start(self, engine: Engine, options: State) -> None:
        """Call it once the framework has loaded, and the script has frozen what it freezes."""
        self._engine = engine
        training = engine.training
        for functions, count in self._functions:
            del functions[count:]
        now = Configuration(training.optimizers, [], training.names, options)
        now.groups = self._early.groups
        now.schedules = self._early.schedules
        now.ages = self._early.ages
        note_sorting([now])
        self._configuration = now
        if self._saved is not None:
            state = {"configurations": {"built": self._saved["configuration"]}, "flags": self._saved["flags"]}
            resumption = Resumption(training, {"built": now}, state)
            resumption.apply_to(self.optimizer)
            resumption.finish()

    def state_dict(self) -> State:
        return {
            "version": formats.CALLBACK_SCRIPT.version,
            "configuration": self._configuration.record(),
            "flags": flags_to_save(self._names, [self._model], self._engine.latest_modes if self._engine else {}),
            "groups": [self._names.of(group["params"]) for group in self.optimizer.param_groups],
        }
