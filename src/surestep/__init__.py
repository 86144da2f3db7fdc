"""A PyTorch training step that cannot silently go wrong, and costs less than an unguarded one."""

from surestep.gradients.clip import clip_grad_norm_
from surestep.gradients.guard import NonFiniteGradGuard, raise_nonfinite_gradient_norm
from surestep.optim.adan import Adan

__all__ = [
    "Adan",
    "NonFiniteGradGuard",
    "clip_grad_norm_",
    "raise_nonfinite_gradient_norm",
]
