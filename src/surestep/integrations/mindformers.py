"""An adapter for code that is ported from MindFormers."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep.engine.scales import LossScale, as_scale
from surestep.loss.batches import Batch
from surestep.runtime.text import warn
from surestep.runtime.wrappers import unwrapped
from surestep.steps.pipeline.step import PipelineStep


class _Takes(NamedTuple):
    """A stage's positional arguments: their names, how many are required, and whether it takes any further ones."""

    names: list[str]
    required: int
    open_ended: bool


class _SharedInputsStep(PipelineStep):
    """In MindFormers every stage is called with all the inputs. Here each takes those it has room for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._parameters = {
            index: inspect.signature(unwrapped(stage).forward).parameters for index, stage in self._stages.items()
        }
        self._takes = {index: _takes(parameters.values()) for index, parameters in self._parameters.items()}
        self._first = self._topology.pipeline.gather(self._takes[min(self._takes)])[0]

    def _arguments(self, index: int, received: tuple[Tensor, ...], batch: Batch) -> tuple[Any, ...]:
        inputs = batch.args
        first = self._first
        own = self._takes[index]
        # An optional argument, such as a mask, must not get the labels.
        room = len(inputs) if first.open_ended else len(first.names)
        leading = max(first.required, min(room, len(inputs) - (self._last > 0)))
        if index == 0:
            return inputs if first.open_ended else inputs[:leading]
        free = own.names[len(received) :]
        required = own.names[len(received) : own.required]
        others = [name for name in free if name not in first.names]
        by_name = dict(zip(first.names, inputs[:leading] if others else inputs, strict=False))
        values = {name: by_name[name] for name in free if name in by_name}
        waiting = [name for name in free if name not in values and (name in others or name in required)]
        count = sum(name in required for name in waiting)
        if index == self._last:
            left_over = max(len(inputs) - leading, len(inputs) > 1 and not values)
            count = max(count, left_over if own.open_ended else min(left_over, len(waiting)))
        trailing = inputs[-count:] if count else ()
        values |= dict(zip(waiting, trailing, strict=False))
        if not values and not trailing:
            return super()._arguments(index, received, batch)
        if missing := [name for name in required if name not in values]:
            raise TypeError(f"Stage {index} has no input left for {missing}. Call the cell with all the inputs.")
        defaults = self._parameters[index]
        return (*received, *(values.get(name, defaults[name].default) for name in free), *trailing[len(waiting) :])


def _takes(parameters: Collection[inspect.Parameter]) -> _Takes:
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in positional)
    return _Takes([p.name for p in positional], required, any(p.kind == p.VAR_POSITIONAL for p in parameters))


class MFPipelineWithLossScaleCell:
    """`PipelineStep` with the arguments and results of MindFormers' cell of this name.

    Args:
        network: This rank's stage. The first takes the leading inputs. A later one takes the previous stage's outputs,
            then the inputs that it names as the first stage does, and trailing ones (the labels) for the rest. The
            last returns the loss.
        optimizer: An optimizer of this rank's parameters.
        use_clip_grad: Whether to clip to `max_grad_norm`.
        max_grad_norm: The global norm to clip to.
        scale_sense: The loss scale: a scale object, a number, or a tensor of shape () or (1,).
        micro_batch_num: How many micro-batches each batch is split into.
        local_norm: Whether to return each tensor's gradient norm and size too.
        **kwargs: Other options of `PipelineStep`. Unknown ones are ignored, with a warning.

    Attributes:
        step: The `PipelineStep`, for `check`, `explain`, `save` and `load`.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        use_clip_grad: bool = True,
        max_grad_norm: float = 1.0,
        scale_sense: LossScale | float | Tensor = 1.0,
        micro_batch_num: int = 1,
        local_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        if unknown := sorted(kwargs.keys() - inspect.signature(PipelineStep).parameters.keys()):
            warn(f"These options have no effect in surestep: {', '.join(unknown)}.")
        self._clips = use_clip_grad
        self.step: PipelineStep = _SharedInputsStep(
            network,
            optimizer,
            None,
            max_grad_norm=max_grad_norm if use_clip_grad else None,
            loss_scale=as_scale(scale_sense),
            micro_batches=micro_batch_num,
            local_norm=local_norm,
            **{name: value for name, value in kwargs.items() if name not in unknown},
        )

    def __call__(self, *inputs: Any) -> tuple[Tensor | None, ...]:
        """Return `(loss, overflow, loss_scale, learning_rate, global_norm)`, then `local_norms, sizes` if asked for.

        Args:
            *inputs: All inputs of the batch, on every rank, with the labels last.
        """
        report = self.step(*inputs)
        results = (
            report.loss,
            report.overflow,
            report.loss_scale,
            report.lr,
            report.grad_norm if self._clips else None,
        )
        return results if report.local_norms is None else (*results, report.local_norms, report.sizes)
