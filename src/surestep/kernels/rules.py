"""The elementwise update rules, and the state that each declares.

Each backend's `rules` module has a function of the rule's name: `(weight, grad, moments, step) -> (weight, moments)`.
It gets the clipped gradient, the exact weight and the decoded moments, and is not applied on a skip.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

MASTER = "master_weight"
LOW_BITS = "low_bits"
GRIDS = "block_grids"

# A rule that squares gradients limits finite ones to this size, so that Adan's (g + β2·d)² ≤ (3g)² stays finite.
_GRADIENT_LIMIT = {torch.float64: 2.0**510, torch.float32: 2.0**62}
# Squares of smaller gradients underflow, so a smaller eps would let it divide by zero.
_EPS_FLOOR = {torch.float64: 2.0**-511, torch.float32: 2.0**-63}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which weights of this dtype are updated and their state is kept."""
    if dtype in (torch.float64, torch.complex128):
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


class Options(NamedTuple):
    """A rule's hyperparameters. It uses those that it needs, and `flag` means what the rule says."""

    lr: float | Tensor
    beta1: float = 0.0
    beta2: float = 0.0
    beta3: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    flag: bool = False


class Rule(NamedTuple):
    name: str
    moments: tuple[str, ...]
    # What makes a bfloat16 weight finer: a float32 copy, or further bits. None if the rule moves no weight.
    refinement: torch.dtype | None
    squares: bool = False
    counts_steps: bool = True
    # A rule with this stores its first two moments in 8 bits, and leaves float64 and complex weights to that one.
    uncoded: "Rule | None" = None

    @property
    def is_coded(self) -> bool:
        return self.uncoded is not None

    def fitted(self, dtype: torch.dtype) -> "Rule":
        return self if self.uncoded is None or compute_dtype(dtype) == torch.float32 else self.uncoded

    def refinement_for(self, dtype: torch.dtype) -> torch.dtype | None:
        if self.refinement is None or compute_dtype(dtype) == dtype:
            return None
        return self.refinement if dtype == torch.bfloat16 else compute_dtype(dtype)

    def limits(self, dtype: torch.dtype) -> tuple[float, float]:
        """Return the least eps and the largest gradient."""
        dtype = compute_dtype(dtype)
        return (_EPS_FLOOR[dtype], _GRADIENT_LIMIT[dtype]) if self.squares else (torch.finfo(dtype).tiny, torch.inf)


@functools.cache
def slots(rule: Rule, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the state of a weight of this dtype, in the order in which kernels take it."""
    found = {"step": torch.int64} | dict.fromkeys(rule.moments, compute_dtype(dtype))
    if rule.is_coded:
        found |= {rule.moments[0]: torch.int8, rule.moments[1]: torch.uint8, GRIDS: torch.int16}
    if (refinement := rule.refinement_for(dtype)) is not None:
        found[LOW_BITS if refinement in (torch.int16, torch.int8) else MASTER] = refinement
    return found


# The flag is `no_prox`.
ADAN = Rule("adan", ("exp_avg", "exp_avg_diff", "exp_avg_sq", "neg_pre_grad"), torch.float32, squares=True)

# The flag is `maximize`. In 8 bits, the moments m and v are kept as m/√v, which no outlier can swamp, and √v.
ADAMW = Rule("adamw", ("exp_avg", "exp_avg_sq"), torch.int16, squares=True)
AMSGRAD = Rule("amsgrad", (*ADAMW.moments, "max_exp_avg_sq"), torch.int16, squares=True)
ADAMW_8 = Rule("adamw_8", ("ratio", "root"), torch.int8, uncoded=ADAMW)
AMSGRAD_8 = Rule("amsgrad_8", (*ADAMW_8.moments, "max_root"), torch.int8, uncoded=AMSGRAD)

# The two elementwise halves of Muon. SOAP ends with the second too.
MOMENTUM = Rule("momentum", ("momentum_buffer",), None, counts_steps=False)
DESCENT = Rule("descent", (), torch.int16)

# For SOAP. It puts Adam's direction in the weight's place, and keeps √v, which any finite gradient leaves in range.
# Where √v is below `beta3` times the mean's size, it is raised to that size.
ADAM_DIRECTION = Rule("adam_direction", ("exp_avg", "exp_avg_rms"), torch.int16, counts_steps=False)

# It is divided by the sum of its weights, so the value that it starts from has no share.
AVERAGE = Rule("average", ("average",), None)

ALL = (ADAN, ADAMW, AMSGRAD, ADAMW_8, AMSGRAD_8, MOMENTUM, DESCENT, ADAM_DIRECTION, AVERAGE)
