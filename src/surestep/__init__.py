"""A PyTorch training step that cannot silently go wrong, and costs less than an unguarded one."""

from surestep.gradients.clip import clip_grad_norm_
from surestep.gradients.guard import NonFiniteGradGuard, raise_nonfinite_gradient_norm
from surestep.optim.adan import Adan
from surestep.optim.quasi_newton import LBFGS, SSBroyden
from surestep.runtime.precision import full_precision
from surestep.training.divergence import DivergenceError
from surestep.training.report import StepReport
from surestep.training.scales import AdaptiveScale, DynamicScale, FixedScale
from surestep.training.train_step import TrainStep

__all__ = [
    "LBFGS",
    "Adan",
    "AdaptiveScale",
    "DivergenceError",
    "DynamicScale",
    "FixedScale",
    "NonFiniteGradGuard",
    "SSBroyden",
    "StepReport",
    "TrainStep",
    "clip_grad_norm_",
    "full_precision",
    "raise_nonfinite_gradient_norm",
]
