"""Collects a step's checkpoints and loads them. It remembers how the script had set the run up."""

from collections.abc import Sequence

import surestep.formats as formats
from surestep.checkpoint.frozen import InitialWeights
from surestep.checkpoint.matching import State
from surestep.engine.engine import Engine
from surestep.engine.scales import FixedScale
from surestep.engine.schedules import Schedule
from surestep.engine.state import TrainingState
from surestep.plugins.drift import ReplicaDrift
from surestep.saving import collecting, loading
from surestep.saving.configuration import Configuration
from surestep.saving.run_link import RunLink
from surestep.saving.saved_sorting import sorted_as_saved
from surestep.saving.unsaved import rate_is_unexplained, tell_of_unsaved_schedulers


def recorded_options(training: TrainingState, max_grad_norm: float | None, ema: float | None) -> State:
    """Return the step's own options whose change a resumed run reports."""
    fixed_scale = training.scale.minimum if isinstance(training.scale, FixedScale) else None
    return {"max_grad_norm": None if training.by_closure else max_grad_norm, "ema": ema, "loss_scale": fixed_scale}


class Checkpointer:
    def __init__(self, engine: Engine, max_grad_norm: float | None, ema: float | None) -> None:
        self.engine = engine
        self.training = training = engine.training
        self.link = RunLink()
        options = recorded_options(training, max_grad_norm, ema)
        built = Configuration(training.optimizers, training.schedules.all, training.names, options)
        self._configurations = {"built": built}
        self._initial_weights = InitialWeights(training.names)
        self._has_searched_schedulers = False

    def note_start(self, schedules: Sequence[Schedule], *, include_frozen: bool) -> None:
        """A Run begins. The script may have gone on setting things up since it built the step."""
        training = self.training
        options = self._configurations["built"].options
        self._configurations["started"] = Configuration(training.optimizers, schedules, training.names, options)
        if not include_frozen:
            self._initial_weights = InitialWeights(training.names)

    def collect(self) -> State:
        return collecting.collect(self.engine, self._configurations)

    def checked(self, state: State, *, include_frozen: bool) -> State:
        """Return a collected state as it is to be written. Raise if it is not finite."""
        collecting.refuse_non_finite(self.training, state)
        if (drift := self.engine.plugin(ReplicaDrift)) is not None and drift.replicas_differ():
            state = collecting.with_first_replicas_options(self.training, state)
        return state if include_frozen else self._initial_weights.left_out(state, self.training.ranks)

    def tell_of_unsaved_schedulers(self, content: State) -> None:
        built = self._configurations["built"]
        suspects = [optimizer for optimizer in self.training.optimizers if rate_is_unexplained(built, optimizer)]
        if suspects and not self._has_searched_schedulers:
            self._has_searched_schedulers = True
            tell_of_unsaved_schedulers(self.training, suspects, content)

    def restore(self, state: State, *, only_weights: bool) -> None:
        if only_weights:
            loading.restore_weights(self.engine, state)
            if not self.training.steps:  # The script will load these again before it resumes.
                self._initial_weights = InitialWeights(self.training.names)
        else:
            state = self.training.ranks.together(lambda: formats.upgraded(formats.CHECKPOINT, state))
            with sorted_as_saved(self.training, self._configurations, state) as resorted:
                loading.restore(self.engine, self._configurations, resorted)
