"""Parameters that do not train."""

import re
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import local_shard
from surestep.engine.state import TrainingState
from surestep.plugins.checks.base import Check
from surestep.runtime.text import listing, place_of
from surestep.runtime.wrappers import trained_parameters

_NEVER_AFTER = 190
_STUCK_AFTER = 150
_SAMPLE = 256
_STUCK_SHARE = 0.1


class ReplacedLayer(Check):
    """Looks for parameters that were put into the model after the optimizer was built."""

    name = "replaced_layer"

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._at_first = {id(param): weakref.ref(param) for param in own_parameters(all_modules(training.modules))}

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        owned = own_parameters(all_modules(self.training.modules))
        trained = trained_parameters(self.training.optimizers)
        owned_ids = set(map(id, owned))
        trained_ids = set(map(id, trained))
        unoptimized = [param for param in owned if id(param) not in trained_ids and param.grad is not None]
        # Others may be left out on purpose, or be another optimizer's.
        if not any(id(param) not in owned_ids and param.grad is None and param.requires_grad for param in trained):
            unoptimized = [
                param
                for param in unoptimized
                if id(param) not in self._at_first or self._at_first[id(param)]() is not param
            ]
        if unoptimized:
            self.report(
                f"These parameters have gradients but are in no optimizer, so they never train: "
                f"{listing(self.training.names.of(unoptimized))}. They were put in after the optimizer was built, by a "
                "new layer or by load_state_dict(assign=True). Build the optimizer and the step after that."
            )


class NoGradient(Check):
    """Looks for steps in which no parameter gets a gradient."""

    name = "no_gradient"
    _in_a_row = 0

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        trainable = [] if live else [p for p in trained_parameters(self.training.optimizers) if p.requires_grad]
        has_none = bool(trainable) and all(p.grad is None for p in own_parameters(all_modules(self.training.modules)))
        self._in_a_row = self._in_a_row + 1 if has_none else 0
        if self._in_a_row == 3:
            self.report(
                f"No parameter gets a gradient from the step at {place_of()}, so nothing trains: "
                f"{listing(self.training.names.of(trainable))}. Return the loss as the model computed it, not one that "
                "is rebuilt from .item(), .detach() or NumPy."
            )


class NeverAGradient(Check):
    """Looks for trainable parameters that have had no gradient since the run began."""

    name = "never_a_gradient"
    follows_from = ("replaced_layer", "no_gradient")

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting = {id(param): param for param in trained_parameters(training.optimizers) if param.requires_grad}
        self._absences: dict[int, Tensor] = {}
        self._looks = 0

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        if not (self._waiting and live):
            return
        self._looks += 1
        for param in live:
            self._waiting.pop(id(param), None)
        self.needs_every_step = bool(self._waiting)
        self._absences |= {id(p): p for p in trained_parameters(self.training.optimizers) if p.grad is None}
        if self._waiting and step >= _NEVER_AFTER and self._looks >= _NEVER_AFTER // 2:
            self._judge(step)

    def _judge(self, step: int) -> None:
        names = self.training.names
        state = [optimizer.state for optimizer in self.training.optimizers]
        trained = set(map(id, trained_parameters(self.training.optimizers)))
        never = [
            p
            for p in self._waiting.values()
            if p.requires_grad and id(p) in trained and not any(each.get(p) for each in state)
        ]
        # Where its siblings take turns, as experts do, its own may yet come.
        intermittent = [p for key, p in self._absences.items() if key not in self._waiting and key in trained]
        taking_turns = {_family(name) for name in names.of(intermittent)}
        self._waiting = {}
        self.needs_every_step = False
        if found := [name for name in names.of(never) if _family(name) not in taking_turns]:
            self.report(
                f"These trainable parameters have had no gradient in {step} steps: {listing(found)}. Use them in the "
                "forward without detach(), or freeze them with requires_grad_(False)."
            )


def _family(name: str) -> str:
    """Return a parameter's name without its indices, which siblings such as experts share."""
    return re.sub(r"\d+", "", name)


class StuckWeights(Check):
    """Looks for 16-bit weights that have gradients but do not move.

    torch's optimizers lose an update that is below half a unit in the last place of a 16-bit weight.
    """

    name = "stuck_weights"

    def forget_history(self) -> None:
        self._samples: list[tuple[Tensor, Tensor]] | None = None
        self._due = 0
        self._rate = 0.0

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        plain = [each for each in self.training.optimizers if type(each).__module__.startswith("torch.optim")]
        rate = plain[0].param_groups[0].get("lr") if plain else 0.0
        rate = rate if isinstance(rate, float | int) else 0.0
        if self._samples is None:
            narrow = [param for param in trained_parameters(plain) if param.dtype.itemsize == 2]
            self._samples = [(param, _sample(param).clone()) for param in narrow]
            self._due = step + _STUCK_AFTER
        elif self._samples and step >= self._due and rate <= self._rate:  # A warm-up must be over.
            self._judge(
                [
                    (p, old)
                    for p, old in self._samples
                    if p.grad is not None and p.grad.layout == torch.strided and old.numel()
                ],
                rate,
            )
        self._rate = rate

    def _judge(self, samples: Sequence[tuple[Tensor, Tensor]], rate: float) -> None:
        if not samples:
            return
        self._samples = []
        device = samples[0][1].device
        pushed = torch.zeros((), device=device)
        moved = pushed
        for param, old in samples:
            has_gradient = _sample(param.grad) != 0  # type: ignore[arg-type]
            weight = param.numel() / old.numel()
            pushed = pushed + has_gradient.sum().to(device) * weight
            moved = moved + (has_gradient & (_sample(param) != old.to(param.device))).sum().to(device) * weight
        self.report(
            f"Nine in ten of the {str(samples[0][1].dtype).removeprefix('torch.')} weights have not moved in "
            f"{_STUCK_AFTER} steps, since updates at lr={rate:g} are lost in rounding: "
            f"{listing(self.training.names.of([param for param, _ in samples]))}. Keep float32 weights and use "
            "autocast, or use surestep.AdamW, which adds small updates up.",
            moved < _STUCK_SHARE * pushed,
        )


def _sample(tensor: Tensor) -> Tensor:
    flat = local_shard(tensor).detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLE | 1]
