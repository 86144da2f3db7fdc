"""A model whose mode does not fit what is going on."""

from collections.abc import Sequence

from torch import Tensor, nn

from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import versions
from surestep.engine.state import TrainingState
from surestep.loss.labels import pretrained_model
from surestep.plugins.checks.base import Check
from surestep.runtime.text import place_of
from surestep.runtime.wrappers import unwrapped

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_QUIET_GAPS = 3


def _drops(module: nn.Module) -> bool:
    """Whether a module applies dropout.

    RNNs, attention and many Hugging Face models keep a rate, and call dropout as a function.
    """
    rates = [module.p] if isinstance(module, DROPOUTS) else [v for key, v in vars(module).items() if "dropout" in key]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def batch_count(module: nn.Module) -> Tensor | None:
    """Return the counter of a module that keeps running statistics."""
    return getattr(module, "num_batches_tracked", None) if vars(module).get("track_running_stats") else None


def trained_part(root: nn.Module, trained: set[int]) -> nn.Module:
    """Return the smallest module under `root` that holds all of its trained parameters."""
    if trained.isdisjoint(map(id, own_parameters([root]))):
        holders = [child for child in root.children() if not trained.isdisjoint(map(id, child.parameters()))]
        if len(holders) == 1:
            return trained_part(holders[0], trained)
    return root


class EvalMode(Check):
    """Looks for a model with dropout or batch statistics that trains wholly in evaluation mode.

    A part in that mode is taken to be so on purpose, and so is a model under a closure optimizer. So are statistics
    that have been fixed from the start.
    """

    name = "eval_mode"

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._were_training = {id(module) for module in all_modules(training.modules) if module.training}

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        if self.training.by_closure:
            return
        in_training = [module.training for module in all_modules(self.training.modules)]
        if step == 1:
            self._were_training |= {id(module) for module in all_modules(self.training.modules) if module.training}
        if all(in_training):
            return
        roots = list(map(unwrapped, self.training.modules))
        trained = set(map(id, live))
        # A user's wrapper starts in training mode, so the model inside it is checked too.
        inner = [found for found in map(pretrained_model, roots) if found is not None]
        for model in roots + inner + [trained_part(root, trained) for root in roots]:
            modules = [] if model.training else all_modules([model])
            if not (any(each.training for each in modules) or trained.isdisjoint(map(id, own_parameters(modules)))):
                self._judge(modules)

    def _judge(self, modules: Sequence[nn.Module]) -> None:
        remedy = f"Call model.train() before the step at {place_of()}, and again after each validation."
        if (dropout := next(filter(_drops, modules), None)) is not None:
            self.report(
                "The whole model is in eval() mode, as validation and from_pretrained leave it, so it trains without "
                f"its dropout ('{self.training.names.modules()[dropout]}'). {remedy}"
            )
        elif norms := [(module, count) for module in modules if (count := batch_count(module)) is not None]:
            norm, count = norms[0]
            self.report(
                "The whole model is in eval() mode, as validation leaves it, so it trains on batch statistics that no "
                f"longer follow the data ('{self.training.names.modules()[norm]}'). {remedy}",
                id(norm) in self._were_training or (self.training.is_watched and count == 0),
            )


class TrainMode(Check):
    """Looks for batch statistics that move now and then between two steps, while the weights do not.

    A pass before every step, as for targets, belongs to the training. So do a generator's samples.
    """

    name = "train_mode"

    def __init__(self, training: TrainingState) -> None:
        counted = (each for each in all_modules(training.modules) if batch_count(each) is not None)
        self.norm = None if training.is_watched else next((each for each in counted if each.training), None)
        super().__init__(training)

    def forget_history(self) -> None:
        self._after_step: tuple[list[int], Tensor] | None = None
        self._gaps = 0
        self._busy_gaps = 0
        self._quiet_gaps = 0
        self._moved: Tensor | None = None

    def _state(self) -> tuple[list[int], Tensor]:
        count: Tensor = self.norm.num_batches_tracked  # type: ignore[union-attr, assignment]
        return versions([count, *self.training.optimizers[0].param_groups[0]["params"][-1:]]), count

    def after_step(self) -> None:
        marks, count = self._state()
        self._after_step = marks, count.clone()

    def before_step(self, has_adversary: bool) -> None:
        if self._after_step is None:
            return
        marks_then, count_then = self._after_step
        self._after_step = None
        marks, count = self._state()
        self._gaps += 1
        if marks[0] != marks_then[0] and marks[1:] == marks_then[1:]:
            self._busy_gaps += 1
            self._quiet_gaps = 0
            self._moved = count > count_then.to(count.device)  # An undone pass leaves a mark too.
            return
        self._quiet_gaps += 1
        is_rare = self._quiet_gaps == _QUIET_GAPS and 4 * self._busy_gaps <= self._gaps
        if self._moved is not None and is_rare and not has_adversary:
            self.report(
                f"The model ran in training mode between two steps (near {place_of()}), which moved its batch "
                f"statistics ('{self.training.names.modules().get(self.norm)}'). "  # type: ignore[arg-type]
                "Call model.eval() before validating, and model.train() afterwards.",
                self._moved,
            )
