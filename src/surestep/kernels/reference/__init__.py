"""The reference backend: plain torch operations, for any device and any strided tensor."""

from surestep.kernels.reference.kernels import TorchKernels
from surestep.kernels.reference.p_norm import p_norm
from surestep.kernels.reference.verdict import assess, moved, multiplier, norms, skipping, verdict_for

__all__ = ["TorchKernels", "assess", "moved", "multiplier", "norms", "p_norm", "skipping", "verdict_for"]
