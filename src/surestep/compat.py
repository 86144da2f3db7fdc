"""An adapter for code that is ported from MindFormers."""

import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from surestep.training.batches import Batch
from surestep.training.pipeline.step import PipelineStep
from surestep.training.scales import LossScale, as_scale
from surestep.training.wrappers import unwrapped

__all__ = ["MFPipelineWithLossScaleCell"]


def _arity(stage: nn.Module) -> tuple[int, int]:
    """Return the least and the most positional arguments that a stage takes."""
    parameters = inspect.signature(unwrapped(stage).forward).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    most = sys.maxsize if any(p.kind == p.VAR_POSITIONAL for p in parameters) else len(positional)
    return sum(p.default is p.empty for p in positional), most


class _SharedInputsStep(PipelineStep):
    """In MindFormers every stage is called with all the inputs. Here each takes those it has room for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._arities = {index: _arity(stage) for index, stage in self._stages.items()}
        self._arities[0] = self._topology.pipeline.gather(self._arities.get(0))[0] or (0, 0)

    def _arguments(self, index: int, received: tuple[Tensor, ...], batch: Batch) -> tuple[Any, ...]:
        inputs, (least, most) = batch.args, self._arities[0]
        # An optional argument, such as a mask, must not get the labels.
        leading = max(least, min(most, len(inputs) - (self._last > 0)))
        if index == 0:
            return inputs if most == sys.maxsize else inputs[:leading]
        least, most = (count - len(received) for count in self._arities[index])
        trailing = max(least, min(most, len(inputs) - leading) if index == self._last else 0)
        return (*received, *inputs[-trailing:]) if trailing > 0 else super()._arguments(index, received, batch)


class MFPipelineWithLossScaleCell:
    """`PipelineStep` with the arguments and results of MindFormers' cell of this name.

    Args:
        network: This rank's stage. The first takes the leading inputs. A later one takes the previous stage's outputs,
            followed by the trailing inputs (the labels) that it requires. The last also has its optional arguments
            filled with inputs that the first left over, and returns the loss.
        optimizer: An optimizer of this rank's parameters.
        use_clip_grad: Whether to clip to `max_grad_norm`.
        max_grad_norm: The global norm to clip to.
        scale_sense: The loss scale: a scale object, a number, or a tensor of shape () or (1,).
        micro_batch_num: How many parts each batch is split into.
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
            warnings.warn(f"These options have no effect in surestep: {', '.join(unknown)}.", stacklevel=2)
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
        """Return `(loss, overflow, loss_scale, learning_rate, global_norm)`, then `local_norms, sizes` if asked for."""
        report = self.step(*inputs)
        results = (
            report.loss,
            report.overflow,
            report.loss_scale,
            report.lr,
            report.grad_norm if self._clips else None,
        )
        return results if report.local_norms is None else (*results, report.local_norms, report.sizes)
