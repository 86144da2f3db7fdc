"""When a run validates, which result is the best, and when it has waited long enough for a better one."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from surestep.checkpoint.matching import State
from surestep.distributed.dtensors import whole
from surestep.run.loaders import samplers_on_their_device
from surestep.runtime.arguments import whole_number
from surestep.snapshot.training import in_evaluation_mode

Metrics = dict[str, float]


class Validation:
    """Calls the user's `validate` when it is due, and tracks the best result and the patience."""

    def __init__(self, validate: Callable[[], Any] | None, every: int | None, patience: int | None) -> None:
        if validate is not None and not callable(validate):
            raise TypeError(f"validate must be a function without arguments that returns the loss, not {validate!r}.")
        for name, value in (("validate_every", every), ("patience", patience)):
            if validate is None and value is not None:
                raise ValueError(f"{name} needs a validation. Pass validate=, a function that returns the loss.")
        self.function = validate
        self._every = None if every is None else whole_number("validate_every", every)
        self.patience = None if patience is None else whole_number("patience", patience)
        self.load_state_dict({})

    def state_dict(self) -> State:
        return {"best": self.best, "misses": self._misses, "step": self.step, "epochs": self._epochs}

    def load_state_dict(self, saved: State) -> None:
        self.best: tuple[int, float] | None = saved.get("best")
        self.step: int | None = saved.get("step")  # That of the latest validation.
        self._misses: int = saved.get("misses", 0)
        self._epochs: int = saved.get("epochs", 0)

    def renew_patience(self) -> None:
        self._misses = 0

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self._misses >= self.patience

    def is_due(self, step: int, epochs: int) -> bool:
        if self.function is None or self.is_out_of_patience or step == (self.step or 0):
            return False
        if self._every is None:
            return epochs > self._epochs
        if step < (self.step or 0):  # The user has gone back.
            self.step = step
        return step // self._every > (self.step or 0) // self._every

    def measure(self, modules: Sequence[nn.Module]) -> Metrics | None:
        """Call the user's function in evaluation mode."""
        assert self.function is not None
        with in_evaluation_mode(modules), samplers_on_their_device():
            result = self.function()
        return None if result is None else _metrics(result)

    def note(self, step: int, epochs: int, loss: float) -> bool:
        """Record a validation's loss, and return whether it is a new best."""
        self.step = step
        self._epochs = epochs
        is_best = math.isfinite(loss) and (self.best is None or loss < self.best[1])
        self._misses = 0 if is_best else self._misses + 1
        if is_best:
            self.best = step, loss
        return is_best


def _metrics(result: Any) -> Metrics:
    named = result if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in named:
        raise ValueError(f'validate returned {list(named)}, but no "loss". Give that name to what should be lowest.')
    return {str(name): _number(name, value) for name, value in named.items()}


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return float(whole(value.detach()))
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return float(value)
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise TypeError(f"validate must return one real number, or a dict of them, but its {name!r} is {found}.")


def agreed(by_rank: Sequence[Metrics | None]) -> Metrics:
    """Return the mean over the ranks that gave metrics. Equal ones stay as they are, bit for bit."""
    given = [metrics for metrics in by_rank if metrics is not None]
    if not given:
        raise TypeError('validate returned None. Return the loss, or a dict with a "loss".')
    values = {name: [each[name] for each in given if name in each] for metrics in given for name in metrics}
    return {name: each[0] if len(set(each)) == 1 else sum(each) / len(each) for name, each in values.items()}
